import io
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxloupe.backend import protection
from jaxloupe.backend.protection import is_write_protected


def test_a_refusal_leaves_no_byte_for_the_next_question(tmp_path):
    (tmp_path / "data").write_bytes(b"\x07" * mmap.PAGESIZE)
    mapped, own = np.memmap(tmp_path / "data", np.uint8, "r"), np.full(4, 9, np.uint8)
    assert [is_write_protected(array.ctypes.data) for array in (own, mapped, own, mapped, own)] == [0, 1, 0, 1, 0]
    assert own.tolist() == [9] * 4


def test_threads_do_not_swap_bytes():
    values = np.arange(256, dtype=np.uint8)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(is_write_protected, [values.ctypes.data + i for i in range(256)] * 20))
    assert values.tolist() == list(range(256))


def test_ctrl_c_closes_the_pipe(monkeypatch):
    class Interrupted(io.FileIO):
        def readinto(self, buffer):
            raise KeyboardInterrupt

    ends, own = os.pipe(), np.zeros(4, np.uint8)
    pipe = Interrupted(ends[0], "r", closefd=False), io.FileIO(ends[1], "w", closefd=False)
    monkeypatch.setitem(protection._idle_pipes, os.getpid(), [pipe])
    with pytest.raises(KeyboardInterrupt):
        is_write_protected(own.ctypes.data)
    for end in ends:
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(end)
    assert not is_write_protected(own.ctypes.data)

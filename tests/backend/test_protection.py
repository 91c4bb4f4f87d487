import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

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

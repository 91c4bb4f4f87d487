"""Whether memory can be written to, asked without the crash that trying would cause."""

from __future__ import annotations

import collections
import ctypes
import os
from io import FileIO

_Byte = ctypes.c_char * 1

# Opening a pipe takes as long as a whole conversion. One is out of here while in use, and returns only if empty.
_idle_pipes = collections.defaultdict[int, list[tuple[FileIO, FileIO]]](list)
"""They are kept by process id, since a fork shares them."""


def is_write_protected(address: int) -> bool:
    """Returns whether the system refuses to rewrite the byte there with its own value."""
    byte, idle = _Byte.from_address(address), _idle_pipes[os.getpid()]
    try:
        reader, writer = idle.pop()
    except IndexError:
        outlet, inlet = os.pipe()
        reader, writer = FileIO(outlet, "r", closefd=False), FileIO(inlet, "w", closefd=False)
    try:
        writer.write(byte)
        reader.readinto(byte)
    except BaseException as error:
        os.close(reader.fileno())
        os.close(writer.fileno())
        if isinstance(error, OSError):
            return True
        raise
    idle.append((reader, writer))
    return False

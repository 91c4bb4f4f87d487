"""Finds out whether memory can be written to, without the crash that trying would cause.

One byte goes through a pipe and is read back to its own address. If the page is read-only, the system call fails with
an error, where a direct write would end the process.
"""

from __future__ import annotations

import collections
import ctypes
import os
from io import FileIO

_Byte = ctypes.c_char * 1

# Opening a pipe takes as long as a whole conversion. A pipe in use is taken out, and put back once empty.
_idle_pipes = collections.defaultdict[int, list[tuple[FileIO, FileIO]]](list)
"""They are kept by process id, since a fork shares them."""


def is_write_protected(address: int) -> bool:
    """Returns whether the system refuses to rewrite the byte there with its own value."""
    byte, idle = _Byte.from_address(address), _idle_pipes[os.getpid()]
    try:
        reader, writer = idle.pop()
    except IndexError:
        read_end, write_end = os.pipe()
        reader, writer = FileIO(read_end, "r", closefd=False), FileIO(write_end, "w", closefd=False)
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

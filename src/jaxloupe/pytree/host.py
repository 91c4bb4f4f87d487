"""Joining and splitting small arrays in host memory, which compiles nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxloupe._compat import arrays

# Past this many bytes a member, XLA's threads outrun a copy here, and repay their compilation.
_SMALL_BYTES = 1 << 16
# Up to this many, a second copy costs less than a Python statement, so buffers are joined a block at a time.
_TINY_BYTES = 1 << 11
_BLOCK = 256
ALIGNMENT = 64
"""JAX and TensorFlow take over a buffer only if it starts at a multiple of this."""


def suits_host(leaf: Any, member_count: int = 1) -> bool:
    """Whether the host route is open to a leaf that holds this many members, and is the faster one."""
    if type(leaf) is not arrays.ArrayImpl:
        return not isinstance(leaf, jax.Array)
    is_small = math.prod(leaf.shape) * leaf.dtype.itemsize <= _SMALL_BYTES * member_count
    return is_small and arrays.is_on_one_local_cpu(leaf)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned, so that JAX takes it over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)


def corners(rows: np.ndarray, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """An index for the first `shape` elements of each of these rows."""
    return (rows, *map(slice, shape))


def fill_rows(rows: np.ndarray, leaves: Sequence[Any]) -> None:
    """`rows[i] = leaves[i]`, for leaves of one Python type, dtype and shape."""
    first = leaves[0]
    if not rows.size or (type(first) is arrays.ArrayImpl and _copied_as_bytes(rows, leaves)):
        return
    with np.errstate(over="ignore"):
        if not isinstance(first, jax.Array | np.ndarray):
            rows[...] = np.array(leaves).reshape(-1, *[1] * (rows.ndim - 1))
            return
        for index, leaf in enumerate(leaves):
            rows[index] = np.asarray(leaf)


def _copied_as_bytes(rows: np.ndarray, leaves: Sequence[Any]) -> bool:
    """Reading a JAX array's buffer costs half of what making a NumPy array of it does."""
    if not rows.flags.c_contiguous or rows.shape[1:] != leaves[0].shape:
        return False
    size = rows.nbytes // len(leaves)
    try:
        target = rows.data.cast("B")
        if size > _TINY_BYTES:
            for index, leaf in enumerate(leaves):
                target[index * size : (index + 1) * size] = memoryview(leaf).cast("B")
        else:
            for start in range(0, len(leaves), _BLOCK):
                target[start * size : (start + _BLOCK) * size] = b"".join(leaves[start : start + _BLOCK])
    except (TypeError, ValueError, BufferError):  # bfloat16 and unusual layouts offer no plain buffer.
        return False
    return True

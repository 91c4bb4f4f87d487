"""Joining and splitting small arrays in host memory, which compiles nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxloupe._compat import arrays
from jaxloupe.core.grouping import grouped
from jaxloupe.pytree.repeated import compiled_stacks

# Past this many bytes a member, XLA's threads outrun a copy here, and repay their compilation.
_SMALL_BYTES = 1 << 16
# Up to this many, a second copy costs less than a Python statement, so buffers are joined a block at a time.
_TINY_BYTES = 1 << 11
_BLOCK = 256
# NumPy asks for huge pages from the first size. Any one array keeps its whole block alive, hence the second.
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 1 << 22, 1 << 24
ALIGNMENT = 64
"""JAX and TensorFlow take over a buffer only if it starts at a multiple of this."""


def suits_host(leaf: Any, member_count: int = 1) -> bool:
    """Whether the host route is open to a leaf that holds this many members, and is the faster one."""
    if type(leaf) is not arrays.concrete_type():
        return not isinstance(leaf, jax.Array)
    is_small = math.prod(leaf.shape) * leaf.dtype.itemsize <= _SMALL_BYTES * member_count
    return is_small and arrays.is_on_one_local_cpu(leaf)


def stacks_of_plain_columns(columns: Sequence[Sequence[Any]]) -> dict[int, Any]:
    """By position, for the columns of small, free arrays of one type, as a model's weights are.

    They need none of the care that other columns do, which takes longer than copying them.
    """
    positions = grouped(range(len(columns)), lambda position: arrays.common_free_type(columns[position]))
    positions.pop(None, None)
    positions = {own: found for own, found in positions.items() if suits_host(columns[found[0]][0])}
    if not positions or jax.default_backend() != "cpu":
        return {}
    if compiled := compiled_stacks(columns, positions):
        return compiled
    batches = []
    for own, found in positions.items():
        # Columns of one type are filled as one array, if each then starts where JAX can take it over.
        size = len(columns[0]) * math.prod(own.shape) * own.dtype.itemsize
        step = max(1, _MAX_BLOCK_BYTES // size) if size and not size % ALIGNMENT else 1
        batches += [(own, found[start : start + step]) for start in range(0, len(found), step)]
    stacks: dict[int, Any] = {}
    blanks = _empties([((len(found) * len(columns[0]), *own.shape), own.dtype) for own, found in batches])
    for (own, found), rows in zip(batches, blanks, strict=True):
        fill_rows(rows, [leaf for position in found for leaf in columns[position]])
        parts = list(rows.reshape(len(found), len(columns[0]), *own.shape))
        stacks.update(zip(found, arrays.from_host(parts, own.weak_type, None, copy=False), strict=True))
    return stacks


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned, so that JAX takes it over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)


def _empties(types: Sequence[tuple[tuple[int, ...], np.dtype]]) -> Iterator[np.ndarray]:
    """Touching new memory takes longer than copying into it, unless it is in a block large enough for huge pages."""
    sizes = [-(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT for shape, dtype in types]
    left, block, start = sum(sizes), np.empty(0, np.uint8), 0
    for (shape, dtype), size in zip(types, sizes, strict=True):
        if start + size > len(block) or not len(block):
            wanted = min(left, _MAX_BLOCK_BYTES) if left >= _MIN_BLOCK_BYTES else 0
            block, start = empty((max(size, wanted),), block.dtype), 0
        yield np.ndarray(shape, dtype, block.data, start)
        start, left = start + size, left - size


def corners(rows: np.ndarray, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """An index for the first `shape` elements of each of these rows."""
    return (rows, *map(slice, shape))


def fill_rows(rows: np.ndarray, leaves: Sequence[Any]) -> None:
    """`rows[i] = leaves[i]`, for leaves of one Python type, dtype and shape."""
    first = leaves[0]
    if not rows.size or (type(first) is arrays.concrete_type() and _copied_as_bytes(rows, leaves)):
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
            for start, leaf in zip(range(0, rows.nbytes, size), leaves, strict=True):
                target[start : start + size] = memoryview(leaf).cast("B")
        else:
            for start in range(0, len(leaves), _BLOCK):
                target[start * size : (start + _BLOCK) * size] = b"".join(leaves[start : start + _BLOCK])
    except (TypeError, ValueError, BufferError):  # bfloat16 and unusual layouts offer no plain buffer.
        return False
    return True

"""Joins and splits small arrays in host memory, which needs no compilation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxloupe._compat import arrays
from jaxloupe.core.grouping import grouped
from jaxloupe.pytree.compiled_stacks import stack_if_repeated

# Past this many bytes a member, XLA's threads outrun a copy here, and repay their compilation.
_SMALL_BYTES = 1 << 16
# Up to this many, a second copy costs less than a Python statement, so many buffers are joined at once.
_TINY_BYTES = 1 << 11
_BUFFERS_JOINED_AT_ONCE = 256
# From this size on, NumPy asks the system for huge pages.
_MIN_BLOCK_BYTES = 1 << 22
# Any one array keeps its whole block alive, so blocks stay small.
_MAX_BLOCK_BYTES = 1 << 24
ALIGNMENT = 64
"""JAX and TensorFlow take over a buffer only if it starts at a multiple of this."""


def suits_host(leaf: Any, member_count: int = 1) -> bool:
    """Returns whether a leaf that holds this many members can be handled in NumPy, and is faster there."""
    if type(leaf) is not arrays.concrete_type():
        return not isinstance(leaf, jax.Array)
    is_small = math.prod(leaf.shape) * leaf.dtype.itemsize <= _SMALL_BYTES * member_count
    return is_small and arrays.is_on_one_local_cpu(leaf)


def stack_plain_columns(columns: Sequence[Sequence[Any]]) -> dict[int, Any]:
    """Stacks the columns of small, uncommitted arrays of one type, such as a model's weights.

    They need none of the checks of `Column`, which take longer than the copy. Returns the stacks by column position.
    """
    by_type = grouped(range(len(columns)), lambda position: arrays.common_uncommitted_type(columns[position]))
    by_type.pop(None, None)
    by_type = {aval: positions for aval, positions in by_type.items() if suits_host(columns[positions[0]][0])}
    if not by_type or jax.default_backend() != "cpu":
        return {}
    stacks = stack_if_repeated(columns, by_type)
    if stacks:
        return stacks

    # Columns of one type are filled as one array, if each stack then starts where JAX can take it over.
    member_count = len(columns[0])
    batches = []
    for aval, positions in by_type.items():
        stack_bytes = member_count * math.prod(aval.shape) * aval.dtype.itemsize
        stays_aligned = stack_bytes > 0 and stack_bytes % ALIGNMENT == 0
        step = max(1, _MAX_BLOCK_BYTES // stack_bytes) if stays_aligned else 1
        for start in range(0, len(positions), step):
            batches.append((aval, positions[start : start + step]))

    stacks = {}
    batch_types = [((len(positions) * member_count, *aval.shape), aval.dtype) for aval, positions in batches]
    for (aval, positions), rows in zip(batches, _allocate_together(batch_types), strict=True):
        leaves: list[Any] = []
        for position in positions:
            leaves += columns[position]
        fill_rows(rows, leaves)
        parts = list(rows.reshape(len(positions), member_count, *aval.shape))
        stacks.update(zip(positions, arrays.from_host(parts, aval.weak_type, None, copy=False), strict=True))
    return stacks


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialized array that JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)


def _allocate_together(types: Sequence[tuple[tuple[int, ...], np.dtype]]) -> Iterator[np.ndarray]:
    """Yields an aligned, uninitialized array of each type, cut from common blocks.

    Touching new memory takes longer than copying into it, unless it is in a block large enough for huge pages.
    """
    sizes = [math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) * ALIGNMENT for shape, dtype in types]
    bytes_left = sum(sizes)
    block, start = np.empty(0, np.uint8), 0
    for (shape, dtype), size in zip(types, sizes, strict=True):
        if start + size > len(block) or not len(block):
            block_size = min(bytes_left, _MAX_BLOCK_BYTES) if bytes_left >= _MIN_BLOCK_BYTES else 0
            block, start = aligned_empty((max(size, block_size),), block.dtype), 0
        yield np.ndarray(shape, dtype, block.data, start)
        start += size
        bytes_left -= size


def corner_index(rows: np.ndarray, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Returns an index for the leading corner, of this shape, of each of these rows."""
    return (rows, *map(slice, shape))


def fill_rows(rows: np.ndarray, leaves: Sequence[Any]) -> None:
    """Sets `rows[i] = leaves[i]`, for leaves of one Python type, dtype and shape."""
    first = leaves[0]
    if not rows.size or (type(first) is arrays.concrete_type() and _try_copying_bytes(rows, leaves)):
        return
    with np.errstate(over="ignore"):
        if not isinstance(first, jax.Array | np.ndarray):
            rows[...] = np.array(leaves).reshape(-1, *[1] * (rows.ndim - 1))
            return
        for index, leaf in enumerate(leaves):
            rows[index] = np.asarray(leaf)


def _try_copying_bytes(rows: np.ndarray, leaves: Sequence[Any]) -> bool:
    """Copies JAX arrays through their buffers, at half the cost of `np.asarray`. Returns False if it cannot."""
    if not rows.flags.c_contiguous or rows.shape[1:] != leaves[0].shape:
        return False
    size = rows.nbytes // len(leaves)
    try:
        target = rows.data.cast("B")
        if size > _TINY_BYTES:
            for start, leaf in zip(range(0, rows.nbytes, size), leaves, strict=True):
                target[start : start + size] = memoryview(leaf).cast("B")
        else:
            for start in range(0, len(leaves), _BUFFERS_JOINED_AT_ONCE):
                stop = start + _BUFFERS_JOINED_AT_ONCE
                target[start * size : stop * size] = b"".join(leaves[start:stop])
    except (TypeError, ValueError, BufferError):  # bfloat16 and unusual layouts offer no plain buffer.
        return False
    return True

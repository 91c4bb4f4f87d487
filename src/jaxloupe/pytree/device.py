"""Joins and splits arrays on their devices, a chunk at a time.

XLA's time to compile a stack grows faster than its length, and it compiles anew for every length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding
from jaxtyping import Array, Int, Shaped

from jaxloupe._compat import arrays
from jaxloupe.frameworks.axes import indexing
from jaxloupe.pytree.placement import jit_with_placement

CHUNK = 32


def _chunks(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + CHUNK] for start in range(0, len(items), CHUNK)]


def concatenate(parts: Sequence[Any], axis: int) -> Shaped[Array, "..."]:
    """Concatenates any number of arrays of one dtype, concrete or traced."""
    parts = _with_common_sharding(parts, axis)
    while len(parts) > 1:
        parts = [lax.concatenate(chunk, axis) for chunk in _chunks(parts)]
    return parts[0]


def _with_common_sharding(parts: Sequence[Any], axis: int | None) -> Sequence[Any]:
    """Reshards the parts alike, since JAX refuses to join arrays whose explicit shardings differ."""
    if len(parts) < 2:
        return parts
    shardings = dict.fromkeys(jax.typeof(part).sharding for part in parts)
    common = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if common is None or len(shardings) == 1:
        return parts
    if axis is not None:
        common = indexing(parts[0].ndim, axis, 1).sharding(common)
    return [jax.sharding.reshard(part, common) for part in parts]


def replicate_axis(array: Any, axis: int) -> Any:
    """Returns the array with one axis no longer sharded, ready to be indexed along it.

    JAX refuses to index an axis that is sharded explicitly, and would gather any other again for each chunk.
    """
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = jax.typeof(array).sharding if is_traced else array.sharding
    if not isinstance(sharding, NamedSharding) or axis >= len(sharding.spec) or sharding.spec[axis] is None:
        return array
    replicated = indexing(array.ndim, axis, 1).sharding(sharding)
    return jax.sharding.reshard(array, replicated) if is_traced else jit_with_placement(_identity, replicated)(array)


def take_rows(array: Any, rows: Int[np.ndarray, " n"]) -> Shaped[Array, "n ..."]:
    """Returns `array[rows]`, without the operations that correct an index that is out of range."""
    return replicate_axis(array, 0).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def index_along(array: Any, index: Any, axis: int) -> Shaped[Array, "..."]:
    return array[(slice(None),) * axis + (index,)]


def _identity(array: Any) -> Any:
    return array


def stack_traced(leaves: Sequence[Any], axis: int) -> Shaped[Array, "..."]:
    return concatenate([jnp.stack(chunk, axis) for chunk in _chunks(_with_common_sharding(leaves, None))], axis)


def unstack_traced(array: Any, axis: int) -> Sequence[Shaped[Array, "..."]]:
    length = array.shape[axis]
    if length <= CHUNK:
        return jnp.unstack(array, axis=axis)
    chunk_count = length // CHUNK
    head = lax.slice_in_dim(array, 0, chunk_count * CHUNK, axis=axis)
    head = head.reshape(*array.shape[:axis], chunk_count, CHUNK, *array.shape[axis + 1 :])
    full_chunks = unstack_traced(head, axis)
    tail = lax.slice_in_dim(array, chunk_count * CHUNK, length, axis=axis)
    rows: list[Any] = []
    for chunk in (*full_chunks, tail):
        if chunk.shape[axis]:
            rows += jnp.unstack(chunk, axis=axis)
    return rows


def _empty_stack(like: Any, length: int, axis: int) -> Shaped[Array, "..."]:
    shape = list(like.shape)
    shape.insert(axis, length)
    return lax.broadcast_in_dim(like, shape, [i for i in range(len(shape)) if i != axis])


def _write_chunk(result: Any, start: Int[Array, ""], leaves: Sequence[Any], axis: int) -> Shaped[Array, "..."]:
    return lax.dynamic_update_slice_in_dim(result, jnp.stack(leaves, axis), start, axis)


def stack(leaves: Sequence[Any], axis: int, placement: Sharding | None) -> Shaped[Array, "..."]:
    """Stacks concrete arrays of one type and placement, in no more memory than the result and one chunk."""
    if len(leaves) <= CHUNK:
        return jit_with_placement(jnp.stack, placement, static_argnums=1)(leaves, axis)
    result = jit_with_placement(_empty_stack, placement, static_argnums=(1, 2))(leaves[0], len(leaves), axis)
    write = jit_with_placement(_write_chunk, placement, static_argnums=3, donate_argnums=0)
    with jax.transfer_guard_host_to_device("allow"):  # A guard is there for the user's data, not for our one integer.
        for start in _chunk_starts(len(leaves)):
            result = write(result, start, leaves[start : start + CHUNK], axis)
    return result


def _read_chunk(array: Any, start: Int[Array, ""], count: int, axis: int) -> Sequence[Shaped[Array, "..."]]:
    return jnp.unstack(lax.dynamic_slice_in_dim(array, start, count, axis), axis=axis)


def unstack(array: Any, axis: int, placement: Sharding | None) -> list[Shaped[Array, "..."]]:
    length = array.shape[axis]
    read = jit_with_placement(_read_chunk, placement, static_argnums=(2, 3))
    rows: list[Any] = [None] * length
    with jax.transfer_guard_host_to_device("allow"):
        for start in _chunk_starts(length):
            rows[start : start + CHUNK] = read(array, start, min(CHUNK, length), axis)
    return rows


def _chunk_starts(length: int) -> list[int]:
    """Returns where each chunk starts. The last overlaps the one before, so that one kernel serves them all."""
    return [max(0, min(start, length - CHUNK)) for start in range(0, length, CHUNK)]


def as_type(array: Any, dtype: Any, weak: bool) -> Shaped[Array, "..."]:
    if array.dtype == dtype and getattr(array, "weak_type", False) == weak:
        return array
    return arrays.converted(array, dtype, weak)

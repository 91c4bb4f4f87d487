"""Keeping arrays where the user's program has them, on their mesh and their devices, while we run it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxloupe._compat import shardings
from jaxloupe.core.grouping import grouped


def under_mesh_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which one can compute with the array.

    `auto_axes` and `explicit_axes` change the mesh for a stretch of a Jaxpr, and JAX refuses to mix two meshes.
    """
    if not _is_on_another_mesh(array):
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.typeof(array).sharding.mesh)


def on_current_mesh(array: Any) -> Any:
    """Returns the array, replicated on the current mesh if it was computed under another."""
    return jax.sharding.reshard(array, jax.P()) if _is_on_another_mesh(array) else array


def _is_on_another_mesh(array: Any) -> bool:
    mesh, current = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
    return not mesh.empty and not current.empty and mesh != current


def constrained(values: Sequence[Any], requested: Sequence[Any]) -> list[Any]:
    """Applies the `in_shardings` or `out_shardings` of a `jit`. Explicit axes are in the types already."""
    placed = []
    for value, sharding in zip(values, requested, strict=True):
        is_automatic = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes
        placed.append(lax.with_sharding_constraint(value, sharding) if is_automatic else value)
    return placed


def behind_barriers(values: Sequence[Any]) -> list[Any]:
    """Passes the arrays through `optimization_barrier`, which XLA does not fuse across."""
    results, types = list(values), [jax.typeof(value) for value in values]
    array_positions = [i for i, aval in enumerate(types) if isinstance(aval, jax.core.ShapedArray)]
    # One barrier for all would make each of them vary over the devices as any of them does.
    for positions in grouped(array_positions, lambda i: shardings.varying_axes(types[i])).values():
        for i, value in zip(positions, lax.optimization_barrier([values[i] for i in positions]), strict=True):
            results[i] = value
    return results


def first_replica(array: Any, axes: Sequence[int]) -> Any:
    """Drops these leading axes, along which every device has the same values."""
    if not axes:
        return array
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        spec = [None if axis in axes else entry for axis, entry in enumerate(sharding.spec)]
        array = jax.sharding.reshard(array, sharding.update(spec=jax.P(*spec)))
    return array[tuple(0 if axis in axes else slice(None) for axis in range(max(axes) + 1))]

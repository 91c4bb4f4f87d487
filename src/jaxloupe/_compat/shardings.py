"""What JAX knows of how arrays are sharded, before XLA decides the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from jaxloupe._compat.private import guarded


@guarded
def varying_axes(aval: Any) -> frozenset[str]:
    """Returns the mesh axes along which a value inside `shard_map` differs between devices."""
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma


def varying(array: Any, axes: Iterable[Any]) -> Any:
    """Returns the same array inside `shard_map`, with a type that also varies along `axes`."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(jax.typeof(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def differing_axes(aval: Any) -> tuple[str, ...]:
    """Returns the mesh axes along which devices hold different values of one shape, partial sums included."""
    unreduced = getattr(getattr(aval, "mat", None), "unreduced", ())
    return tuple(sorted(map(str, {*varying_axes(aval), *unreduced, *aval.sharding.spec.unreduced})))


@guarded
def argument_shardings(traced: Any) -> list[jax.NamedSharding | None]:
    """Returns the sharding of each flat argument, or None if it is not on a mesh.

    What `in_shardings` asks for wins over the sharding of the array that was passed.
    """
    passed = [meta.sharding for meta in traced._meta_tys_flat]
    in_shardings = traced._params["in_shardings"]
    requested = in_shardings[len(in_shardings) - len(passed) :]  # Closed-over tracers come first.
    shardings = []
    for request, actual in zip(requested, passed, strict=True):
        sharding = request if is_on_mesh(request) else actual
        shardings.append(sharding if is_on_mesh(sharding) else None)
    return shardings


def is_on_mesh(sharding: object) -> bool:
    return isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty

"""What JAX knows of where arrays lie, before XLA decides the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from jaxloupe._compat.private import guarded


@guarded
def varying_axes(aval: Any) -> frozenset[str]:
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma


def varying(array: Any, axes: Iterable[Any]) -> Any:
    """Inside `shard_map`, the same array with a type that varies along these axes too."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(jax.typeof(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def differing_axes(aval: Any) -> tuple[str, ...]:
    """The mesh axes along which devices hold different values of one shape, partial sums included."""
    unreduced = getattr(getattr(aval, "mat", None), "unreduced", ())
    return tuple(sorted(map(str, {*varying_axes(aval), *unreduced, *aval.sharding.spec.unreduced})))


@guarded
def argument_shardings(traced: Any) -> list[jax.NamedSharding | None]:
    """For each flat argument: what `in_shardings` asks for, or else how the array lay, if that is on a mesh."""
    own = [meta.sharding for meta in traced._meta_tys_flat]
    asked = traced._params["in_shardings"][len(traced._params["in_shardings"]) - len(own) :]
    return [
        next((one for one in pair if isinstance(one, jax.NamedSharding) and not one.mesh.empty), None)
        for pair in zip(asked, own, strict=True)
    ]

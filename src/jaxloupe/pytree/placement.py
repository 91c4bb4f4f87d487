"""Finds where an array lives, and where it should live once axes are added or taken away."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from jaxloupe._compat import arrays
from jaxloupe.frameworks.axes import AxisChange, partitions


def placement_of(leaf: Any) -> Sharding | None:
    """Returns a leaf's sharding, or None if the leaf is not committed to any device."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding if is_concrete and leaf.committed else None


def after_axis_change(placement: Sharding | None, change: AxisChange) -> Sharding | None:
    """Returns the sharding with its axes changed. One that has no axes to edit gives None, which leaves it to XLA."""
    if isinstance(placement, NamedSharding):
        return change.sharding(placement)
    return placement if arrays.is_one_device(placement) else None


def fit_to_shape(placement: Sharding | None, shape: Sequence[int]) -> Sharding | None:
    """Returns the sharding with each axis replicated whose length in `shape` its devices do not divide."""
    if not isinstance(placement, NamedSharding):
        return placement
    entries = partitions(placement.spec)
    for axis, entry in enumerate(entries):
        names = entry if isinstance(entry, tuple) else (entry,)
        if shape[axis] % math.prod(placement.mesh.shape.get(name, 1) for name in names):
            entries[axis] = None
    return placement.update(spec=placement.spec.update(partitions=entries))


@functools.lru_cache(maxsize=256)
def jit_with_placement(fun: Callable[..., Any], placement: Sharding | None, **options: Any) -> Callable[..., Any]:
    """Returns `fun` under jit, with all its results at `placement`."""
    return jax.jit(fun, out_shardings=placement, **options)

"""Where an array lives, and where it should live once axes are added or taken away."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding
from jaxtyping import PyTree

from jaxloupe._compat import arrays, frameworks

Respec = Callable[[Sequence[Any]], Sequence[Any]]
"""From one entry for each axis of an array, to one for each axis of the result. None is replicated."""


def placement_of(leaf: Any) -> Sharding | None:
    """None for what is free to go anywhere."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding if is_concrete and leaf.committed else None


def inserting(axis: int, rank: int) -> Respec:
    """Broadcasting to `rank` axes, then stacking."""

    def respec(entries: Sequence[Any]) -> Sequence[Any]:
        widened = [None] * (rank - len(entries)) + list(entries)
        return [*widened[:axis], None, *widened[axis:]]

    return respec


def replacing(axis: int, count: int) -> Respec:
    """Indexing one axis with an index of `count` axes."""
    return lambda entries: [*entries[:axis], *[None] * count, *entries[axis + 1 :]]


def moved(placement: Sharding | None, rank: int, respec: Respec) -> Sharding | None:
    """None also for a kind of sharding that has no axes to edit, which leaves it to XLA."""
    if isinstance(placement, NamedSharding):
        written = list(placement.spec.partitions if hasattr(placement.spec, "partitions") else placement.spec)
        entries = list(respec(written + [None] * (rank - len(written))))
        # P("d") and P("d", None) are unequal, so keep to the form that the user wrote.
        while len(written) < rank and entries and entries[-1] is None:
            entries.pop()
        return placement.update(spec=placement.spec.update(partitions=entries))
    return placement if isinstance(placement, arrays.SingleDeviceSharding) else None


@functools.lru_cache(maxsize=256)
def compiled(fun: Callable[..., Any], placement: Sharding | None, **options: Any) -> Callable[..., Any]:
    """`fun` under jit, with all its results at `placement`."""
    return jax.jit(fun, out_shardings=placement, **options)


def with_nnx_axes(tree: PyTree, respec_for: Callable[[int], tuple[int, Respec]]) -> PyTree:
    """NNX Variables name a mesh axis for each axis of their value, so those names must move with the axes.

    `respec_for` takes a leaf's position and gives its rank before the change, and the change.
    """
    if not frameworks.nnx_types():
        return tree
    variable_type, key = frameworks.nnx().Variable, frameworks.NNX_SHARDING_KEY
    position = 0
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, variable_type)):
        if not isinstance(node, variable_type):
            position += 1
            continue
        count, names = len(jax.tree.leaves(node)), node.get_metadata().get(key)
        if names and count == 1 and hasattr(node.get_raw_value(), "shape"):
            rank, respec = respec_for(position)
            if isinstance(names, NamedSharding):
                node.set_metadata(key, moved(names, rank, respec))
            else:
                entries = respec([*names, *[None] * (rank - len(names))])
                node.set_metadata(key, jax.P(*entries) if isinstance(names, jax.P) else tuple(entries))
        position += count
    return tree

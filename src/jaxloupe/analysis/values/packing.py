"""Joining the statistics of all markers into a few arrays, since every result of a compiled program takes time."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe.core.grouping import grouped


def packed(vectors: dict[int, Any]) -> dict[tuple[int, ...], Any]:
    """Stacks the vectors of each type. The key of a stack lists the cell index of each row's marker."""
    stacks = {}
    for places in grouped(vectors, lambda place: jax.typeof(vectors[place])).values():
        # Stacked in the order in which they were measured, whole batches stay together, which compiles faster.
        distinct = {id(vectors[place]): vectors[place] for place in places}
        stack = jnp.stack(list(distinct.values()), -2)
        # The rows are then sorted, so that the structure does not depend on which arrays happened to be one.
        row_of = {key: row for row, key in enumerate(distinct)}
        rows = np.array([row_of[id(vectors[place])] for place in sorted(places)])
        stacks[tuple(sorted(places))] = stack[..., rows, :]
    return stacks


def unpacked(stacks: dict[Any, Any]) -> dict[int, Any]:
    vectors: dict[int, Any] = {}
    for places, stack in stacks.items():
        vectors.update((place, stack[..., row, :]) for row, place in enumerate(places))
    return vectors

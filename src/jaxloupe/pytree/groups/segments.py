"""Sums and products of rows, for each segment. Which row is in which segment is known ahead of time."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Shaped

from jaxloupe.pytree import device
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.leaves import describe

# A table has at most about this many cells for each real row.
_MAX_PADDING = 2
# The derivatives of a product of n factors take n times its work, so longer ones are taken in stages.
_MAX_FACTORS = 16


def checked_segments(by: Any, count: int) -> Rows:
    """Returns the argument `by` as an array, and raises unless it has a segment for each of `count` members."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(by)):
        raise TypeError("by is traced, but it decides the shape of the result. Close over it, as a list or an array.")
    segments = np.asarray(by)
    if segments.dtype.kind not in "iu" or segments.ndim != 1:
        raise TypeError(f"by takes one integer for each member, the number of its segment, not {describe(by)}.")
    if len(segments) != count:
        raise ValueError(f"by has {len(segments)} segment numbers, but there are {count} members.")
    out_of_range = np.flatnonzero((segments < 0) | (segments >= 2**31 - 1))
    if len(out_of_range):
        member = out_of_range[0]
        raise ValueError(f"Segments are numbered from 0 up, but by has {segments[member]} for member {member}.")
    return segments.astype(np.int32)


def segment_sum(values: Shaped[Array, "n ..."], segments: Rows, count: int) -> Shaped[Array, "count ..."]:
    is_sorted = bool((segments[:-1] <= segments[1:]).all())
    values = device.replicate_axis(values, 0)
    total = jnp.zeros_like(values, shape=(count, *values.shape[1:]))
    sharding = jax.typeof(values).sharding
    if any(sharding.spec):
        total = jax.sharding.reshard(total, sharding if isinstance(values, jax.core.Tracer) else values.sharding)
    inner = tuple(range(1, values.ndim))
    axes = jax.lax.ScatterDimensionNumbers(inner, (0,), (0,))
    return jax.lax.scatter_add(
        total, segments[:, None], values, axes, indices_are_sorted=is_sorted, mode="promise_in_bounds"
    )


class SegmentTables:
    """Lays out each segment's rows side by side in a padded table, since a scattered product has no derivative.

    Segments of very unlike sizes go in tables of their own, which bounds the padding.
    """

    def __init__(self, segments: Rows, count: int) -> None:
        sizes = np.bincount(segments, minlength=count)
        rows_by_segment = np.argsort(segments, kind="stable")
        starts = np.cumsum(sizes) - sizes
        self.masks = []
        """For each table, which of its cells are real."""
        table_segments, table_rows = [], []
        remaining = np.argsort(-sizes, kind="stable")
        while len(remaining):
            # The largest remaining segment sets the width, and smaller ones join until there is too much padding.
            width = max(1, int(sizes[remaining[0]]))
            cell_counts = np.arange(1, len(remaining) + 1) * width
            height = np.count_nonzero(cell_counts <= _MAX_PADDING * np.cumsum(sizes[remaining] + 1))
            chosen, remaining = np.sort(remaining[:height]), remaining[height:]
            mask = np.arange(width) < sizes[chosen, None]
            # Padding repeats a real row, so a function of it stays in its domain.
            cells = (starts[chosen, None] + np.where(mask, np.arange(width), 0)) % len(segments)
            self.masks.append(mask)
            table_rows.append(rows_by_segment[cells].ravel())
            table_segments.append(chosen)
        self.rows: Rows = np.concatenate(table_rows).astype(np.int32)
        """The row in each cell of all the tables."""
        self._order = np.argsort(np.concatenate(table_segments)).astype(np.int32)

    def products(self, values: Shaped[Array, "cells ..."]) -> Shaped[Array, "count ..."]:
        """Returns each segment's product. `values` has one entry for each of `rows`."""
        parts = jax.lax.split(device.replicate_axis(values, 0), [mask.size for mask in self.masks])
        products = []
        for part, mask in zip(parts, self.masks, strict=True):
            table = part.reshape(*mask.shape, *part.shape[1:])
            if not mask.all():
                table = jnp.where(np.expand_dims(mask, tuple(range(2, table.ndim))), table, 1)
            products.append(table.squeeze(1) if mask.shape[1] == 1 else _product(jnp.moveaxis(table, 1, -1)))
        return products[0] if len(products) == 1 else device.take_rows(jnp.concatenate(products), self._order)


@jax.jit
def _product(factors: Shaped[Array, "... n"]) -> Shaped[Array, "..."]:
    if not jnp.issubdtype(factors.dtype, jnp.inexact):
        return factors.prod(-1, dtype=factors.dtype)
    while factors.shape[-1] > _MAX_FACTORS:
        count = factors.shape[-1]
        stages = math.ceil(count / _MAX_FACTORS)
        width = math.ceil(count / stages)
        widths = [(0, 0, 0)] * (factors.ndim - 1) + [(0, stages * width - count, 0)]
        padded = jax.lax.pad(factors, np.ones((), factors.dtype), widths)
        factors = _derivative(padded.reshape(*factors.shape[:-1], stages, width), 0)
    return _derivative(factors, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _derivative(factors: Inexact[Array, "... n"], order: int) -> Inexact[Array, "..."]:
    """Returns a derivative of the product, with one axis for each order. Each entry is the other factors' product.

    Nothing is divided, so it is right at zero. JAX's own rule is too, but compiles a tree of kernels at each order.
    """
    *varied, factor = np.indices((factors.shape[-1],) * (order + 1), sparse=True)
    product = jnp.expand_dims(factors, range(factors.ndim - 1, factors.ndim - 1 + order))
    if order:
        is_varied = functools.reduce(np.logical_or, [index == factor for index in varied])
        is_twice = functools.reduce(np.logical_or, [a == b for a, b in itertools.combinations(varied, 2)], np.False_)
        # A factor that is differentiated once becomes 1, and one that is differentiated twice becomes 0.
        product = jnp.where(is_varied, (~is_twice).astype(factors.dtype), product)
    return product.prod(-1)


@_derivative.defjvp
def _next_derivative(order: int, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    (factors,), (tangent,) = primals, tangents
    derivatives, batch = _derivative(factors, order + 1), tuple(range(factors.ndim - 1))
    contracted = (derivatives.ndim - 1,), (tangent.ndim - 1,)
    return _derivative(factors, order), jax.lax.dot_general(
        derivatives, tangent, (contracted, (batch, batch)), "highest"
    )

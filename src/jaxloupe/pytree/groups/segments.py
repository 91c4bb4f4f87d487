"""Sums and products of rows, for each segment. Which row is in which segment is known ahead of time."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Shaped

from jaxloupe.pytree import device
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.leaves import describe

_MAX_PADDING = 2
# The slopes of a product of n factors take n times its work, so longer ones are taken in stages.
_MAX_FACTORS = 16


def checked_segments(by: Any, count: int) -> Rows:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(by)):
        raise TypeError("by is traced, but it decides the shape of the result. Close over it, as a list or an array.")
    segments = np.asarray(by)
    if segments.dtype.kind not in "iu" or segments.ndim != 1:
        raise TypeError(f"by takes one integer for each member, the number of its segment, not {describe(by)}.")
    if len(segments) != count:
        raise ValueError(f"by has {len(segments)} segment numbers, but there are {count} members.")
    for member in np.flatnonzero((segments < 0) | (segments >= 2**31 - 1)):
        raise ValueError(f"Segments are numbered from 0 up, but by has {segments[member]} for member {member}.")
    return segments.astype(np.int32)


def summed(values: Shaped[Array, "n ..."], segments: Rows, count: int) -> Shaped[Array, "count ..."]:
    is_sorted = bool((segments[:-1] <= segments[1:]).all())
    values = device.whole_along(values, 0)
    total = jnp.zeros_like(values, shape=(count, *values.shape[1:]))
    if any((sharding := jax.typeof(values).sharding).spec):
        total = jax.sharding.reshard(total, sharding if isinstance(values, jax.core.Tracer) else values.sharding)
    inner = tuple(range(1, values.ndim))
    axes = jax.lax.ScatterDimensionNumbers(inner, (0,), (0,))
    return jax.lax.scatter_add(
        total, segments[:, None], values, axes, indices_are_sorted=is_sorted, mode="promise_in_bounds"
    )


class Tables:
    """Each segment's rows side by side, since a scattered product has no derivative.

    Segments of very unlike sizes go in tables of their own, which bounds the padding.
    """

    def __init__(self, segments: Rows, count: int) -> None:
        sizes = np.bincount(segments, minlength=count)
        by_segment, starts = np.argsort(segments, kind="stable"), np.cumsum(sizes) - sizes
        left = np.argsort(-sizes, kind="stable")
        self.masks, chosen, rows = [], [], []
        while len(left):
            width = max(1, int(sizes[left[0]]))
            fitting = np.count_nonzero(np.arange(1, len(left) + 1) * width <= _MAX_PADDING * np.cumsum(sizes[left] + 1))
            own, left = np.sort(left[:fitting]), left[fitting:]
            self.masks.append(np.arange(width) < sizes[own, None])
            # Padding repeats a real row, so a function of it stays in its domain.
            rows.append(by_segment[(starts[own, None] + np.arange(width) * self.masks[-1]) % len(segments)].ravel())
            chosen.append(own)
        self.rows: Rows = np.concatenate(rows).astype(np.int32)
        self._order = np.argsort(np.concatenate(chosen)).astype(np.int32)

    def multiplied(self, values: Shaped[Array, "cells ..."]) -> Shaped[Array, "count ..."]:
        """`values` has one entry for each of `rows`."""
        parts = jax.lax.split(device.whole_along(values, 0), [mask.size for mask in self.masks])
        products = []
        for part, mask in zip(parts, self.masks, strict=True):
            table = part.reshape(*mask.shape, *part.shape[1:])
            if not mask.all():
                table = jnp.where(np.expand_dims(mask, tuple(range(2, table.ndim))), table, 1)
            products.append(table.squeeze(1) if mask.shape[1] == 1 else _product(jnp.moveaxis(table, 1, -1)))
        return products[0] if len(products) == 1 else device.rows_of(jnp.concatenate(products), self._order)


@jax.jit
def _product(factors: Shaped[Array, "... n"]) -> Shaped[Array, "..."]:
    if not jnp.issubdtype(factors.dtype, jnp.inexact):
        return factors.prod(-1, dtype=factors.dtype)
    while (count := factors.shape[-1]) > _MAX_FACTORS:
        stages = -(-count // _MAX_FACTORS)
        width = -(-count // stages)
        widths = [(0, 0, 0)] * (factors.ndim - 1) + [(0, stages * width - count, 0)]
        padded = jax.lax.pad(factors, np.ones((), factors.dtype), widths)
        factors = _derivative(padded.reshape(*factors.shape[:-1], stages, width), 0)
    return _derivative(factors, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _derivative(factors: Inexact[Array, "... n"], order: int) -> Inexact[Array, "..."]:
    """A derivative of the product, with one axis for each order: the product of the other factors.

    Nothing is divided, so it is right at zero. JAX's own rule is too, but compiles a tree of kernels at each order.
    """
    *varied, factor = np.indices((factors.shape[-1],) * (order + 1), sparse=True)
    product = jnp.expand_dims(factors, range(factors.ndim - 1, factors.ndim - 1 + order))
    if order:
        is_varied = functools.reduce(np.logical_or, [own == factor for own in varied])
        is_twice = functools.reduce(np.logical_or, [a == b for a, b in itertools.combinations(varied, 2)], np.False_)
        product = jnp.where(is_varied, (~is_twice).astype(factors.dtype), product)
    return product.prod(-1)


@_derivative.defjvp
def _next_derivative(order: int, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    (factors,), (step,) = primals, tangents
    slopes, batch = _derivative(factors, order + 1), tuple(range(factors.ndim - 1))
    contracted = (slopes.ndim - 1,), (step.ndim - 1,)
    return _derivative(factors, order), jax.lax.dot_general(slopes, step, (contracted, (batch, batch)), "highest")

"""Stacks the leaves at one path, by the fastest route that gives what `jnp.stack` would."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding
from jaxtyping import Array, Int, Shaped

from jaxloupe._compat import arrays
from jaxloupe.frameworks.axes import stacking
from jaxloupe.pytree import device, host
from jaxloupe.pytree.column import Bucket, Column
from jaxloupe.pytree.leaves import is_key
from jaxloupe.pytree.placement import after_axis_change, fit_to_shape, jit_with_placement


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the members are arranged in a stack."""

    shape: tuple[int, ...]
    """The shape that each member takes."""
    axis: int
    pad: bool = False
    """Smaller members are padded with zeros at their ends, not broadcast."""

    def stacked_shape(self, count: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], count, *self.shape[self.axis :])

    def placement(self, bucket: Bucket | None) -> Sharding | None:
        """Returns the placement of a stack of this bucket's leaves."""
        if bucket is None:
            return None
        placement = after_axis_change(bucket.placement, stacking(len(bucket.type.shape), self.axis, len(self.shape)))
        return fit_to_shape(placement, self.stacked_shape(1)) if self.pad else placement


def stack_column(column: Column, layout: Layout) -> Any:
    if column.is_abstract:
        shape, placement = layout.stacked_shape(len(column.leaves)), layout.placement(column.placed_bucket)
        return jax.ShapeDtypeStruct(shape, column.dtype, sharding=placement, weak_type=column.weak)
    if column.dtype == jax.dtypes.float0:  # The gradient of an integer, which has no values.
        return np.zeros(layout.stacked_shape(len(column.leaves)), column.dtype)
    if len(column.buckets) == 1 and host.suits_host(column.leaves[0]):
        return _stack_on_host(column.buckets, layout, column.weak)[0]
    if not column.is_traced:
        return _stack_concrete(column, layout, column.dtype, column.weak)

    parts = []
    for is_traced, run in itertools.groupby(column.leaves, lambda leaf: isinstance(leaf, jax.core.Tracer)):
        if is_traced:
            fitted = [_fit_leaf(device.as_type(leaf, column.dtype, column.weak), layout) for leaf in run]
            parts.append(device.stack_traced(fitted, layout.axis))
        else:
            parts.append(_stack_concrete(Column(list(run)), layout, column.dtype, column.weak))
    return device.concatenate(parts, layout.axis)


def _fit_leaf(leaf: Any, layout: Layout) -> Shaped[Array, "..."]:
    """Returns a leaf broadcast or padded to the layout's shape."""
    if leaf.shape == layout.shape:
        return leaf
    if not layout.pad:
        return jnp.broadcast_to(leaf, layout.shape)
    if is_key(leaf):
        data = jax.random.key_data(leaf)
        padded = _fit_leaf(data, Layout((*layout.shape, *data.shape[leaf.ndim :]), 0, pad=True))
        return jax.random.wrap_key_data(padded, impl=jax.random.key_impl(leaf))
    if isinstance(leaf, jax.core.Tracer):
        sharding = jax.typeof(leaf).sharding
        if any(sharding.spec):
            leaf = jax.sharding.reshard(leaf, fit_to_shape(sharding, layout.shape))
    widths = [(0, wanted - size, 0) for wanted, size in zip(layout.shape, leaf.shape, strict=True)]
    return lax.pad(leaf, lax.full_like(leaf, 0, shape=()), widths)


def _stack_concrete(column: Column, layout: Layout, dtype: Any, weak: bool) -> Shaped[Array, "..."]:
    """Stacks concrete leaves into one array, and so into one constant under jit.

    Each dtype is stacked by itself and then promoted by XLA, since NumPy rounds differently.
    """
    # Buckets that suit the host share a part if only their shapes differ. Every other bucket is a part by itself.
    buckets_by_part: dict[Hashable, list[Bucket]] = {}
    for number, bucket in enumerate(column.buckets):
        key = (bucket.type.dtype, bucket.placement) if host.suits_host(bucket.leaves[0]) else number
        buckets_by_part.setdefault(key, []).append(bucket)

    parts, part_members = [], []
    with arrays.outside_any_trace():
        for buckets in buckets_by_part.values():
            first = buckets[0]
            if host.suits_host(first.leaves[0]):
                part, members = _stack_on_host(buckets, layout, weak and first.type.dtype == dtype)
            else:
                part, members = _stack_on_device(first, layout), first.members
            parts.append(device.as_type(part, dtype, weak))
            part_members.append(members)
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(part_members)).astype(np.int32)
        merge = jit_with_placement(_merge_in_order, layout.placement(column.placed_bucket), static_argnums=2)
        with jax.transfer_guard("allow"):  # The order is ours, and the parts may be on one of the result's devices.
            return merge(parts, order, layout.axis)


def _merge_in_order(parts: Sequence[Any], order: Int[Array, " n"], axis: int) -> Shaped[Array, "..."]:
    return device.index_along(device.concatenate(parts, axis), order, axis)


def _stack_on_device(bucket: Bucket, layout: Layout) -> Shaped[Array, "..."]:
    if bucket.type.shape == layout.shape:
        return device.stack(bucket.leaves, layout.axis, layout.placement(bucket))
    rows_placement = after_axis_change(bucket.placement, stacking(len(bucket.type.shape), 0))
    rows = device.stack(bucket.leaves, 0, rows_placement)
    return jit_with_placement(_fit_rows, layout.placement(bucket), static_argnums=1)(rows, layout)


def _fit_rows(stacked: Any, layout: Layout) -> Shaped[Array, "..."]:
    return jax.vmap(lambda leaf: _fit_leaf(leaf, layout), out_axes=layout.axis)(stacked)


def _stack_on_host(buckets: Sequence[Bucket], layout: Layout, weak: bool) -> tuple[Shaped[Array, "..."], Sequence[int]]:
    """Stacks buckets of one dtype and placement. Returns the stack, and the members that it holds."""
    dtype = buckets[0].type.dtype
    members = buckets[0].members
    if len(buckets) > 1:
        members = sorted(itertools.chain.from_iterable(bucket.members for bucket in buckets))
    result = host.aligned_empty(layout.stacked_shape(len(members)), dtype)
    rows = np.moveaxis(result, layout.axis, 0) if layout.axis else result
    if len(buckets) == 1 and not layout.pad:
        host.fill_rows(rows, buckets[0].leaves)
    else:
        if layout.pad:
            rows[...] = 0
        sorted_members = np.asarray(members)
        for bucket in buckets:
            shape = bucket.type.shape if layout.pad else layout.shape
            block = np.empty((len(bucket.leaves), *shape), dtype)
            host.fill_rows(block, bucket.leaves)
            rows[host.corner_index(np.searchsorted(sorted_members, bucket.members), shape)] = block
    return arrays.from_host([result], weak, buckets[0].placement, copy=False)[0], members

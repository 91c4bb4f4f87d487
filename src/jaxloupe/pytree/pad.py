"""`tree_pad_stack`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree, Shaped

from jaxloupe._compat import arrays
from jaxloupe.pytree import host
from jaxloupe.pytree.column import Column
from jaxloupe.pytree.edges import Lengths, pad_with_edges
from jaxloupe.pytree.leaves import LeafError, describe, is_array, is_key, is_number
from jaxloupe.pytree.members import GROUP_HINT, Members, Mismatch
from jaxloupe.pytree.placement import placement_of
from jaxloupe.pytree.stack import unflatten_stack
from jaxloupe.pytree.stack_column import Layout, stack_column
from jaxloupe.pytree.ties import variables_of, warn_if_untied


def tree_pad_stack(trees: Iterable[PyTree], *, fill: complex | Literal["edge"] = 0) -> tuple[PyTree, PyTree]:
    """Stacks pytrees whose arrays differ in size, padding each at the end of every axis.

    Args:
        trees: As for `tree_stack`. The arrays at one path must have the same number of axes.
        fill: What to pad with. A leaf that needs padding must be able to hold it. `"edge"` repeats each member's
            last element along each axis, so that `log` or a division gives no NaN there, nor in its gradient.

    Returns:
        The stacked tree, and a tree like it whose arrays are True where the data is real.

    Examples:
        >>> stacked, mask = jl.tree_pad_stack([jnp.array([1, 2, 3]), jnp.array([4])], fill=-1)
        >>> stacked.tolist(), mask.tolist()
        ([[1, 2, 3], [4, -1, -1]], [[True, True, True], [True, False, False]])
    """
    is_edge = isinstance(fill, str) and fill == "edge"
    if not (is_edge or is_number(fill) or (is_array(fill) and np.ndim(fill) == 0)):
        raise TypeError(f'fill must be one number or "edge", not {describe(fill)}.')
    masks = {}

    def join(leaves: Sequence[Any]) -> Any:
        column = Column(leaves)
        stacked, lengths = pad_column(column)
        mask = _mask_of_real_data(column, stacked)
        if lengths is not None:
            stacked = _fill_with_edges(stacked, lengths) if is_edge else _fill_with_number(stacked, mask, fill)
        masks[id(stacked)] = mask
        return stacked

    members = Members(trees, "tree_pad_stack")
    leaves = members.combine(join)
    warn_if_untied(members.trees, variables_of(members.trees), "tree_pad_stack")
    mask_leaves = [masks.get(id(leaf), leaf) for leaf in leaves]
    return unflatten_stack(members, leaves, 0), unflatten_stack(members, mask_leaves, 0)


def pad_column(column: Column) -> tuple[Any, Lengths | None]:
    """Returns the stack padded with zeros, and the members' shapes before padding, or None if those are equal."""
    first = column.buckets[0]
    lengths = np.empty((len(column.leaves), len(first.type.shape)), np.int32)
    for bucket in column.buckets:
        if len(bucket.type.shape) != len(first.type.shape):
            raise Mismatch((0, bucket.members[0]), "shape", f" Padding cannot add axes.{GROUP_HINT}")
        lengths[np.asarray(bucket.members)] = bucket.type.shape
    shape = tuple(lengths.max(axis=0).tolist())
    is_ragged = any(bucket.type.shape != shape for bucket in column.buckets)
    return stack_column(column, Layout(shape, 0, pad=is_ragged)), lengths if is_ragged else None


def _fill_with_edges(stacked: Any, lengths: Lengths) -> Shaped[Array, "members ..."]:
    if 0 in stacked.shape:
        return stacked
    empty_members = np.flatnonzero((lengths == 0).any(axis=1))
    if len(empty_members):
        raise LeafError("{0} is empty, so it has no edge to repeat. Give `fill` a number.", int(empty_members[0]))
    return pad_with_edges(stacked, lengths)


def _mask_of_real_data(column: Column, stacked: Any) -> Any:
    placement = placement_of(stacked)
    if column.is_abstract:
        return jax.ShapeDtypeStruct(stacked.shape, bool, sharding=placement)
    mask = np.zeros(stacked.shape, bool)
    for bucket in column.buckets:
        mask[host.corner_index(np.asarray(bucket.members), bucket.type.shape)] = True
    with arrays.outside_any_trace():
        return jax.device_put(mask, placement)


def _fill_with_number(stacked: Any, mask: Bool[Array, "..."], fill: Any) -> Shaped[Array, "..."]:
    """Replaces the zeros that `stacked` was padded with by `fill`."""
    if not isinstance(fill, jax.core.Tracer):
        if isinstance(fill, int) and fill == 0:
            return stacked
        if is_key(stacked) or not _can_hold(stacked.dtype, np.asarray(fill)):
            raise LeafError(f"it needs padding, and its dtype {stacked.dtype} cannot hold fill={fill}.")
    if isinstance(stacked, jax.ShapeDtypeStruct):
        return stacked  # type: ignore[return-value]
    is_traced = isinstance(stacked, jax.core.Tracer) or isinstance(fill, jax.core.Tracer)
    if not is_traced and host.suits_host(stacked, len(stacked)):
        values = np.where(mask, stacked, np.asarray(fill).astype(stacked.dtype))
        return arrays.from_host([values], stacked.weak_type, placement_of(stacked), copy=False)[0]
    with contextlib.nullcontext() if is_traced else arrays.outside_any_trace():
        return jnp.where(mask, stacked, arrays.converted(fill, stacked.dtype, stacked.weak_type))


def _can_hold(dtype: np.dtype, fill: np.ndarray) -> bool:
    """Returns whether `fill` survives a cast to `dtype`. A float may be rounded, but may not overflow."""
    if np.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    with np.errstate(all="ignore"):
        cast = fill.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return bool(np.isfinite(cast) == np.isfinite(fill))
    return bool(cast == fill)

"""`tree_concatenate`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxloupe._compat import arrays
from jaxloupe.pytree import device, host
from jaxloupe.pytree.axes import existing_axis, integer_axis
from jaxloupe.pytree.column import Column
from jaxloupe.pytree.leaves import LeafError, as_jax, is_array, is_number
from jaxloupe.pytree.members import Members, Mismatch
from jaxloupe.pytree.placement import fit_to_shape, jit_with_placement
from jaxloupe.pytree.ties import variables_of, warn_if_untied


def tree_concatenate(trees: Iterable[PyTree], *, axis: int = 0) -> PyTree:
    """Joins stacked pytrees along an axis that they already have, under the rules of `tree_stack`.

    A Python number is kept if it is equal in all the trees. If not, it is repeated for each of its tree's members.

    Examples:
        >>> jl.tree_concatenate([{"mu": jnp.array([1.0, 2.0])}, {"mu": jnp.array([3.0])}])
        {'mu': Array([1., 2., 3.], dtype=float32)}
    """
    members = Members(trees, "tree_concatenate")
    joined = concatenate_members(members, integer_axis(axis))
    warn_if_untied(members.trees, variables_of(members.trees), "tree_concatenate")
    return joined


def concatenate_members(members: Members, axis: int) -> PyTree:
    def join(leaves: Sequence[Any]) -> Any:
        column = Column(leaves)
        if any(is_number(bucket.leaves[0]) for bucket in column.buckets):
            leaves = list(leaves)
            for member, row in enumerate(members.rows):
                if is_number(leaves[member]):
                    leaves[member] = _repeat_number(leaves[member], row, axis, member)
            column = Column(leaves)
        return _concatenate(column, axis)

    leaves = members.combine(join, keep_numbers="all")
    return members.with_ties(members.treedef.unflatten(leaves))


def _repeat_number(number: complex, row: Sequence[Any], axis: int, member: int) -> Shaped[Array, " n"]:
    """Returns a number repeated to the length that its tree's arrays, in `row`, have along `axis`."""
    lengths = {leaf.shape[axis] for leaf in row if is_array(leaf) and -len(leaf.shape) <= axis < len(leaf.shape)}
    if len(lengths) != 1:
        raise LeafError(f"{{0}} holds the number {number}, which has no axis {axis}. `tree_stack` adds one.", member)
    with arrays.outside_any_trace():
        return jax.lax.broadcast(as_jax(number), tuple(lengths))


def _without_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _concatenate(column: Column, axis: int) -> Any:
    shape = column.buckets[0].type.shape
    join_axis = existing_axis(axis, shape)
    for bucket in column.buckets:
        other = bucket.type.shape
        if len(other) != len(shape) or _without_axis(other, join_axis) != _without_axis(shape, join_axis):
            raise Mismatch((0, bucket.members[0]), "shape", f" They may differ along axis {axis} alone.")
    length = sum(bucket.type.shape[join_axis] * len(bucket.members) for bucket in column.buckets)
    shape = (*shape[:join_axis], length, *shape[join_axis + 1 :])

    if column.is_abstract:
        placement = fit_to_shape(column.placement, shape)
        return jax.ShapeDtypeStruct(shape, column.dtype, sharding=placement, weak_type=column.weak)
    if column.dtype == jax.dtypes.float0:
        return np.zeros(shape, column.dtype)
    parts = []
    for is_traced, run in itertools.groupby(column.leaves, lambda leaf: isinstance(leaf, jax.core.Tracer)):
        if is_traced:
            parts += [device.as_type(leaf, column.dtype, column.weak) for leaf in run]
        else:
            concrete = Column(list(run)) if column.is_traced else column
            parts.append(_concatenate_concrete(concrete, join_axis, column.dtype, column.weak))
    return device.concatenate(parts, join_axis)


def _concatenate_concrete(column: Column, axis: int, dtype: Any, weak: bool) -> Shaped[Array, "..."]:
    shape = list(column.buckets[0].type.shape)
    shape[axis] = sum(leaf.shape[axis] for leaf in column.leaves)
    placement = fit_to_shape(column.placement, shape)
    if all(bucket.type.dtype == dtype and host.suits_host(bucket.leaves[0]) for bucket in column.buckets):
        with np.errstate(over="ignore"):
            joined = np.concatenate([np.asarray(leaf, dtype) for leaf in column.leaves], axis)
        return arrays.from_host([joined], weak, placement, copy=False)[0]
    with arrays.outside_any_trace():
        parts = [device.as_type(as_jax(leaf), dtype, weak) for leaf in column.leaves]
        if len(parts) > device.CHUNK:
            parts = [device.concatenate(parts, axis)]
        return jit_with_placement(device.concatenate, placement, static_argnums=1)(parts, axis)

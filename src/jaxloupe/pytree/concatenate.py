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
from jaxloupe.pytree.placement import compiled, dividing
from jaxloupe.pytree.ties import variables_of, warn_if_untied


def tree_concatenate(trees: Iterable[PyTree], *, axis: int = 0) -> PyTree:
    """Joins stacked pytrees along an axis that they already have, under the rules of `tree_stack`.

    A Python number is kept if it is equal in all the trees. If not, it is repeated for each of its tree's members.

    Examples:
        >>> jl.tree_concatenate([{"mu": jnp.array([1.0, 2.0])}, {"mu": jnp.array([3.0])}])
        {'mu': Array([1., 2., 3.], dtype=float32)}
    """
    members = Members(trees, "tree_concatenate")
    joined = concatenated(members, integer_axis(axis))
    warn_if_untied(members.trees, variables_of(members.trees), "tree_concatenate")
    return joined


def concatenated(members: Members, axis: int) -> PyTree:
    def join(leaves: Sequence[Any]) -> Any:
        column = Column(leaves)
        if any(is_number(sort.leaves[0]) for sort in column.sorts):
            rows = enumerate(zip(leaves, members.rows, strict=True))
            column = Column([_repeated(leaf, row, axis, i) if is_number(leaf) else leaf for i, (leaf, row) in rows])
        return _concatenate(column, axis)

    return members.tied(members.treedef.unflatten(members.combine(join, keep_numbers="all")))


def _repeated(number: complex, row: Sequence[Any], axis: int, member: int) -> Shaped[Array, " n"]:
    lengths = {leaf.shape[axis] for leaf in row if is_array(leaf) and -len(leaf.shape) <= axis < len(leaf.shape)}
    if len(lengths) != 1:
        raise LeafError(f"{{0}} holds the number {number}, which has no axis {axis}. `tree_stack` adds one.", member)
    with arrays.outside_any_trace():
        return jax.lax.broadcast(as_jax(number), tuple(lengths))


def _concatenate(column: Column, axis: int) -> Any:
    shape = column.sorts[0].type.shape
    own_axis = existing_axis(axis, shape)
    for sort in column.sorts:
        other = sort.type.shape
        if (
            len(other) != len(shape)
            or other[:own_axis] + other[own_axis + 1 :] != shape[:own_axis] + shape[own_axis + 1 :]
        ):
            raise Mismatch((0, sort.members[0]), "shape", f" They may differ along axis {axis} alone.")
    length = sum(sort.type.shape[own_axis] * len(sort.members) for sort in column.sorts)
    shape = (*shape[:own_axis], length, *shape[own_axis + 1 :])

    if column.is_abstract:
        placement = dividing(column.placed and column.placed.placement, shape)
        return jax.ShapeDtypeStruct(shape, column.dtype, sharding=placement, weak_type=column.weak)
    if column.dtype == jax.dtypes.float0:
        return np.zeros(shape, column.dtype)
    parts = []
    for is_traced, run in itertools.groupby(column.leaves, lambda leaf: isinstance(leaf, jax.core.Tracer)):
        if is_traced:
            parts += [device.as_type(leaf, column.dtype, column.weak) for leaf in run]
        else:
            concrete = Column(list(run)) if column.is_traced else column
            parts.append(_concatenate_concrete(concrete, own_axis, column.dtype, column.weak))
    return device.concatenate(parts, own_axis)


def _concatenate_concrete(column: Column, axis: int, dtype: Any, weak: bool) -> Shaped[Array, "..."]:
    shape = list(column.sorts[0].type.shape)
    shape[axis] = sum(leaf.shape[axis] for leaf in column.leaves)
    placement = dividing(column.placed and column.placed.placement, shape)
    if all(sort.type.dtype == dtype and host.suits_host(sort.leaves[0]) for sort in column.sorts):
        with np.errstate(over="ignore"):
            joined = np.concatenate([np.asarray(leaf, dtype) for leaf in column.leaves], axis)
        return arrays.from_host([joined], weak, placement, copy=False)[0]
    with arrays.outside_any_trace():
        parts = [device.as_type(as_jax(leaf), dtype, weak) for leaf in column.leaves]
        if len(parts) > device.CHUNK:
            parts = [device.concatenate(parts, axis)]
        return compiled(device.concatenate, placement, static_argnums=1)(parts, axis)

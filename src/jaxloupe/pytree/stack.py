"""`tree_stack` and `tree_pad_stack`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree, Shaped

from jaxloupe._compat import arrays
from jaxloupe.pytree import host
from jaxloupe.pytree.axes import integer_axis, new_axis
from jaxloupe.pytree.column import Column
from jaxloupe.pytree.leaves import LeafError, describe, is_array, is_key, is_number, type_of
from jaxloupe.pytree.members import GROUP_HINT, Members, Mismatch
from jaxloupe.pytree.placement import Respec, inserting, placement_of, with_nnx_axes
from jaxloupe.pytree.stack_column import Layout, stack_column


def tree_stack(
    trees: Iterable[PyTree], *, broadcast_leaves: bool = False, axis: int = 0, atleast_1d: bool = False
) -> PyTree:
    """Stacks pytrees of one structure into one pytree whose arrays have one more axis.

    Arrays and Python numbers are stacked as `jnp.stack` would, on the device and with the sharding that they
    have. A Python number inside an Equinox module stays as it is if it is equal in all members. Other leaves,
    such as functions and strings, must be equal and are kept once.

    Unlike evermore's `tree_stack`, this makes `(n,)` of scalars and not `(n, 1)`, so that `tree_unstack`
    inverts it and `vmap` sees each member as it was. Pass `atleast_1d=True` for evermore's convention.

    Args:
        trees: Any iterable of pytrees, with at least one.
        broadcast_leaves: Broadcast the members' leaves at each path to a common shape first.
        axis: Where the new axis goes in each leaf.
        atleast_1d: Give scalars the shape `(1,)` first.

    Raises:
        ValueError: The members differ in structure, static fields, shapes or leaves that cannot be stacked;
            or an integer does not fit. The message names the member and the path.

    Examples:
        >>> jl.tree_stack([{"mu": 1.0, "bins": jnp.zeros(2)}, {"mu": 2.0, "bins": jnp.ones(2)}])
        {'bins': Array([[0., 0.],
               [1., 1.]], dtype=float32), 'mu': Array([1., 2.], dtype=float32, weak_type=True)}
    """
    return stacked_members(Members(trees, "tree_stack"), broadcast_leaves, integer_axis(axis), atleast_1d)


def stacked_members(members: Members, broadcast_leaves: bool, axis: int = 0, atleast_1d: bool = False) -> PyTree:
    def join(leaves: Sequence[Any]) -> Any:
        column = Column(leaves)
        shape = _common_shape(column, broadcast_leaves, (1,) if atleast_1d else ())
        return stack_column(column, Layout(shape, new_axis(axis, shape)))

    return _rebuilt(members, members.combine(join), axis)


def _rebuilt(members: Members, leaves: list[Any], axis: int) -> PyTree:
    def respec_for(position: int) -> tuple[int, Respec]:
        rank = len(leaves[position].shape) - 1
        return len(type_of(members.rows[0][position]).shape), inserting(axis % (rank + 1), rank)

    return members.tied(with_nnx_axes(members.treedef.unflatten(leaves), respec_for))


def broadcast_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return left if left == right else np.broadcast_shapes(left, right)
    except ValueError:
        return None


def _common_shape(column: Column, broadcast: bool, scalar_shape: tuple[int, ...]) -> tuple[int, ...]:
    shape = column.sorts[0].type.shape or scalar_shape
    for sort in column.sorts[1:]:
        own = sort.type.shape or scalar_shape
        common = broadcast_shape(shape, own)
        if common is not None and (broadcast or own == shape):
            shape = common
            continue
        clashing = (s for s in column.sorts if not broadcast or broadcast_shape(s.type.shape, own) is None)
        hint = " Pass `broadcast_leaves=True` to broadcast them." if common is not None else ""
        hint += " `tree_pad_stack` pads ragged members." if len(own) == len(shape) else ""
        raise Mismatch((next(clashing).members[0], sort.members[0]), "shape", hint + GROUP_HINT)
    return shape


def tree_pad_stack(trees: Iterable[PyTree], *, fill: complex = 0) -> tuple[PyTree, PyTree]:
    """Stacks pytrees whose arrays differ in size, padding each at the end of every axis.

    Args:
        trees: As for `tree_stack`. The arrays at one path must have the same number of axes.
        fill: What to pad with. A leaf that needs padding must be able to hold it.

    Returns:
        The stacked tree, and a tree like it whose arrays are True where the data is real.

    Examples:
        >>> stacked, mask = jl.tree_pad_stack([jnp.array([1, 2, 3]), jnp.array([4])], fill=-1)
        >>> stacked.tolist(), mask.tolist()
        ([[1, 2, 3], [4, -1, -1]], [[True, True, True], [True, False, False]])
    """
    if not (is_number(fill) or (is_array(fill) and np.ndim(fill) == 0)):
        raise TypeError(f"fill must be one number, not {describe(fill)}.")
    masks = {}

    def join(leaves: Sequence[Any]) -> Any:
        column = Column(leaves)
        first = column.sorts[0]
        for sort in column.sorts:
            if len(sort.type.shape) != len(first.type.shape):
                raise Mismatch((0, sort.members[0]), "shape", f" Padding cannot add axes.{GROUP_HINT}")
        shape = tuple(map(max, zip(*(sort.type.shape for sort in column.sorts), strict=True)))
        is_ragged = any(sort.type.shape != shape for sort in column.sorts)
        stacked = stack_column(column, Layout(shape, 0, pad=is_ragged))
        mask = _mask(column, stacked)
        if is_ragged:
            stacked = _filled(stacked, mask, fill)
        masks[id(stacked)] = mask
        return stacked

    members = Members(trees, "tree_pad_stack")
    leaves = members.combine(join)
    return _rebuilt(members, leaves, 0), _rebuilt(members, [masks.get(id(leaf), leaf) for leaf in leaves], 0)


def _mask(column: Column, stacked: Any) -> Any:
    placement = placement_of(stacked)
    if column.is_abstract:
        return jax.ShapeDtypeStruct(stacked.shape, bool, sharding=placement)
    mask = np.zeros(stacked.shape, bool)
    for sort in column.sorts:
        mask[host.corners(np.asarray(sort.members), sort.type.shape)] = True
    with arrays.outside_any_trace():
        return jax.device_put(mask, placement)


def _filled(stacked: Any, mask: Bool[Array, "..."], fill: Any) -> Shaped[Array, "..."]:
    """`stacked` has zeros where it was padded."""
    if not isinstance(fill, jax.core.Tracer):
        if isinstance(fill, int) and fill == 0:
            return stacked
        if is_key(stacked) or not _can_hold(stacked.dtype, np.asarray(fill)):
            raise LeafError(f"it needs padding, and its dtype {stacked.dtype} cannot hold fill={fill}.")
    if isinstance(stacked, jax.ShapeDtypeStruct):
        return stacked  # type: ignore[return-value]
    is_traced = isinstance(stacked, jax.core.Tracer) or isinstance(fill, jax.core.Tracer)
    with contextlib.nullcontext() if is_traced else arrays.outside_any_trace():
        return jnp.where(mask, stacked, arrays.converted(fill, stacked.dtype, stacked.weak_type))


def _can_hold(dtype: np.dtype, fill: np.ndarray) -> bool:
    """Rounding is fine for a float; anything else must come through unchanged."""
    if np.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    with np.errstate(all="ignore"):
        held = fill.astype(dtype)
    return bool(np.isfinite(held) == np.isfinite(fill) if jnp.issubdtype(dtype, jnp.inexact) else held == fill)

"""`tree_stack`, and the steps of it that padding and grouping share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.frameworks import is_leaf
from jaxloupe.frameworks.axes import AxisChange, stacking
from jaxloupe.pytree import host
from jaxloupe.pytree.axes import integer_axis, new_axis
from jaxloupe.pytree.column import Column
from jaxloupe.pytree.fixed import fixed, unfixed
from jaxloupe.pytree.leaves import is_array, is_data, type_of
from jaxloupe.pytree.members import GROUP_HINT, Members, Mismatch, member_list, pytree_hint
from jaxloupe.pytree.skeleton import Skeleton, check_ignored_names_exist, fill_skeleton, ignored_names
from jaxloupe.pytree.stack_column import Layout, stack_column
from jaxloupe.pytree.ties import variables_of, warn_if_untied


def tree_stack(
    trees: Iterable[PyTree],
    *,
    broadcast_leaves: bool = False,
    axis: int = 0,
    atleast_1d: bool = False,
    ignore: Iterable[str] = (),
    numbers: Literal["auto", "stack"] = "auto",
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
        ignore: Names of fields, attributes or dict keys, at any depth, that may differ. Static ones may too.
            Every member of the stack has the first member's value there.
        numbers: `"stack"` stacks the Python numbers and bools of Equinox modules even where all members agree,
            so that no shape depends on the values. Use it for results, such as those of many fits.

    Warns:
        UntiedWarning: Two members hold the same NNX Variable, which the stack makes two values of.

    Raises:
        ValueError: The members differ in structure, static fields, shapes or leaves that cannot be stacked;
            or an integer does not fit. The message names the member and the path.

    Examples:
        >>> jl.tree_stack([{"mu": 1.0, "bins": jnp.zeros(2)}, {"mu": 2.0, "bins": jnp.ones(2)}])
        {'bins': Array([[0., 0.],
               [1., 1.]], dtype=float32), 'mu': Array([1., 2.], dtype=float32, weak_type=True)}
    """
    if numbers not in ("auto", "stack"):
        raise ValueError(f'numbers must be "auto" or "stack", not {numbers!r}.')
    trees = member_list(trees, "tree_stack")
    axis = integer_axis(axis)
    names = ignored_names(ignore)
    if is_leaf(trees[0]) and not is_data(trees[0]):
        hint = pytree_hint(trees[0])
        if hint:
            raise ValueError(f"tree_stack failed:{hint}")

    options = broadcast_leaves, axis, atleast_1d, numbers == "stack"
    if not names:
        members = Members(trees, "tree_stack")
        stacked = stack_members(members, *options)
        warn_if_untied(trees, variables_of(trees) if members.has_boxes else [], "tree_stack")
        return stacked

    def stack(trees: Sequence[PyTree]) -> PyTree:
        return stack_members(Members(trees, "tree_stack"), *options)

    skeletons = [Skeleton(tree, ignore=names, aliases=False) for tree in trees]
    check_ignored_names_exist(names, skeletons[0].ignored_names)
    stacked = stack([skeleton.tree for skeleton in skeletons])
    warn_if_untied(trees, [skeleton.variables for skeleton in skeletons], "tree_stack")
    repeat = functools.partial(repeat_ignored_field, count=len(trees), stack=stack)
    return fill_skeleton(stacked, (), skeletons[0].ignored_values, repeat)


def repeat_ignored_field(value: PyTree, count: int, stack: Callable[[list[PyTree]], PyTree]) -> PyTree:
    """Returns an ignored field with its arrays repeated `count` times, since every array of a stack has that axis."""
    if not any(map(is_array, jax.tree.leaves(value))):
        return value
    return unfixed(stack([fixed(value)] * count))


def stack_members(
    members: Members, broadcast_leaves: bool, axis: int = 0, atleast_1d: bool = False, all_numbers: bool = False
) -> PyTree:
    def join(leaves: Sequence[Any]) -> Any:
        column = Column(leaves)
        shape = _common_shape(column, broadcast_leaves, (1,) if atleast_1d else ())
        return stack_column(column, Layout(shape, new_axis(axis, shape)))

    plain_stacks = host.stack_plain_columns(members.columns) if axis == 0 and not atleast_1d else None
    leaves = members.combine(join, keep_numbers="none" if all_numbers else "settings", joined=plain_stacks)
    return unflatten_stack(members, leaves, axis)


def unflatten_stack(members: Members, leaves: list[Any], axis: int) -> PyTree:
    """Returns the tree of these stacked leaves, with the members' ties and with Flax's axis names updated."""

    def axis_change(position: int) -> AxisChange:
        member_rank = len(type_of(members.rows[0][position]).shape)
        broadcast_rank = len(leaves[position].shape) - 1
        return stacking(member_rank, axis % (broadcast_rank + 1), broadcast_rank)

    tree = members.treedef.unflatten(leaves)
    if members.has_boxes:
        tree = frameworks.with_axes_named(tree, axis_change)
    return members.with_ties(tree)


def broadcast_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns the shape that two shapes broadcast to, or None if they do not."""
    try:
        return left if left == right else np.broadcast_shapes(left, right)
    except ValueError:
        return None


def _common_shape(column: Column, broadcast: bool, scalar_shape: tuple[int, ...]) -> tuple[int, ...]:
    shape = column.buckets[0].type.shape or scalar_shape
    for bucket in column.buckets[1:]:
        bucket_shape = bucket.type.shape or scalar_shape
        common = broadcast_shape(shape, bucket_shape)
        if common is not None and (broadcast or bucket_shape == shape):
            shape = common
            continue

        clashing = column.buckets[0]
        if broadcast:
            clashing = next(b for b in column.buckets if broadcast_shape(b.type.shape, bucket_shape) is None)
        hint = ""
        if common is not None:
            hint += " Pass `broadcast_leaves=True` to broadcast them."
        if len(bucket_shape) == len(shape):
            hint += " `tree_pad_stack` pads ragged members."
        raise Mismatch((clashing.members[0], bucket.members[0]), "shape", hint + GROUP_HINT)
    return shape

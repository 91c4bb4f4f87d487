"""Joins the results of several batches into one, with a common shape and in the list's order."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxloupe import frameworks
from jaxloupe.core.origin import Shape
from jaxloupe.pytree import diff
from jaxloupe.pytree.concatenate import concatenate_members
from jaxloupe.pytree.fixed import unfixed
from jaxloupe.pytree.groups.parameters import Vector
from jaxloupe.pytree.groups.running import BatchJob, run_jobs
from jaxloupe.pytree.groups.tracing import Batch, MemberCall
from jaxloupe.pytree.leaves import is_data, leaf_paths
from jaxloupe.pytree.members import Members
from jaxloupe.pytree.skeleton import fill_skeleton
from jaxloupe.pytree.unstack import crop, tree_take


def map_batches(
    batches: Sequence[Batch], vector: Vector | None, call: MemberCall, *, pad: bool, batch_size: int | None
) -> PyTree:
    """Runs the batches, and returns the result of `Groups.map`."""
    check_alike(batches, call)
    shapes = common_shapes(batches, call, pad=pad, broadcast=pad)
    batch_results = run_jobs([BatchJob(batch, batch.rows) for batch in batches], vector, batch_size)
    stacks = []
    for batch, arrays in zip(batches, batch_results, strict=True):
        stacks.append(with_new_axis(batch.treedef.unflatten(map(widen_rows, arrays, shapes))))
    first_positions = [int(batch.positions[0]) for batch in batches]
    joined = concatenate_members(Members(stacks, call.method, first_positions), 0)

    positions = np.concatenate([batch.positions for batch in batches])
    is_in_order = np.all(positions[:-1] < positions[1:])
    if not is_in_order and any(map(is_data, jax.tree.leaves(joined))):
        joined = tree_take(joined, np.argsort(positions))
    return fill_skeleton(joined)


def with_new_axis(result: PyTree) -> PyTree:
    """Returns a stacked result with its static leaves restored, and with Flax's name for the new axis."""
    return frameworks.named_as_stack(unfixed(result))


def longest_shape(shapes: Sequence[Shape]) -> Shape:
    """Returns the shape that these broadcast to, with the longest length wherever they disagree."""
    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(max(set(sizes) - {1}, default=1) for sizes in zip(*aligned, strict=True))


def widen_rows(rows: Shaped[Array, "n ..."], shape: Shape) -> Shaped[Array, "n ..."]:
    """Returns each row with its edge repeated up to `shape`. What lies past `shape` is padding, and is cut."""
    if rows.shape[1:] == shape:
        return rows
    rows = jnp.expand_dims(rows, range(1, len(shape) + 2 - rows.ndim))
    rows = crop(rows, (len(rows), *map(min, rows.shape[1:], shape)))
    widths = [0 if size == 1 else wanted - size for size, wanted in zip(rows.shape[1:], shape, strict=True)]
    if any(widths):
        rows = jnp.pad(rows, [(0, width) for width in (0, *widths)], mode="edge")
    return jnp.broadcast_to(rows, (len(rows), *shape))


def abstract_result(batch: Batch) -> PyTree:
    return batch.treedef.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in batch.program.out_avals])


def result_name(batch: Batch, position: int) -> str:
    return f"`result{leaf_paths(abstract_result(batch))[position]}`"


def check_alike(batches: Sequence[Batch], call: MemberCall) -> None:
    """Raises if the batches' results differ in more than their arrays."""
    first = unfixed(abstract_result(batches[0]))
    for batch in batches[1:]:
        for difference in diff.differences(first, unfixed(abstract_result(batch)), ("structure", "static", "value")):
            left, right = (call.subject(int(side.positions[0])) for side in (batches[0], batch))
            raise ValueError(
                f"{call.method} joins its function's results, but `result{difference.path}` has the {difference.kind}"
                f" {difference.left} for {left} and {difference.right} for {right}."
            )


def common_shapes(batches: Sequence[Batch], call: MemberCall, *, pad: bool, broadcast: bool) -> list[Shape]:
    """Returns the shape that each array of the result takes for all members."""
    common = []
    for position in range(batches[0].treedef.num_leaves):
        member_by_shape: dict[Shape, int] = {}
        for batch in batches:
            for rows, shapes in batch.true_shapes:
                member_by_shape.setdefault(shapes[position], int(batch.inputs.kind.positions[rows[0]]))
        longest = longest_shape(list(member_by_shape))
        common.append(longest)
        if len(member_by_shape) == 1:
            continue
        for shape, member in member_by_shape.items():
            if broadcast and _can_widen(shape, longest, pad):
                continue
            others = [other for other in member_by_shape if other != shape]
            other = longest if longest in others else others[0]
            remedy = "An empty result has no edge to repeat." if pad else "Group with `pad=True` to pad them."
            raise ValueError(
                f"{call.method} joins its function's results, but {result_name(batches[0], position)} has the"
                f" shape {shape} for member {member} and {other} for member {member_by_shape[other]}. {remedy}"
            )
    return common


def _can_widen(shape: Shape, target: Shape, pad: bool) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return all(size in (1, wanted) or (pad and size > 0) for size, wanted in sizes)

"""Making one result of those of several batches: a common shape, and the list's order."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxloupe import frameworks
from jaxloupe.core.origin import Shape
from jaxloupe.pytree import diff
from jaxloupe.pytree.concatenate import concatenated
from jaxloupe.pytree.fixed import unfixed
from jaxloupe.pytree.groups.parameters import Vector
from jaxloupe.pytree.groups.running import BatchJob, run
from jaxloupe.pytree.groups.tracing import Batch, MemberCall
from jaxloupe.pytree.leaves import is_data, leaf_paths
from jaxloupe.pytree.members import Members
from jaxloupe.pytree.skeleton import fleshed_out
from jaxloupe.pytree.unstack import corner, tree_take


def mapped(
    batches: Sequence[Batch], vector: Vector | None, call: MemberCall, *, pad: bool, batch_size: int | None
) -> PyTree:
    check_alike(batches, call)
    shapes = common_shapes(batches, call, pad=pad, broadcast=pad)
    found = run([BatchJob(batch, batch.rows) for batch in batches], vector, batch_size)
    stacks = [
        with_new_axis(batch.treedef.unflatten(map(widened, arrays, shapes)))
        for batch, arrays in zip(batches, found, strict=True)
    ]
    joined = concatenated(Members(stacks, call.method, [int(batch.positions[0]) for batch in batches]), 0)
    order = np.concatenate([batch.positions for batch in batches])
    is_in_order = bool(np.all(order[:-1] < order[1:]))
    has_arrays = any(map(is_data, jax.tree.leaves(joined)))
    return fleshed_out(tree_take(joined, np.argsort(order)) if has_arrays and not is_in_order else joined)


def with_new_axis(result: PyTree) -> PyTree:
    return frameworks.named_as_stack(unfixed(result))


def longest(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(max(set(sizes) - {1}, default=1) for sizes in columns)


def widened(rows: Shaped[Array, "n ..."], shape: Shape) -> Shaped[Array, "n ..."]:
    """Returns each row with its edge repeated up to `shape`. What lies past `shape` is padding, and is cut."""
    if rows.shape[1:] == shape:
        return rows
    rows = jnp.expand_dims(rows, range(1, len(shape) + 2 - rows.ndim))
    rows = corner(rows, (len(rows), *map(min, rows.shape[1:], shape)))
    widths = [0 if size == 1 else wanted - size for size, wanted in zip(rows.shape[1:], shape, strict=True)]
    if any(widths):
        rows = jnp.pad(rows, [(0, width) for width in (0, *widths)], mode="edge")
    return jnp.broadcast_to(rows, (len(rows), *shape))


def abstract_result(batch: Batch) -> PyTree:
    return batch.treedef.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in batch.program.out_avals])


def result_name(batch: Batch, position: int) -> str:
    return f"`result{leaf_paths(abstract_result(batch))[position]}`"


def check_alike(batches: Sequence[Batch], call: MemberCall) -> None:
    """Refuses results that differ in more than their arrays."""
    first = unfixed(abstract_result(batches[0]))
    for batch in batches[1:]:
        for found in diff.differences(first, unfixed(abstract_result(batch)), ("structure", "static", "value")):
            left, right = (call.subject(int(side.positions[0])) for side in (batches[0], batch))
            raise ValueError(
                f"{call.method} joins its function's results, but `result{found.path}` has the {found.kind}"
                f" {found.left} for {left} and {found.right} for {right}."
            )


def common_shapes(batches: Sequence[Batch], call: MemberCall, *, pad: bool, broadcast: bool) -> list[Shape]:
    """Returns the shape that each array of the result takes for all members."""
    common = []
    for position in range(batches[0].treedef.num_leaves):
        members: dict[Shape, int] = {}
        for batch in batches:
            for rows, shapes in batch.true_shapes:
                members.setdefault(shapes[position], int(batch.inputs.kind.positions[rows[0]]))
        common.append(longest(list(members)))
        for shape, member in members.items():
            sizes = zip(shape[::-1], common[-1][::-1], strict=False)
            fits = all(size in (1, wanted) or (pad and size) for size, wanted in sizes)
            if len(members) > 1 and not (fits and broadcast):
                other = next(other for other in sorted(members, key=common[-1].__ne__) if other != shape)
                remedy = "An empty result has no edge to repeat." if pad else "Group with `pad=True` to pad them."
                raise ValueError(
                    f"{call.method} joins its function's results, but {result_name(batches[0], position)} has the"
                    f" shape {shape} for member {member} and {other} for member {members[other]}. {remedy}"
                )
    return common

"""`Groups.reduce`: plans how each batch is added or multiplied for each segment, and combines the batches' totals."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxloupe.core.origin import Shape
from jaxloupe.pytree import device
from jaxloupe.pytree.groups import programs, results
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.groups.each import SegmentTrees
from jaxloupe.pytree.groups.how import IDENTITY, reductions_by_leaf
from jaxloupe.pytree.groups.parameters import Vector
from jaxloupe.pytree.groups.running import BatchJob, run_jobs
from jaxloupe.pytree.groups.segments import SegmentTables, segment_sum
from jaxloupe.pytree.groups.tracing import Batch, MemberCall
from jaxloupe.pytree.skeleton import fill_skeleton
from jaxloupe.pytree.stack import broadcast_shape

_OPERATION = {"sum": operator.add, "prod": operator.mul}


class _Plan(NamedTuple):
    """How one batch contributes to the totals."""

    job: BatchJob
    results: Sequence[int]
    """The leaves of the result that the job gives. The others would add 0 or multiply by 1."""
    segments: Rows
    tables: SegmentTables
    runs_on_table_cells: bool
    """Whether the job's rows are the tables' cells, and not the batch's members."""

    def totals(self, values: Shaped[Array, "n ..."], reduction: str, count: int) -> Shaped[Array, "count ..."]:
        if self.job.sum_mask is not None:
            return values
        if reduction == "sum":
            return segment_sum(values, self.segments, count)
        return self.tables.products(values if self.runs_on_table_cells else device.take_rows(values, self.tables.rows))


def reduce_batches(
    batches: Sequence[Batch],
    vector: Vector | None,
    call: MemberCall,
    segments: Rows,
    how: PyTree,
    each: SegmentTrees | None,
    *,
    pad: bool,
    batch_size: int | None,
) -> PyTree:
    """Runs the batches, and returns the result of `Groups.reduce`."""
    results.check_alike(batches, call)
    reductions = reductions_by_leaf(how, results.abstract_result(batches[0]))
    leaf_numbers = range(len(reductions))
    segment_shapes = [_segment_shapes(batches, leaf, segments) for leaf in leaf_numbers]
    is_ragged = pad or (each is not None and each.is_ragged)
    shapes = results.common_shapes(batches, call, pad=is_ragged, broadcast=True)
    count = int(segments.max()) + 1
    if each is not None:
        count = each.count
        for leaf in leaf_numbers:
            shapes[leaf] = results.longest_shape([shapes[leaf], *each.shapes_for_all_segments(segment_shapes[leaf])])
    types = [_totals_type(batches, leaf) for leaf in leaf_numbers]

    plans = [_plan_batch(batch, segments[batch.positions], count, reductions, batch_size) for batch in batches]
    plans = [plan for plan in plans if plan.results or plan.job.batch.jaxpr.effects]
    batch_totals: list[list[Any]] = [[] for _ in leaf_numbers]
    for plan, arrays in zip(plans, run_jobs([plan.job for plan in plans], vector, batch_size), strict=True):
        for leaf, values in zip(plan.results, arrays, strict=True):
            values = device.as_type(values, _working_dtype(types[leaf].dtype), False)
            batch_totals[leaf].append(plan.totals(values, reductions[leaf], count))

    totals = []
    for reduction, shape, total_type, terms in zip(reductions, shapes, types, batch_totals, strict=True):
        # The smallest terms go first, so that they are combined before they are widened.
        terms = sorted(terms, key=lambda term: term.size) or [jnp.full(count, IDENTITY[reduction], total_type.dtype)]
        total = functools.reduce(functools.partial(_combine_totals, _OPERATION[reduction]), terms)
        totals.append(device.as_type(results.widen_rows(total, shape), total_type.dtype, total_type.weak_type))
    return fill_skeleton(results.with_new_axis(batches[0].treedef.unflatten(totals)))


def _segment_shapes(batches: Sequence[Batch], position: int, segments: Rows) -> dict[int, Shape]:
    """Returns the shape of one array of the result for each segment, and refuses those that a loop could not add."""
    by_segment: dict[int, dict[Shape, int]] = {}
    for batch in batches:
        for rows, shapes in batch.true_shapes:
            positions = batch.inputs.kind.positions[rows]
            for member, segment in zip(positions.tolist(), segments[positions].tolist(), strict=True):
                by_segment.setdefault(segment, {}).setdefault(shapes[position], member)
    for segment, member_by_shape in by_segment.items():
        for (left, first), (right, second) in itertools.combinations(member_by_shape.items(), 2):
            if broadcast_shape(left, right) is None:
                raise ValueError(
                    f"Groups.reduce cannot combine the members of segment {segment}:"
                    f" {results.result_name(batches[0], position)} has the shape {left} for member {first} and"
                    f" {right} for member {second}. Within a segment, only a length of 1 broadcasts."
                )
    return {segment: results.longest_shape(list(member_by_shape)) for segment, member_by_shape in by_segment.items()}


def _plan_batch(batch: Batch, segments: Rows, count: int, reductions: Sequence[str], batch_size: int | None) -> _Plan:
    constants = programs.constant_results(batch.program)
    wanted = [leaf for leaf, reduction in enumerate(reductions) if constants[leaf] != IDENTITY[reduction]]
    wanted_reductions = [reductions[leaf] for leaf in wanted]
    batch = dataclasses.replace(batch, program=programs.before_broadcasting(batch.program, wanted))
    job, tables = BatchJob(batch, batch.rows), SegmentTables(segments, count)
    # Computing a cheap row again for the padding costs less than a gather, and the scatter that undoes it.
    if programs.is_elementwise(batch.jaxpr):
        table_job = job._replace(rows=batch.rows[tables.rows])
        if "sum" not in wanted_reductions:
            return _Plan(table_job, wanted, segments, tables, runs_on_table_cells=True)
        is_one_sum = wanted_reductions == ["sum"] and len(tables.masks) == 1
        if is_one_sum and batch_size is None and _can_sum_with_scalar_jvp(job):
            table_job = table_job._replace(sum_mask=tables.masks[0])
            return _Plan(table_job, wanted, segments, tables, runs_on_table_cells=True)
    return _Plan(job, wanted, segments, tables, runs_on_table_cells=False)


def _can_sum_with_scalar_jvp(job: BatchJob) -> bool:
    scalar, (result,) = job.only_scalar_parameter(), job.batch.program.out_avals
    if scalar is None or not result.shape:
        return False
    is_placed_freely = result.sharding.mesh.empty or result.sharding.mesh.are_all_axes_auto
    return is_placed_freely and result.dtype == job.batch.types[scalar].dtype == _working_dtype(result.dtype)


def _totals_type(batches: Sequence[Batch], leaf: int) -> Any:
    """Returns the type that Python's `sum` of the members' results would have, which counts bools."""
    avals = [batch.program.out_avals[leaf] for batch in batches]
    if not all(isinstance(aval.dtype, np.dtype) for aval in avals):
        raise TypeError(f"Groups.reduce adds or multiplies numbers, but the function gives {avals[0].dtype}.")
    dtypes = {(aval.dtype, aval.weak_type) for aval in avals}
    return jax.eval_shape(sum, [jax.ShapeDtypeStruct((), dtype, weak_type=weak) for dtype, weak in dtypes])


def _working_dtype(dtype: Any) -> Any:
    """Returns the dtype to accumulate in. A long sum in half precision would stop growing."""
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _combine_totals(operation: Any, a: Shaped[Array, "n ..."], b: Shaped[Array, "n ..."]) -> Shaped[Array, "n ..."]:
    shape = results.longest_shape([a.shape[1:], b.shape[1:]])
    return operation(results.widen_rows(a, shape), results.widen_rows(b, shape))

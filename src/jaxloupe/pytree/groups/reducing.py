"""`Groups.reduce`."""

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
from jaxloupe.pytree.groups.parameters import Vector
from jaxloupe.pytree.groups.running import BatchJob, run
from jaxloupe.pytree.groups.segments import Tables, summed
from jaxloupe.pytree.groups.tracing import Batch, MemberCall
from jaxloupe.pytree.groups.ways import IDENTITY, ways_of
from jaxloupe.pytree.skeleton import fleshed_out
from jaxloupe.pytree.stack import broadcast_shape

_OPERATION = {"sum": operator.add, "prod": operator.mul}


class _Plan(NamedTuple):
    job: BatchJob
    results: Sequence[int]
    """The leaves of the result that the job gives. The others would add 0 or multiply by 1."""
    segments: Rows
    tables: Tables
    is_laid_out: bool
    """Whether the job's rows are the tables' cells, and not the batch's members."""

    def totals(self, values: Shaped[Array, "n ..."], way: str, count: int) -> Shaped[Array, "count ..."]:
        if self.job.summed_table is not None:
            return values
        if way == "sum":
            return summed(values, self.segments, count)
        return self.tables.multiplied(values if self.is_laid_out else device.rows_of(values, self.tables.rows))


def reduced(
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
    results.check_alike(batches, call)
    ways = ways_of(how, results.abstract_result(batches[0]))
    by_segment = [_segment_shapes(batches, position, segments) for position in range(len(ways))]
    shapes = results.common_shapes(batches, call, pad=pad or bool(each and each.is_ragged), broadcast=True)
    count = each.count if each else int(segments.max()) + 1
    if each:
        shapes = [results.longest([shape, *each.widest(by_segment[i])]) for i, shape in enumerate(shapes)]
    types = [_totals_type([batch.program.out_avals[i] for batch in batches]) for i in range(len(ways))]
    plans = [_planned(batch, segments[batch.positions], count, ways, batch_size) for batch in batches]
    plans = [plan for plan in plans if plan.results or plan.job.batch.jaxpr.effects]

    parts: list[list[Any]] = [[] for _ in ways]
    for plan, found in zip(plans, run([plan.job for plan in plans], vector, batch_size), strict=True):
        for i, values in zip(plan.results, found, strict=True):
            parts[i].append(plan.totals(device.as_type(values, _working_dtype(types[i].dtype), False), ways[i], count))

    totals = []
    for way, shape, total_type, terms in zip(ways, shapes, types, parts, strict=True):
        terms = sorted(terms, key=lambda term: term.size) or [jnp.full(count, IDENTITY[way], total_type.dtype)]
        total = functools.reduce(functools.partial(_combined, _OPERATION[way]), terms)
        totals.append(device.as_type(results.widened(total, shape), total_type.dtype, total_type.weak_type))
    return fleshed_out(results.with_new_axis(batches[0].treedef.unflatten(totals)))


def _segment_shapes(batches: Sequence[Batch], position: int, segments: Rows) -> dict[int, Shape]:
    """Returns the shape of one array of the result for each segment, and refuses those that a loop could not add."""
    members: dict[int, dict[Shape, int]] = {}
    for batch in batches:
        for rows, shapes in batch.true_shapes:
            positions = batch.inputs.kind.positions[rows]
            for member, segment in zip(positions.tolist(), segments[positions].tolist(), strict=True):
                members.setdefault(segment, {}).setdefault(shapes[position], member)
    for segment, found in members.items():
        for (left, first), (right, second) in itertools.combinations(found.items(), 2):
            if broadcast_shape(left, right) is None:
                raise ValueError(
                    f"Groups.reduce cannot combine the members of segment {segment}:"
                    f" {results.result_name(batches[0], position)} has the shape {left} for member {first} and"
                    f" {right} for member {second}. Within a segment, only a length of 1 broadcasts."
                )
    return {segment: results.longest(list(found)) for segment, found in members.items()}


def _planned(batch: Batch, segments: Rows, count: int, ways: Sequence[str], batch_size: int | None) -> _Plan:
    constants = programs.constant_results(batch.program)
    wanted = [i for i, way in enumerate(ways) if constants[i] != IDENTITY[way]]
    batch = dataclasses.replace(batch, program=programs.before_broadcasting(batch.program, wanted))
    job, tables, wanted_ways = BatchJob(batch, batch.rows), Tables(segments, count), [ways[i] for i in wanted]
    # Computing a cheap row again for the padding costs less than a gather, and the scatter that undoes it.
    if programs.is_elementwise(batch.jaxpr):
        laid_out = job._replace(rows=batch.rows[tables.rows])
        if "sum" not in wanted_ways:
            return _Plan(laid_out, wanted, segments, tables, True)
        if wanted_ways == ["sum"] and len(tables.masks) == 1 and batch_size is None and _sums_through_slopes(job):
            return _Plan(laid_out._replace(summed_table=tables.masks[0]), wanted, segments, tables, True)
    return _Plan(job, wanted, segments, tables, False)


def _sums_through_slopes(job: BatchJob) -> bool:
    scalar, (result,) = job.only_scalar(), job.batch.program.out_avals
    if scalar is None or not result.shape:
        return False
    is_placed_freely = result.sharding.mesh.empty or result.sharding.mesh.are_all_axes_auto
    return is_placed_freely and result.dtype == job.batch.types[scalar].dtype == _working_dtype(result.dtype)


def _totals_type(types: Sequence[Any]) -> Any:
    if not all(isinstance(aval.dtype, np.dtype) for aval in types):
        raise TypeError(f"Groups.reduce adds or multiplies numbers, but the function gives {types[0].dtype}.")
    kinds = {(aval.dtype, aval.weak_type) for aval in types}
    # As Python's `sum` of them would be, which counts bools.
    return jax.eval_shape(sum, [jax.ShapeDtypeStruct((), dtype, weak_type=weak) for dtype, weak in kinds])


def _working_dtype(dtype: Any) -> Any:
    """A long sum in half precision stops growing."""
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _combined(operation: Any, a: Shaped[Array, "n ..."], b: Shaped[Array, "n ..."]) -> Shaped[Array, "n ..."]:
    shape = results.longest([a.shape[1:], b.shape[1:]])
    return operation(results.widened(a, shape), results.widened(b, shape))

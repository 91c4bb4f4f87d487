"""Runs batches: fetches their rows' arrays, and maps their programs over those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree, Shaped

from jaxloupe._compat import equations, jaxprs, stacks
from jaxloupe.pytree import device
from jaxloupe.pytree.groups import programs
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.groups.derivatives import row_sums_with_scalar_jvp, with_scalar_jvp
from jaxloupe.pytree.groups.inputs import InputSource, ParameterValue
from jaxloupe.pytree.groups.marks import MembersTag, note_row_owners
from jaxloupe.pytree.groups.parameters import Vector, gather_values
from jaxloupe.pytree.groups.tracing import Batch


class BatchJob(NamedTuple):
    """A batch's program, and the rows to run it on."""

    batch: Batch
    rows: Rows
    """Rows of the kind, which may repeat."""
    sum_mask: Bool[np.ndarray, "segments width"] | None = None
    """If given, `rows` is a flattened table of this shape, and the job sums the true cells of each segment."""

    def sources(self) -> list[InputSource]:
        """Returns the inputs that the program reads."""
        used = programs.used_inputs(self.batch.jaxpr)
        return [source for source, is_used in zip(self.batch.types, used, strict=True) if is_used]

    def is_common(self, source: InputSource) -> bool:
        """Returns whether an input is one array for all rows, and so is not mapped over."""
        return bool(self.batch.types[source].shape) and self.batch.inputs.is_common(source, self.rows)

    def only_scalar_parameter(self) -> InputSource | None:
        """Returns the program's parameter, if it has one, that is a real scalar, and all results are smooth in it."""
        batch = self.batch
        parameters = [source for source in self.sources() if isinstance(source, ParameterValue)]
        if len(parameters) != 1 or batch.types[parameters[0]].shape or not batch.jaxpr.eqns:
            return None
        (parameter,) = parameters
        is_smooth = all(programs.smoothly_dependent_results(batch.jaxpr, list(batch.types).index(parameter)))
        avals = [batch.types[parameter], *batch.program.out_avals]
        is_real = all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in avals)
        return parameter if is_real and is_smooth else None


def run_jobs(
    jobs: Sequence[BatchJob], vector: Vector | None, batch_size: int | None = None
) -> list[list[Shaped[Array, "..."]]]:
    """Returns each job's results, which have a row for each of its rows."""
    parameter_values = _gather_parameters(jobs, vector)
    results = []
    for number, job in enumerate(jobs):
        arrays: dict[InputSource, Any] = {}
        for source in job.sources():
            aval = job.batch.types[source]
            if isinstance(source, ParameterValue):
                arrays[source] = device.as_type(parameter_values[number, source], aval.dtype, aval.weak_type)
            else:
                arrays[source] = job.batch.inputs.stack_input(source, job.rows, aval.shape)
            if not job.is_common(source):
                note_row_owners(arrays[source], job.batch.inputs.owners(source, job.rows))
        results.append(_run_job(job, arrays, batch_size))
    return results


def _gather_parameters(jobs: Sequence[BatchJob], vector: Vector | None) -> dict[tuple[int, ParameterValue], Any]:
    """Returns the parameters' values by job number and source, from one gather for all the jobs."""
    if vector is None:
        return {}
    indices = {}
    for number, job in enumerate(jobs):
        for source in job.sources():
            if not isinstance(source, ParameterValue):
                continue
            inputs, shape = job.batch.inputs, job.batch.types[source].shape
            if job.is_common(source):
                indices[number, source] = inputs.vector_indices(source, job.rows[:1], shape)[0]
            else:
                indices[number, source] = inputs.vector_indices(source, job.rows, shape)
    return dict(zip(indices, gather_values(vector, list(indices.values())), strict=True))


def _over_rows(
    fun: Callable[[PyTree], PyTree], stack: PyTree, positions: Rows, batch_size: int | None, is_padded: bool
) -> PyTree:
    """Maps `fun` over a stack, tagged for the debugging tools with the `positions` of the rows' members."""
    if batch_size is not None and (batch_size >= len(positions) or not jax.tree.leaves(stack)):
        batch_size = None
    with stacks.tagged(MembersTag(positions, batch_size, stacks.current_traceback(), is_padded)):
        if batch_size is None:
            return jax.vmap(fun, axis_size=len(positions))(stack)
        return jax.lax.map(fun, stack, batch_size=batch_size)


def _run_job(job: BatchJob, arrays: dict[InputSource, Any], batch_size: int | None) -> list[Shaped[Array, "..."]]:
    batch, scalar = job.batch, job.only_scalar_parameter()
    sources = sorted(arrays, key=lambda source: source != scalar)  # The derivative rules take the scalar first.
    is_mapped = [not job.is_common(source) for source in sources]
    jaxpr, inputs = batch.jaxpr, list(batch.types)
    positions, is_padded = batch.inputs.kind.positions[job.rows], batch.is_padded

    # This closes over no array, which a custom derivative could not see, nor over the batch, which holds tracers.
    def run_all_rows(*operands: Any) -> list[Any]:
        body = jaxprs.SubJaxpr("member", jaxpr, None, operands[len(sources) :])

        def run_one_row(row: list[Any]) -> list[Any]:
            mapped = iter(row)
            values = {source: next(mapped) if is_mapped[i] else operands[i] for i, source in enumerate(sources)}
            return equations.run_body(body, [values.get(source) for source in inputs])

        stack = list(itertools.compress(operands, is_mapped))
        return _over_rows(run_one_row, stack, positions, batch_size, is_padded)

    operands = [*(arrays[source] for source in sources), *jaxprs.constants_of(batch.program)]
    mask, title = job.sum_mask, batch.inputs.title
    if mask is None:
        if scalar is None or batch_size is not None:
            return run_all_rows(*operands)
        return with_scalar_jvp(run_all_rows, title)(*operands)

    def run_table(x: Any, *others: Any) -> Shaped[Array, "segments width ..."]:
        (cells,) = run_all_rows(x.ravel(), *others)
        table = cells.reshape(*mask.shape, *cells.shape[1:])
        return jnp.where(np.expand_dims(mask, tuple(range(2, table.ndim))), table, 0)

    return [row_sums_with_scalar_jvp(run_table, title)(operands[0].reshape(mask.shape), *operands[1:])]

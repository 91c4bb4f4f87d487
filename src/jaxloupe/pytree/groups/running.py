"""Running batches: fetching their rows' arrays, and mapping their programs over those."""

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
from jaxloupe.pytree.groups.inputs import InputSource, ParameterValue
from jaxloupe.pytree.groups.marks import MembersTag, note_row_owners
from jaxloupe.pytree.groups.parameters import Vector, gathered
from jaxloupe.pytree.groups.slopes import summed_through_slopes, through_slopes
from jaxloupe.pytree.groups.tracing import Batch


class BatchJob(NamedTuple):
    batch: Batch
    rows: Rows
    """Of the kind. They may repeat."""
    summed_table: Bool[np.ndarray, "segments width"] | None = None
    """If given, `rows` are its cells, and the one result is the sum of the real ones in each of its rows."""

    def sources(self) -> list[InputSource]:
        used = programs.used_inputs(self.batch.jaxpr)
        return [source for source, is_used in zip(self.batch.types, used, strict=True) if is_used]

    def is_common(self, source: InputSource) -> bool:
        return bool(self.batch.types[source].shape) and self.batch.inputs.is_common(source, self.rows)

    def only_scalar(self) -> InputSource | None:
        """The parameter, if there is just one, it is one real number, and every result is a smooth function of it."""
        batch, values = self.batch, [source for source in self.sources() if isinstance(source, ParameterValue)]
        if len(values) != 1 or batch.types[values[0]].shape or not batch.jaxpr.eqns:
            return None
        dependent = programs.with_finite_slope(batch.jaxpr, list(batch.types).index(values[0]))
        types = [batch.types[values[0]], *batch.program.out_avals]
        is_real = all(jnp.issubdtype(own.dtype, jnp.floating) for own in types)
        return values[0] if is_real and all(dependent) else None


def run(
    jobs: Sequence[BatchJob], vector: Vector | None, batch_size: int | None = None
) -> list[list[Shaped[Array, "..."]]]:
    """For each job its results, with one row for each of its rows."""
    places = {}
    for number, job in enumerate(jobs):
        for source in job.sources():
            if isinstance(source, ParameterValue):
                is_common = job.is_common(source)
                own = job.batch.inputs.places(
                    source, job.rows[: 1 if is_common else None], job.batch.types[source].shape
                )
                places[number, source] = own[0] if is_common else own
    values = dict(zip(places, gathered(vector, list(places.values())), strict=True)) if vector is not None else {}

    def fetched(number: int, source: InputSource) -> Any:
        job, aval = jobs[number], jobs[number].batch.types[source]
        if isinstance(source, ParameterValue):
            array = device.as_type(values[number, source], aval.dtype, aval.weak_type)
        else:
            array = job.batch.inputs.stacked(source, job.rows, aval.shape)
        if not job.is_common(source):
            note_row_owners(array, job.batch.inputs.owners(source, job.rows))
        return array

    return [_mapped(job, {s: fetched(number, s) for s in job.sources()}, batch_size) for number, job in enumerate(jobs)]


def _over_rows(
    fun: Callable[[PyTree], PyTree], stack: PyTree, positions: Rows, batch_size: int | None, is_padded: bool
) -> PyTree:
    """`positions` are those of the rows' members in the list."""
    if batch_size is not None and (batch_size >= len(positions) or not jax.tree.leaves(stack)):
        batch_size = None
    with stacks.tagged(MembersTag(positions, batch_size, stacks.current_traceback(), is_padded)):
        if batch_size is None:
            return jax.vmap(fun, axis_size=len(positions))(stack)
        return jax.lax.map(fun, stack, batch_size=batch_size)


def _mapped(job: BatchJob, arrays: dict[InputSource, Any], batch_size: int | None) -> list[Shaped[Array, "..."]]:
    batch, scalar = job.batch, job.only_scalar()
    sources = sorted(arrays, key=lambda source: source != scalar)
    is_mapped = [not job.is_common(source) for source in sources]
    jaxpr, inputs = batch.jaxpr, list(batch.types)
    positions, is_padded = batch.inputs.kind.positions[job.rows], batch.is_padded

    # It closes over no array, which a custom derivative could not see, nor over the batch, which holds tracers.
    def for_all(*given: Any) -> list[Any]:
        body = jaxprs.SubJaxpr("member", jaxpr, None, given[len(sources) :])

        def for_one(row: list[Any]) -> list[Any]:
            mapped = iter(row)
            found = {source: next(mapped) if is_mapped[i] else given[i] for i, source in enumerate(sources)}
            return equations.run_body(body, [found.get(source) for source in inputs])

        return _over_rows(for_one, list(itertools.compress(given, is_mapped)), positions, batch_size, is_padded)

    given = [*(arrays[source] for source in sources), *jaxprs.constants_of(batch.program)]
    mask, title = job.summed_table, batch.inputs.title
    if mask is None:
        return (for_all if scalar is None or batch_size is not None else through_slopes(for_all, title))(*given)

    def for_table(x: Any, *others: Any) -> Shaped[Array, "segments width ..."]:
        (cells,) = for_all(x.ravel(), *others)
        table = cells.reshape(*mask.shape, *cells.shape[1:])
        return jnp.where(np.expand_dims(mask, tuple(range(2, table.ndim))), table, 0)

    return [summed_through_slopes(for_table, title)(given[0].reshape(mask.shape), *given[1:])]

"""Traces a function for the members of a kind, as few times as gives each member the plain loop's answer.

The members are first split by their lengths, and then by the details that Python code turns out to need. Those whose
programs agree in the end are joined again.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxloupe._compat import jaxprs
from jaxloupe.core.grouping import grouped
from jaxloupe.core.units import first_few
from jaxloupe.pytree.fixed import Fixed
from jaxloupe.pytree.groups import integers, programs
from jaxloupe.pytree.groups.classes import Rows, partition_rows
from jaxloupe.pytree.groups.inputs import Detail, Field, Inputs, StackLeaf
from jaxloupe.pytree.groups.padding import PaddedProgram
from jaxloupe.pytree.groups.tracing import Batch, MemberCall, TrueShapes, trace_batch
from jaxloupe.pytree.groups.varying import MetadataWatch
from jaxloupe.pytree.members import place

_MAX_SHAPES_SHOWN = 6
_MAX_INTEGERS_TRIED = 32


def batches_of(kinds: Iterable[Inputs], call: MemberCall) -> list[Batch]:
    batches = []
    for inputs in kinds:
        kind_batches: list[Batch] = []
        for rows in partition_rows(inputs.rows, inputs.stand_in_keys()):
            kind_batches += split_by_length(inputs, rows, call)
        if len(kind_batches) > 1:
            by_program = grouped(kind_batches, _program_key)
            kind_batches = [_merge(equal[0], equal) for equal in by_program.values()]
        batches += kind_batches
    return batches


def _program_key(batch: Batch) -> Hashable:
    return programs.signature(jaxprs.as_body(batch.program), batch.input_names), Fixed(batch.treedef)


def _merge(batch: Batch, served: Sequence[Batch]) -> Batch:
    """Returns a batch with the program of `batch`, for the rows of all the batches that it serves."""
    return dataclasses.replace(
        batch,
        rows=np.sort(np.concatenate([other.rows for other in served])),
        true_shapes=list(itertools.chain.from_iterable(other.true_shapes for other in served)),
    )


def split_by_length(inputs: Inputs, rows: Rows, call: MemberCall) -> Iterator[Batch]:
    """Yields one padded batch for the members whose result padding cannot change, and a batch for each other length.

    The function is traced at every true length, so it refuses what it would refuse in a loop.
    """
    varying = inputs.differing_details(rows)
    try:
        padded_batches = split_by_detail(inputs, rows, None, varying, call) if inputs.ragged else []
    except Exception:  # No member need have the longest of every array.
        padded_batches = []
    if not padded_batches:
        for part in inputs.partition_by_lengths(rows):
            yield from split_by_detail(inputs, part, part[0], varying, call)

    for padded in padded_batches:
        program = PaddedProgram(padded.program, padded.input_names)
        served = []  # The batches at true lengths whose results the padded program gives too.
        for part in inputs.partition_by_lengths(padded.rows):
            for exact in _at_true_lengths(padded, part, call):
                is_alike = Fixed(exact.treedef) == Fixed(padded.treedef)
                if is_alike and program.serves_for(exact.program, exact.input_names):
                    served.append(exact)
                else:
                    yield exact
        if served:
            yield _merge(padded, served)


def _at_true_lengths(padded: Batch, rows: Rows, call: MemberCall) -> list[Batch]:
    """Returns unpadded batches for rows of equal lengths. Those that are the longest need no new trace."""
    inputs = padded.inputs
    if all(inputs.type_of(source, rows[0]) == padded.types[source] for source in inputs.ragged):
        return [dataclasses.replace(padded, rows=rows, true_shapes=[TrueShapes(rows, padded.true_shapes[0].shapes)])]
    return split_by_detail(inputs, rows, rows[0], padded.varying, call)


def split_by_detail(
    inputs: Inputs, rows: Rows, lengths_row: int | None, varying: Collection[Detail], call: MemberCall
) -> list[Batch]:
    """Returns one batch, unless the function needs metadata or Python ints that differ among the members.

    `lengths_row` is the row whose lengths to trace at, or None for the longest.

    Each step down either parts the rows or takes a detail out of `varying`, so the recursion ends.
    """
    watch = MetadataWatch()
    try:
        batch = trace_batch(inputs, rows, lengths_row, varying, call, watch)
    except Exception as error:
        if not varying:
            _name_the_member(error, inputs, rows[0], lengths_row, call)
            raise
        batch = None  # A stand-in or a traced int may be the cause.

    needed: list[Detail] = [detail for detail in varying if detail in watch.needed]
    if not needed:
        if batch is not None and _treats_integers_as_python_does(batch, lengths_row, call):
            return [batch]
        needed = _suspects(inputs, rows, varying)

    # Bounds of several shapes, or priors of several classes, may be traceable once they are apart.
    mixed = [field for field in needed if isinstance(field, Field) and not inputs.has_one_structure(field, rows)]
    if mixed:
        keys = [inputs.structure_codes(field) for field in mixed]
    else:
        keys = [inputs.detail_codes[detail] for detail in needed]
        varying = [detail for detail in varying if detail not in needed]
    batches = []
    for part in partition_rows(rows, np.stack(keys, axis=1)):
        batches += split_by_detail(inputs, part, lengths_row, varying, call)
    return batches


def _suspects(inputs: Inputs, rows: Rows, varying: Collection[Detail]) -> list[Detail]:
    """Returns the details to split by when a trace does not serve, and no stand-in has said why."""
    traced_integers = [detail for detail in varying if isinstance(detail, StackLeaf)]
    if not traced_integers:
        return list(varying)
    # The int with the fewest values is the cheapest to try, and the likeliest to be branched on.
    return [min(traced_integers, key=lambda detail: len(np.unique(inputs.detail_codes[detail][rows])))]


def _treats_integers_as_python_does(batch: Batch, lengths_row: int | None, call: MemberCall) -> bool:
    """Returns whether the batch's program, with traced ints, is the one that the real Python ints give."""
    inputs = batch.inputs
    columns = [detail for detail in batch.varying if isinstance(detail, StackLeaf)]
    if not columns:
        return True
    others = [detail for detail in batch.varying if detail not in columns]
    for row in _rows_to_try(batch, columns):
        try:
            exact = trace_batch(inputs, np.array([row]), lengths_row, others, call, MetadataWatch())
        except Exception:
            return False
        values = {repr(column): inputs.integers[column][row] for column in columns}
        if Fixed(exact.treedef) != Fixed(batch.treedef):
            return False
        if not integers.compute_alike(batch.program, batch.input_names, values, exact.program, exact.input_names):
            return False
    return True


def _rows_to_try(batch: Batch, columns: Sequence[StackLeaf]) -> list[int]:
    """Returns a row for each mix of values or, if there are many, a sample that has the extreme ones."""
    inputs = batch.inputs
    codes = np.stack([inputs.detail_codes[column] for column in columns], axis=1)
    rows = [int(part[0]) for part in partition_rows(batch.rows, codes)]
    if len(rows) <= _MAX_INTEGERS_TRIED:
        return rows
    values = {}
    for column in columns:
        values[repr(column)] = np.array([inputs.integers[column][row] for row in rows])
    spread = np.linspace(0, len(rows) - 1, _MAX_INTEGERS_TRIED, dtype=int).tolist()
    extremes = integers.extreme_rows(batch.program, batch.input_names, values)
    return [rows[i] for i in sorted({*spread, *extremes})]


def _name_the_member(error: Exception, inputs: Inputs, row: int, lengths_row: int | None, call: MemberCall) -> None:
    """Raises a mismatch of shapes anew, with the member's shapes. Any other error gets a note."""
    subject = call.subject(int(inputs.kind.positions[row]))
    if type(error) in (TypeError, ValueError) and any(word in str(error) for word in ("shape", "broadcast")):
        shapes = {inputs.path_of(source): inputs.type_of(source, lengths_row).shape for source in inputs.array_sources}
        texts = [f"{place(path)} has the shape {shape}" for path, shape in shapes.items() if shape]
        where = f", where {first_few(texts, _MAX_SHAPES_SHOWN)}" if texts else ""
        raise type(error)(f"{call.method} failed for {subject}{where}: {error}") from error
    error.add_note(f"{call.method} was calling the function for {subject}.")
    if isinstance(error, jax.errors.ConcretizationTypeError):
        error.add_note("A member's arrays and floats are traced. To branch on one in Python, make it a static field.")

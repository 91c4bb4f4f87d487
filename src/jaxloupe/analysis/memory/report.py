"""The table of what takes memory at the peak."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from jaxloupe.analysis.memory.arguments import argument_groups
from jaxloupe.analysis.memory.assigned import assigned_peak
from jaxloupe.analysis.memory.authors import Authors
from jaxloupe.analysis.memory.buffers import Buffer, Peak, size_of
from jaxloupe.analysis.memory.estimate import estimated_peak
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.figures import By, items_by
from jaxloupe.core.graph import Region, regions
from jaxloupe.core.table import Table
from jaxloupe.core.units import bytes_text
from jaxloupe.stages.hlo.assignment import Assignment
from jaxloupe.stages.hlo.optimized import Optimized

_NEGLIGIBLE = 0.01
# Nearly every program has a little padding. It gets no row if it is negligible and under this.
_LITTLE_PADDING = 10_000
_ESTIMATE = "The rows are an estimate: XLA's buffer assignment is not at hand."
_COLUMNS = [TableColumn("name"), TableColumn("bytes", bytes_text, sums=True, has_share=True)]


@dataclasses.dataclass(frozen=True)
class MemoryRow:
    name: str
    bytes: int

    _look: ClassVar = Look(_COLUMNS, prints_fields=True)


@dataclasses.dataclass(frozen=True)
class DetailedMemoryRow(MemoryRow):
    largest: str
    """The type of the row's largest array."""

    _look: ClassVar = Look([*_COLUMNS, TableColumn("largest")])


def memory_table(optimized: Optimized, by: By, detail: bool) -> Table[MemoryRow] | Table[DetailedMemoryRow]:
    main, assignment = optimized.graph, optimized.assignment()
    peak = assigned_peak(main, assignment) if assignment else estimated_peak(main, optimized.donations)
    groups = _groups(main, peak, by, detail)
    rows = [DetailedMemoryRow(name, size, _largest(own)) for name, own in groups if (size := size_of(own))]
    total, allocated = sum(row.bytes for row in rows), optimized.allocated_bytes
    if assignment:
        assigned = assignment.total("argument", "output", "temporary")
        if assigned - total > min(_NEGLIGIBLE * assigned, _LITTLE_PADDING):
            rows.append(DetailedMemoryRow("(padding and gaps)", assigned - total, ""))
            total = assigned
        allocated = assigned if allocated is None else allocated
    rows.sort(key=lambda row: -row.bytes)
    note = " ".join(_notes(main, assignment, total, allocated, detail))
    if detail:
        return Table(DetailedMemoryRow, rows, note=note)
    table = Table(MemoryRow, [MemoryRow(row.name, row.bytes) for row in rows], note=note)
    table._aside = "" if assignment or _ESTIMATE in note else _ESTIMATE
    return table


def _groups(main: Region, peak: Peak, by: By, detail: bool) -> Iterator[tuple[str, list[Buffer]]]:
    authors = Authors(main)
    made = {buffer: authors.of(buffer.cell, buffer.part) for buffer in peak.temporaries if buffer.cell and buffer.bytes}
    yield from items_by(by, made, made.__getitem__).items()
    if detail:
        yield from ((f"(arguments) {name}", own) for name, own in argument_groups(peak.arguments).items())
    else:
        yield "(arguments)", [buffer for _, buffer in peak.arguments]
    yield "(outputs)", peak.outputs


def _largest(buffers: list[Buffer]) -> str:
    return max(buffers, key=lambda buffer: buffer.bytes).type.text


def _notes(
    main: Region, assignment: Assignment | None, total: int, allocated: int | None, detail: bool
) -> Iterator[str]:
    yield f"Peak on one device: {bytes_text(total)}."
    if allocated is not None:
        yield f"XLA allocates {bytes_text(allocated)}."
    if any(own.memory_space == "host" for region in regions(main) for node in region.nodes for own in node.types):
        yield "What is in the host's memory is left out."
    if assignment is None:
        # Users have the plain table in doctests, so it changes only where it is known to be wrong.
        if detail or (allocated is not None and abs(total - allocated) > _NEGLIGIBLE * allocated):
            yield _ESTIMATE
    elif detail and (constants := assignment.total("constant")) > _NEGLIGIBLE * total:
        yield f"Constants in the program take another {bytes_text(constants)}."

"""What is alive at the peak of a compiled program."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from jaxloupe.analysis.buffers import Buffer, Lifetimes, buffers_in
from jaxloupe.analysis.grouping import By, rows_by
from jaxloupe.analysis.shapes import bytes_text
from jaxloupe.graph.cells import Cell, cells_of
from jaxloupe.graph.model import Region, main_region
from jaxloupe.table import Table
from jaxloupe.tracing.optimized import Optimized

_RUN_BODIES = ("call", "conditional", "while")


@dataclasses.dataclass(frozen=True)
class MemoryRow:
    name: str
    bytes: int


def memory_table(optimized: Optimized, by: By) -> Table[MemoryRow]:
    main, cells = main_region(optimized.graph), cells_of(optimized.graph).top
    lives = Lifetimes(main, cells)
    arguments = sum(buffer.bytes for buffer in lives.buffers if buffer.cell is None)
    results = [b for i, value in enumerate(lives.results) if i not in optimized.donations for b in buffers_in(value)]
    outputs = [buffer for buffer in dict.fromkeys(results) if buffer.cell]
    alive = _alive_at_peak(main, cells, lives, outputs)

    temporaries = ((_maker(b.cell).node.op, _maker(b.cell).origin, b.bytes) for b in alive if b.cell)
    sizes = {name: sum(counts) for name, counts in rows_by(by, temporaries).items()}
    sizes |= {"(arguments)": arguments, "(outputs)": sum(buffer.bytes for buffer in outputs)}
    rows = sorted((MemoryRow(name, size) for name, size in sizes.items() if size), key=lambda row: -row.bytes)
    note = f"Peak on one device: {bytes_text(sum(sizes.values()))}."
    if optimized.allocated_bytes is not None:
        note += f" XLA allocates {bytes_text(optimized.allocated_bytes)}."
    return Table(MemoryRow, rows, note=note)


def _maker(cell: Cell) -> Cell:
    """A fusion's buffer holds the result of its last operation."""
    if cell.node.op != "fusion" or not cell.bodies:
        return cell
    return next((inner for inner in reversed(cell.bodies[0]) if inner.count and inner.node.op != "bitcast"), cell)


def _alive_at_peak(region: Region, cells: Sequence[Cell], lives: Lifetimes, outputs: Collection[Buffer]) -> list[Buffer]:
    """Of the temporaries. Parameters and results have room that the caller gave."""
    returned = set(buffers_in(lives.results))
    temporaries = [buffer for buffer in lives.buffers if buffer.cell and buffer not in returned]
    ends = {buffer: buffer.end for buffer in temporaries}
    for time in range(len(region.nodes)):
        if (reused := lives.reusable_operand(time)) in ends:
            ends[reused] = time - 1

    changes = [0] * (len(region.nodes) + 1)
    for buffer, end in ends.items():
        changes[buffer.start] += buffer.bytes
        changes[end + 1] -= buffer.bytes
    sizes = list(itertools.accumulate(changes))

    by_node = {cell.node: cell for cell in cells}
    inside = {t: _inner_peak(by_node[n]) for t, n in enumerate(region.nodes) if n.op in _RUN_BODIES}
    peak = max(range(len(sizes)), key=lambda time: sizes[time] + _size(inside.get(time, ())))
    return [*(buffer for buffer, end in ends.items() if buffer.start <= peak <= end), *inside.get(peak, ())]


def _inner_peak(cell: Cell) -> list[Buffer]:
    pairs = zip(cell.node.bodies, cell.bodies, strict=False)
    peaks = (_alive_at_peak(body.region, cells, Lifetimes(body.region, cells), ()) for body, cells in pairs)
    return max(peaks, key=_size, default=[])


def _size(buffers: Collection[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)

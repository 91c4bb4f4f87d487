"""The peak of a module that comes without a buffer assignment, by doing as XLA's allocator would."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from jaxloupe.analysis.memory.buffers import Buffer, Lifetimes, Peak, buffers_in, size_of, sizes_over_time
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, cells_of
from jaxloupe.core.graph import Region


@dataclasses.dataclass
class _Room:
    """An output's memory. The bits of `busy` are the times at which it holds something."""

    bytes: int
    busy: int


def estimated_peak(main: Region, donations: Mapping[int, int]) -> Peak:
    cells = cells_of(main).top
    lives = Lifetimes(main, cells)
    arguments = [(main.nodes[i].name, buffer) for i in main.inputs for buffer in buffers_in(lives.values[i])]
    results = [b for i, value in enumerate(lives.results) if i not in donations for b in buffers_in(value)]
    outputs = [buffer for buffer in dict.fromkeys(results) if buffer.cell]
    return Peak(arguments, outputs, _alive_at_peak(main, cells, lives, list(_rooms(main, lives, donations))))


def _rooms(main: Region, lives: Lifetimes, donations: Mapping[int, int]) -> Iterator[_Room]:
    for position, value in enumerate(lives.results):
        donated = lives.values[main.inputs[donations[position]]] if position in donations else []
        read = max((_times(0, argument.end) for argument in buffers_in(donated)), default=0)
        yield from (_Room(b.bytes, read | _times(b.start, b.end)) for b in buffers_in(value) if b.cell)


def _alive_at_peak(region: Region, cells: Sequence[Cell], lives: Lifetimes, rooms: list[_Room]) -> list[Buffer]:
    """Of the temporaries that need room of their own. Parameters and results have room that the caller gave."""
    returned = set(buffers_in(*lives.results))
    temporaries = [buffer for buffer in lives.buffers if buffer.cell and buffer not in returned]
    ends = {buffer: buffer.end for buffer in temporaries}
    for time in range(len(region.nodes)):
        if (reused := lives.reusable_operand(time)) in ends:
            ends[reused] = time - 1

    for buffer in _lodgers(ends, rooms):
        del ends[buffer]

    sizes = sizes_over_time(ends, len(region.nodes) - 1)

    by_node = {cell.node: cell for cell in cells}
    callers = ((time, node) for time, node in enumerate(region.nodes) if node.op in traits.RUN_KERNELS)
    inside = {time: _inner_peak(by_node[node]) for time, node in callers if not node.params.get("on_host")}
    peak = max(range(len(sizes)), key=lambda time: sizes[time] + size_of(inside.get(time, ())))
    return [*(buffer for buffer, end in ends.items() if buffer.start <= peak <= end), *inside.get(peak, ())]


def _lodgers(ends: Mapping[Buffer, int], rooms: list[_Room]) -> list[Buffer]:
    """The temporaries that XLA keeps where an output will be: the largest first, each in the smallest idle room."""
    rooms = sorted(rooms, key=lambda room: room.bytes)
    sizes, lodgers = [room.bytes for room in rooms], []
    for buffer in sorted(ends, key=lambda buffer: -buffer.bytes):
        times = _times(buffer.start, ends[buffer])
        for room in itertools.islice(rooms, bisect.bisect_left(sizes, buffer.bytes), None):
            if not room.busy & times:
                room.busy |= times
                lodgers.append(buffer)
                break
    return lodgers


def _times(start: int, end: int) -> int:
    return (2 << end) - (1 << start) if start <= end else 0


def _inner_peak(cell: Cell) -> list[Buffer]:
    pairs = zip(cell.node.bodies, cell.bodies, strict=False)
    peaks = (_alive_at_peak(body.region, cells, Lifetimes(body.region, cells), []) for body, cells in pairs)
    return max(peaks, key=size_of, default=[])

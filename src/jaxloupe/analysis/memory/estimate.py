"""The peak of a module that comes without a buffer assignment, estimated by doing as XLA's allocator would."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from jaxloupe.analysis.memory.buffers import Buffer, Peak, argument_buffers, buffers_in, size_of, sizes_over_time
from jaxloupe.analysis.memory.lifetimes import Lifetimes
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, cells_of
from jaxloupe.core.graph import Region


@dataclasses.dataclass
class _OutputBuffer:
    bytes: int
    busy: int
    """A bit mask of the times at which it holds something."""


def estimated_peak(main: Region, donations: Mapping[int, int]) -> Peak:
    """Estimates the buffers at the peak of a module that has no buffer assignment.

    `donations` maps the position of a result to the number of the parameter that it is written over.
    """
    cells = cells_of(main).top
    lifetimes = Lifetimes(main, cells)
    fresh_results = [value for position, value in enumerate(lifetimes.results) if position not in donations]
    outputs = [buffer for buffer in dict.fromkeys(buffers_in(*fresh_results)) if buffer.cell]
    temporaries = _temporaries_at_peak(main, cells, lifetimes, _output_buffers(main, lifetimes, donations))
    return Peak(argument_buffers(main, lifetimes.values), outputs, temporaries)


def _output_buffers(main: Region, lifetimes: Lifetimes, donations: Mapping[int, int]) -> list[_OutputBuffer]:
    outputs = []
    for position, value in enumerate(lifetimes.results):
        holds_argument = 0
        if position in donations:
            donated = lifetimes.values[main.inputs[donations[position]]]
            for argument in buffers_in(donated):
                holds_argument |= _time_mask(0, argument.end)
        for buffer in buffers_in(value):
            if buffer.cell:
                outputs.append(_OutputBuffer(buffer.bytes, holds_argument | _time_mask(buffer.start, buffer.end)))
    return outputs


def _temporaries_at_peak(
    region: Region, cells: Sequence[Cell], lifetimes: Lifetimes, outputs: list[_OutputBuffer]
) -> list[Buffer]:
    """Returns those that need memory of their own. The caller provides that of parameters and results."""
    returned = set(buffers_in(*lifetimes.results))
    ends = {buffer: buffer.end for buffer in lifetimes.buffers if buffer.cell and buffer not in returned}
    for time in range(len(region.nodes)):
        reused = lifetimes.reusable_operand(time)
        if reused in ends:
            ends[reused] = time - 1
    for buffer in _temporaries_in_output_buffers(ends, outputs):
        del ends[buffer]

    cell_of = {cell.node: cell for cell in cells}
    in_bodies: dict[int, list[Buffer]] = {}
    for time, node in enumerate(region.nodes):
        if node.op in traits.RUN_KERNELS and not node.params.get("on_host"):
            in_bodies[time] = _peak_of_bodies(cell_of[node])

    sizes = sizes_over_time(ends, len(region.nodes) - 1)
    peak_time = max(range(len(sizes)), key=lambda time: sizes[time] + size_of(in_bodies.get(time, ())))
    alive = [buffer for buffer, end in ends.items() if buffer.start <= peak_time <= end]
    return alive + in_bodies.get(peak_time, [])


def _temporaries_in_output_buffers(ends: Mapping[Buffer, int], outputs: list[_OutputBuffer]) -> list[Buffer]:
    """Returns those that XLA keeps where an output will be: the largest first, each in the smallest idle buffer."""
    outputs = sorted(outputs, key=lambda output: output.bytes)
    sizes = [output.bytes for output in outputs]
    placed = []
    for buffer in sorted(ends, key=lambda buffer: -buffer.bytes):
        lifetime = _time_mask(buffer.start, ends[buffer])
        large_enough = itertools.islice(outputs, bisect.bisect_left(sizes, buffer.bytes), None)
        for output in large_enough:
            if not output.busy & lifetime:
                output.busy |= lifetime
                placed.append(buffer)
                break
    return placed


def _time_mask(start: int, end: int) -> int:
    """Returns a number in which the bits from `start` to `end`, inclusive, are set."""
    return (2 << end) - (1 << start) if start <= end else 0


def _peak_of_bodies(cell: Cell) -> list[Buffer]:
    peaks = []
    for body, cells in zip(cell.node.bodies, cell.bodies, strict=False):
        peaks.append(_temporaries_at_peak(body.region, cells, Lifetimes(body.region, cells), []))
    return max(peaks, key=size_of, default=[])

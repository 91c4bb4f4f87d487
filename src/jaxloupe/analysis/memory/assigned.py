"""The peak by XLA's buffer assignment. That says where each array lies, and the schedule says when."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence

from jaxloupe.analysis.memory.buffers import Buffer, Peak, Value, buffers_in, sizes_over_time, value_of
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, cells_of
from jaxloupe.core.graph import Node, Region
from jaxloupe.stages.hlo.assignment import Allocation, Assignment, Extent


def assigned_peak(main: Region, assignment: Assignment) -> Peak:
    timeline = Timeline(main, assignment)
    extents = timeline.extents
    arguments = [(main.nodes[i].name, buffer) for i in main.inputs for buffer in buffers_in(timeline.values[i])]
    # Temporaries stay in an output's memory before it is written, so the output is the last to arrive.
    outputs = {extent.allocation: buffer for buffer, extent in extents.items() if extent.allocation.use == "output"}
    temporaries = {buffer: extent for buffer, extent in extents.items() if extent.allocation.use == "temporary"}
    _hand_over(temporaries)

    sizes = sizes_over_time({buffer: buffer.end for buffer in temporaries}, timeline.now)
    peak = sizes.index(max(sizes))
    return Peak(arguments, list(outputs.values()), [b for b in temporaries if b.start <= peak <= b.end])


class Timeline:
    """When each buffer is written and last read, with loops, branches and calls laid end to end as XLA lays them."""

    def __init__(self, main: Region, assignment: Assignment) -> None:
        self._assigned = assignment.extents
        self.now = 0
        self.extents: dict[Buffer, Extent] = {}
        """In the order that they are written."""
        self.values = self._run(main, cells_of(main).top, None, ())
        self._read(*(value_of(result, self.values) for result in main.results))

    def _run(self, region: Region, cells: Sequence[Cell], caller: Cell | None, given: Sequence[Value]) -> list[Value]:
        by_node, fed = {cell.node: cell for cell in cells}, dict(zip(region.inputs, given, strict=False))
        values: list[Value] = []
        in_flight: dict[int, list[Buffer]] = {}
        for index, node in enumerate(region.nodes):
            self.now += 1
            cell, operands = by_node.get(node, caller), [value_of(operand, values) for operand in node.operands]
            if index in fed:
                values.append(fed[index])
            elif node.op == "async-start":
                before = len(self.extents)
                values.append(self._start(node, cell, operands))
                in_flight[index] = list(itertools.islice(reversed(self.extents), len(self.extents) - before))
            elif node.op in traits.RUN_KERNELS:
                values.append(self._call(node, cell, operands))
            else:
                if node.op in traits.WAITS:
                    in_flight[index] = in_flight.pop(region.maker_of(node.operands[0], through=()).node, [])
                if node.op not in ("get-tuple-element", "tuple"):
                    self._read(*operands, in_flight.get(index, ()))
                values.append(self._write(node, cell, _handed_on(node, operands)))
        return values

    def _call(self, node: Node, cell: Cell | None, operands: list[Value]) -> Value:
        if node.op == "while":
            self._read(*operands)
            carried = self._write(node, cell, operands[0])
            self._body(node, cell, 0, [carried])
            self._read(carried)
            return self._body(node, cell, 1, [carried])
        self._read(*operands)
        results = [self._body(node, cell, i, [operands[k] for k in b.feeds or ()]) for i, b in enumerate(node.bodies)]
        self.now += 1
        return self._write(node, cell, results[-1])

    def _start(self, node: Node, cell: Cell | None, operands: list[Value]) -> Value:
        """Its tuple has the operands, what its body returns, and a context."""
        results = iter(self._body(node, cell, 0, operands))
        pairs = zip(node.places, _handed_on(node, operands), strict=True)
        return self._write(node, cell, [own if place.kind == "view" else next(results, None) for place, own in pairs])

    def _body(self, node: Node, cell: Cell | None, number: int, given: list[Value]) -> Value:
        region = node.bodies[number].region
        is_spread_out = cell is not None and cell.node is node and cell.bodies
        values = self._run(region, cell.bodies[number] if cell and is_spread_out else (), cell, given)
        result = value_of(region.results[0], values)
        self._read(result)
        return result

    def _read(self, *values: Iterable[Buffer | None]) -> None:
        for buffer in buffers_in(*values):
            buffer.end = self.now

    def _write(self, node: Node, cell: Cell | None, handed_on: Value) -> Value:
        value = list(handed_on)
        for part, own in enumerate(node.types):
            if extent := self._assigned.get((node, part)):
                size = 0 if extent.allocation.use == "host" else extent.bytes
                value[part] = buffer = Buffer(own, size, cell, part, self.now, self.now)
                self.extents[buffer] = extent
        return value


def _handed_on(node: Node, operands: list[Value]) -> Value:
    return [operands[place.operand][place.part] if place.kind in ("view", "update") else None for place in node.places]


def _hand_over(extents: dict[Buffer, Extent]) -> None:
    """Ends each buffer where another is written over it, so that no byte is counted twice."""

    def offset(buffer: Buffer) -> int:
        return extents[buffer].offset

    tenants: dict[Allocation, list[Buffer]] = {}
    for buffer, extent in extents.items():
        if not extent.bytes:
            continue
        row = tenants.setdefault(extent.allocation, [])
        first = bisect.bisect_right(row, extent.offset, key=lambda other: offset(other) + other.bytes)
        last = bisect.bisect_left(row, extent.offset + extent.bytes, key=offset)
        for other in row[first:last]:
            if extents[other] == extent:  # One branch may write over an operand that the next still has.
                buffer.end = max(buffer.end, other.end)
            other.end = min(other.end, buffer.start - 1)
        row[first:last] = [buffer]

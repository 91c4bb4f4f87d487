"""When each buffer of a scheduled HLO computation is written, and when it is last read."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell
from jaxloupe.core.graph import WHOLE, Node, Operand, Port, Region


@dataclasses.dataclass(eq=False)
class Buffer:
    type: ArrayType
    bytes: int
    """On the device, so none if it is in the host's memory."""
    cell: Cell | None
    """What last wrote it. None for a parameter."""
    part: int
    """Which of that cell's arrays it is."""
    start: int
    end: int


Value = list[Buffer | None]
"""The buffer of each of its arrays. Constants are part of the program, and have none."""


class Peak(NamedTuple):
    """What takes one device's memory when most of it is in use."""

    arguments: list[tuple[str, Buffer]]
    """Under their names."""
    outputs: list[Buffer]
    temporaries: list[Buffer]


def buffers_in(*values: Iterable[Buffer | None]) -> Iterator[Buffer]:
    return filter(None, itertools.chain(*values))


def size_of(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def value_of(operand: Operand, values: Sequence[Value]) -> Value:
    assert isinstance(operand, Port)
    value = values[operand.node]
    return value if operand.result == WHOLE else [value[operand.result]]


def sizes_over_time(ends: Mapping[Buffer, int], last: int) -> list[int]:
    changes = [0] * (last + 2)
    for buffer, end in ends.items():
        changes[buffer.start] += buffer.bytes
        changes[end + 1] -= buffer.bytes
    return list(itertools.accumulate(changes))


class Lifetimes:
    """Times are positions in the region."""

    def __init__(self, region: Region, cells: Sequence[Cell]) -> None:
        self._region = region
        by_node = {cell.node: cell for cell in cells}
        self.buffers: list[Buffer] = []
        self.values: list[Value] = []
        for time, node in enumerate(region.nodes):
            operands = [value_of(operand, self.values) for operand in node.operands]
            if node.op not in ("get-tuple-element", "tuple"):
                for buffer in buffers_in(*operands):
                    buffer.end = time
            self.values.append(list(self._result(node, by_node.get(node), operands, time)))
        self.results = [value_of(result, self.values) for result in region.results]
        for buffer in buffers_in(*self.results):
            buffer.end = len(region.nodes)

    def _result(self, node: Node, cell: Cell | None, operands: list[Value], time: int) -> Iterator[Buffer | None]:
        for part, (own, place) in enumerate(zip(node.types, node.places, strict=False)):
            buffer = operands[place.operand][place.part] if place.kind in ("view", "update") else None
            if buffer and place.kind == "update":
                buffer.cell, buffer.part = buffer.cell and cell, part
            elif place.kind != "view" and node.kind != "constant":
                size = own.bytes if own.memory_space == "device" else 0
                buffer = Buffer(own, size, None if node.kind == "input" else cell, part, time, time)
                self.buffers.append(buffer)
            yield buffer

    def reusable_operand(self, time: int) -> Buffer | None:
        """The operand that an elementwise operation writes its result over, because nothing reads it again."""
        node, result = self._region.nodes[time], _sole(self.values[time])
        if result is None or result.start != time:
            return None
        for position, operand in enumerate(node.operands):
            value = _sole(value_of(operand, self.values))
            fits = value and value.cell and (value.end, value.bytes) == (time, result.bytes)
            if fits and _is_elementwise_in(node, position):
                return value
        return None


def _sole(value: Value) -> Buffer | None:
    return value[0] if len(value) == 1 else None


def _is_elementwise_in(node: Node, position: int) -> bool:
    if node.op != "fusion":
        return node.op in traits.ELEMENTWISE and node.op != "copy"
    region = node.bodies[0].region
    reached = {region.inputs[position]}
    for index, inner in enumerate(region.nodes):
        if any(isinstance(operand, Port) and operand.node in reached for operand in inner.operands):
            if inner.op not in traits.ELEMENTWISE - {"copy"} | {"tuple"}:
                return False
            reached.add(index)
    return True

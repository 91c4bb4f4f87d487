"""Following a value along the wires and calls between cells."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Source, Wire


def type_of(value: Source | Wire) -> ArrayType:
    return value.cell.node.types[value.result]


def results_of(wire: Wire, cell: Cell) -> Sequence[int]:
    """The results of `cell` that one of its wires surely goes into."""
    node = cell.node
    if node.bodies:
        return () if wire.returned_as is None else (wire.returned_as,)
    if len(node.types) == 1 or len(node.operands) <= 1:
        return range(len(node.types))
    return (wire.position,) if wire.position is not None and len(node.types) == len(node.operands) else ()


def source_behind(value: Source, ops: Collection[str]) -> Source:
    """Looks back through these operations, along their first operands."""
    while value.cell.node.op in ops and value.cell.wires:
        value = value.cell.wires[0].source
    return value

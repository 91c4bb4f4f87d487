"""Whether two sets of cells are the same code, and which cell of one is which of the other."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxloupe.core.cells import Cell
from jaxloupe.core.graph import Node
from jaxloupe.core.grouping import Numbered
from jaxloupe.core.origin import ModuleRef, Origin, Scope
from jaxloupe.draw.folding.names import called_name, without_numbers


class Form(NamedTuple):
    cells: list[Cell]
    """In an order that pairs them with those of any other form of the same `structure`."""
    structure: int
    """Equal for the same operations from the same lines, wired in the same way."""
    details: int
    """Equal if types, attributes and literals are the same too."""


class Likeness:
    """It does not go by the order of operations, which XLA does not keep."""

    def __init__(self, apart: Collection[Cell], loose: Collection[Cell]) -> None:
        """A cell of `apart` is only like another of them. Those of `loose` are no part of any form."""
        self._apart, self._loose = apart, loose
        self._number = Numbered()
        self._place = functools.cache(self._place_of)
        self._details = functools.cache(self._details_of)

    def with_bodies(self, cells: Iterable[Cell]) -> Iterator[Cell]:
        for cell in cells:
            if cell not in self._loose:
                for body in cell.bodies:
                    yield from self.with_bodies(body)
                yield cell

    def label(self, cell: Cell) -> int:
        """Equal for one operation of one line, whenever it runs."""
        node = cell.node
        is_fused = cell.caller is not None and cell.caller.node.op == "fusion"
        place = 0 if is_fused or not cell.count else self._place(cell.origin)
        name = called_name(node) if cell.count else ""
        return self._number((node.op, name, place, cell.is_wired_through, len(cell.bodies), cell in self._apart))

    def form(self, cells: list[Cell]) -> Form:
        """Of cells that come with their bodies, each after those that it uses."""
        marks: dict[Cell, int] = {}
        for cell in cells:
            marks[cell] = self._number((self.label(cell), *[marks.get(wire.cell) for wire in cell.wires]))
        ordered = sorted(cells, key=marks.__getitem__)
        positions: dict[Cell | None, int] = {cell: position for position, cell in enumerate(ordered)}
        structure, details = list[Hashable](), list[Hashable]()
        for cell in ordered:
            structure += marks[cell], positions.get(cell.caller)
            details.append(self._details(cell.node))
            for wire in cell.wires:
                if wire.cell in positions:
                    structure += positions[wire.cell], wire.result
                else:
                    details.append(self._operand(wire.cell, wire.result))
        return Form(ordered, self._number(tuple(structure)), self._number(tuple(details)))

    def _operand(self, cell: Cell, result: int) -> Hashable:
        if cell.is_literal:
            return self._details((cell.wires[0].cell if cell.wires else cell).node)
        types = cell.node.types
        return types[result].shown if 0 <= result < len(types) else None

    def _place_of(self, origin: Origin) -> int:
        steps = [
            step.class_name if type(step) is ModuleRef else without_numbers(step.name) if type(step) is Scope else step
            for step in origin.steps
        ]
        return self._number((origin.backward, *steps))

    def _details_of(self, node: Node) -> int:
        literals = [operand if isinstance(operand, str) else None for operand in node.operands]
        return self._number((node.shown_types, node.attributes, *literals))

"""Whether two sets of cells are the same code, and which cell of one is which of the other."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxloupe.core.cells import Cell
from jaxloupe.core.graph import Node
from jaxloupe.core.grouping import Numbered
from jaxloupe.core.origin import ModuleRef, Origin, Scope, Step
from jaxloupe.core.siblings import without_numbers
from jaxloupe.draw.folding.names import called_name


class Form(NamedTuple):
    cells: list[Cell]
    """In an order that pairs them with those of any other form of the same `structure`."""
    structure: int
    """Equal for the same operations from the same lines, wired in the same way."""
    details: int
    """Equal if types, attributes and literals are the same too."""


class Likeness:
    """Compares cells by their operations and wiring, and not by their order, which XLA does not keep.

    A cell in `apart` can only be like another cell in `apart`. Cells in `ignored` are left out of every comparison.
    """

    def __init__(self, apart: Collection[Cell], ignored: Collection[Cell]) -> None:
        self._apart, self._ignored = apart, ignored
        self._number = Numbered()
        self._place = functools.cache(self._place_of)
        self._details = functools.cache(self._details_of)

    def with_bodies(self, cells: Iterable[Cell]) -> Iterator[Cell]:
        """Yields each cell after the cells of its bodies."""
        for cell in cells:
            if cell not in self._ignored:
                for body in cell.bodies:
                    yield from self.with_bodies(body)
                yield cell

    def label(self, cell: Cell) -> int:
        """Returns a number that is equal for one operation of one line, whenever it runs."""
        node = cell.node
        is_fused = cell.caller is not None and cell.caller.node.op == "fusion"
        place = 0 if is_fused or not cell.count else self._place(cell.origin)
        name = called_name(node) if cell.count else ""
        return self._number((node.op, name, place, cell.is_wired_through, len(cell.bodies), cell in self._apart))

    def form(self, cells: list[Cell]) -> Form:
        """Returns the form of cells that are in topological order and include those of their bodies."""
        # A cell's mark stands for its label and for those of all the cells that lead to it.
        marks: dict[Cell, int] = {}
        for cell in cells:
            marks[cell] = self._number((self.label(cell), *[marks.get(wire.cell) for wire in cell.wires]))
        ordered = sorted(cells, key=marks.__getitem__)
        positions: dict[Cell | None, int] = {cell: position for position, cell in enumerate(ordered)}
        structure: list[Hashable] = []
        details: list[Hashable] = []
        for cell in ordered:
            structure += marks[cell], positions.get(cell.caller)
            details.append(self._details(cell.node))
            for wire in cell.wires:
                if wire.cell in positions:
                    structure += positions[wire.cell], wire.result
                else:
                    details.append(self._outside_operand(wire.cell, wire.result))
        return Form(ordered, self._number(tuple(structure)), self._number(tuple(details)))

    def _outside_operand(self, cell: Cell, result: int) -> Hashable:
        if cell.is_literal:
            return self._details((cell.wires[0].cell if cell.wires else cell).node)
        types = cell.node.types
        return types[result].shown if 0 <= result < len(types) else None

    def _place_of(self, origin: Origin) -> int:
        return self._number((origin.backward, *map(_without_instance, origin.steps)))

    def _details_of(self, node: Node) -> int:
        literals = [operand if isinstance(operand, str) else None for operand in node.operands]
        return self._number((node.shown_types, node.attributes, *literals))


def _without_instance(step: Step) -> Hashable:
    if type(step) is ModuleRef:
        return step.class_name
    return without_numbers(step.name) if type(step) is Scope else step

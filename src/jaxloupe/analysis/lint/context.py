"""What an operation was traced inside: its callers, their code, and JAX's transformations."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from jaxloupe.analysis.hoisted import hoisted_cells
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.frames import is_in_packages
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of


def call_of(cell: Cell) -> int | None:
    """The place at which code outside JAX called into it. Two calls on one line have equal frames, but not the same."""
    frames = cell.origin.frames
    return id(frames[-1]) if frames else None


def is_called_by_user(cell: Cell) -> bool:
    """Whether the user's code called into JAX for it, with no library between."""
    frames = cell.origin.frames
    return bool(frames) and frames[-1].is_user


def is_called_by(cell: Cell, *packages: str) -> bool:
    frames = cell.origin.frames
    return bool(frames) and is_in_packages(frames[-1].file, packages)


class Surroundings:
    """What is around each operation as the code was written, which transformations may have changed since."""

    def __init__(self, cells: Cells, capture: Capture) -> None:
        self._cells, self._capture = cells, capture

    @functools.cached_property
    def _hoisted(self) -> dict[Cell, Cell]:
        return hoisted_cells(self._cells, self._capture)

    def callers(self, cell: Cell) -> list[Cell]:
        """Innermost first, with the scan that `grad` has moved it out of."""
        if (scan := self._hoisted.get(cell)) is None:
            return list(callers_of(cell))
        outer = [scan, *callers_of(scan)]
        return [caller for caller in callers_of(cell) if caller not in outer] + outer

    def loops(self, cell: Cell) -> list[Cell]:
        """Outermost first."""
        return [caller for caller in reversed(self.callers(cell)) if caller.node.op in traits.LOOPS]

    def vmap_depth(self, cell: Cell) -> int:
        return sum(op == "vmap" for own in (cell, *self.callers(cell)) for op, _ in own.node.traced_in)

    def dissolved_calls(self, cell: Cell) -> Iterator[str]:
        """The calls that it was traced inside, and that a transformation has since taken it out of."""
        for own in (cell, *self.callers(cell)):
            ops = [op for op, _ in reversed(own.node.traced_in)]
            yield from ops[ops.index(own.node.op) + 1 :] if own.node.op in ops else ops

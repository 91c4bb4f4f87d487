"""What an operation was traced inside: its callers, their code, and JAX's transformations."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from jaxloupe.analysis.hoisted import hoisted_cells
from jaxloupe.call.frames import is_in_packages
from jaxloupe.capture.capture import Capture
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of


def jax_call_of(cell: Cell) -> int | None:
    """Returns an identifier of the call into JAX that made an operation, such as one call of `jnp.where`.

    It is the identity of a frame, since the frames of two calls on one line are equal.
    """
    frames = cell.origin.frames
    return id(frames[-1]) if frames else None


def is_called_by_user(cell: Cell) -> bool:
    """Returns whether the user's code called into JAX for this operation, with no library between."""
    frames = cell.origin.frames
    return bool(frames) and frames[-1].is_user


def is_called_by(cell: Cell, *packages: str) -> bool:
    """Returns whether one of these packages called into JAX for this operation."""
    frames = cell.origin.frames
    return bool(frames) and is_in_packages(frames[-1].file, packages)


class Surroundings:
    """Tells what is around each operation as the code was written, which transformations may have changed since."""

    def __init__(self, cells: Cells, capture: Capture) -> None:
        self._cells, self._capture = cells, capture

    @functools.cached_property
    def _hoisted(self) -> dict[Cell, Cell]:
        return hoisted_cells(self._cells, self._capture)

    def callers(self, cell: Cell) -> list[Cell]:
        """Returns the callers of a cell, innermost first, with any scan that `grad` has moved it out of."""
        scan = self._hoisted.get(cell)
        if scan is None:
            return list(callers_of(cell))
        outer = [scan, *callers_of(scan)]
        return [caller for caller in callers_of(cell) if caller not in outer] + outer

    def loops(self, cell: Cell) -> list[Cell]:
        """Returns the loops around a cell, innermost first."""
        return [caller for caller in self.callers(cell) if caller.node.op in traits.LOOPS]

    def vmap_depth(self, cell: Cell) -> int:
        """Returns the number of `vmap`s around a cell."""
        depth = 0
        for level in (cell, *self.callers(cell)):
            depth += sum(op == "vmap" for op, _ in level.node.traced_in)
        return depth

    def inlined_calls(self, cell: Cell) -> Iterator[str]:
        """Yields the calls that a cell was traced inside, and that a transformation has since taken it out of."""
        for level in (cell, *self.callers(cell)):
            ops = [op for op, _ in reversed(level.node.traced_in)]
            if level.node.op in ops:
                ops = ops[ops.index(level.node.op) + 1 :]
            yield from ops

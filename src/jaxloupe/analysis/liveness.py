"""Which cells a program's results and effects depend on. JAX drops the others when it lowers."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, Wire
from jaxloupe.core.graph import once
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import post_order

_NO_RESULT = -1


@once
def live_cells(cells: Cells) -> set[Cell]:
    """Returns the cells that are not dead code. A plain call is always live: only what is inside it can be dead."""
    live: set[Cell] = set()
    # Of a loop or a branch, each result is live or dead by itself. These are the wires of those not yet read.
    unfollowed: dict[Cell, dict[int | None, list[Wire]]] = {}
    pending = [(cell, _NO_RESULT) for cell in cells.all if _is_observed(cell)]
    while pending:
        cell, result = pending.pop()
        if cell not in live:
            live.add(cell)
            if cell.node.op in traits.TRIMMED:
                unfollowed[cell] = _wires_by_result(cell)
                needed = unfollowed[cell].pop(None, [])
            else:
                needed = cell.wires
            pending += [(wire.cell, wire.result) for wire in needed]
            if cell.carried_from is not None and cell.caller is not None:
                pending.append((cell.caller, cell.carried_from))
        if cell in unfollowed:
            pending += [(wire.cell, wire.result) for wire in unfollowed[cell].pop(result, [])]
    for cell in reversed(cells.all):  # Callers come first.
        if cell.is_wired_through and (cell.caller is None or cell.caller in live):
            live.add(cell)
    return live


def _is_observed(cell: Cell) -> bool:
    return cell.node.kind == "output" or (cell.node.has_effects and not cell.is_wired_through)


def _wires_by_result(cell: Cell) -> dict[int | None, list[Wire]]:
    """Returns the wires that each result needs, and under None those that all of them need."""
    wires = list(cell.wires)
    for body in cell.bodies:
        # A carry needs its first value too, since a loop may make no trip.
        wires += [Wire(inner, 0, None, inner.carried_from) for inner in body if inner.carried_from is not None]
    return grouped(wires, lambda wire: wire.returned_as)


def with_all_they_read(readers: Iterable[Cell], follows: Callable[[Wire], bool] = lambda wire: True) -> set[Cell]:
    """Returns the readers and every cell that they depend on, through the wires that `follows` accepts."""
    return set(post_order(readers, lambda cell: [wire.cell for wire in cell.wires if follows(wire)]))

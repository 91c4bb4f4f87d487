"""Which cells a program's results and effects depend on. JAX drops the others when it lowers."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, Wire
from jaxloupe.core.graph import once
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import post_order


def _is_observed(cell: Cell) -> bool:
    return cell.node.kind == "output" or (cell.node.has_effects and not cell.is_wired_through)


def _needs_by_result(cell: Cell) -> dict[int | None, list[Wire]]:
    """Under None is what all results need. A carry needs its first value too, as a loop may make no trip."""
    carries = (inner for body in cell.bodies for inner in body if inner.carried_from is not None)
    wires = (*cell.wires, *(Wire(carry, 0, None, carry.carried_from) for carry in carries))
    return grouped(wires, lambda wire: wire.returned_as)


@once
def live_cells(cells: Cells) -> set[Cell]:
    """A plain call is always live: only what is inside it can be dead."""
    live: set[Cell] = set()
    unread: dict[Cell, dict[int | None, list[Wire]]] = {}
    pending = [(cell, -1) for cell in cells.all if _is_observed(cell)]
    while pending:
        cell, result = pending.pop()
        if cell not in live:
            live.add(cell)
            if cell.node.op in traits.TRIMMED:
                unread[cell] = _needs_by_result(cell)
            pending += [wire[:2] for wire in (unread[cell].pop(None, ()) if cell in unread else cell.wires)]
            if cell.carried_from is not None and cell.caller is not None:
                pending.append((cell.caller, cell.carried_from))
        if cell in unread:
            pending += [wire[:2] for wire in unread[cell].pop(result, ())]
    for cell in reversed(cells.all):
        if cell.is_wired_through and (cell.caller is None or cell.caller in live):
            live.add(cell)
    return live


def with_all_they_read(readers: Iterable[Cell], follows: Callable[[Wire], bool] = lambda wire: True) -> set[Cell]:
    return set(post_order(readers, lambda cell: [wire.cell for wire in cell.wires if follows(wire)]))

"""Where `vmap` runs a branch or a trip for examples that then throw its result away."""

from __future__ import annotations

from collections.abc import Iterable

from jaxloupe.core.cells import Cell, Cells, callers_of
from jaxloupe.core.graph import Node


def in_idle_lanes(markers: Iterable[Cell], cells: Cells) -> list[Cell]:
    # What is left of a `cond` with a batched index is its branches' operations, and a `select_n` for each result.
    selects = (cell.node for cell in cells.all if cell.node.op == "select_n")
    dissolved = {call for node in selects for call in node.traced_in if call[0] == "cond"}

    def is_idling(cell: Cell) -> bool:
        return _has_batched_test(cell.node) or not dissolved.isdisjoint(cell.node.traced_in)

    batched = (cell for cell in markers if cell.node.params["batch_axes"])
    return [cell for cell in batched if any(map(is_idling, (cell, *callers_of(cell))))]


def _has_batched_test(node: Node) -> bool:
    test = node.bodies[0].region if node.op == "while" else None
    return test is not None and any(own.shape for own in test.type_of(test.results[0]))

"""Finding where `vmap` runs a branch or a trip for examples that then throw its result away."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jaxloupe.core.cells import Cell, Cells, callers_of
from jaxloupe.core.graph import Node


def in_idle_lanes(markers: Iterable[Cell], cells: Cells) -> list[Cell]:
    """Returns the markers whose arrays include such examples."""
    # What is left of a `cond` with a batched index is its branches' operations, and a `select_n` for each result.
    batched_conds: set[tuple[Any, ...]] = set()
    for cell in cells.all:
        if cell.node.op == "select_n":
            batched_conds.update(call for call in cell.node.traced_in if call[0] == "cond")

    def has_idle_lanes(cell: Cell) -> bool:
        return _is_batched_while(cell.node) or not batched_conds.isdisjoint(cell.node.traced_in)

    batched = (marker for marker in markers if marker.node.params["batch_axes"])
    return [marker for marker in batched if any(map(has_idle_lanes, (marker, *callers_of(marker))))]


def _is_batched_while(node: Node) -> bool:
    if node.op != "while":
        return False
    condition = node.bodies[0].region
    return any(array_type.shape for array_type in condition.type_of(condition.results[0]))

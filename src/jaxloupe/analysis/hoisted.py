"""The operations that `grad` has moved out of a scan, because every trip computes the same."""

from __future__ import annotations

from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import Cell, Cells


def hoisted_cells(cells: Cells, capture: Capture) -> dict[Cell, Cell]:
    """Maps each hoisted operation, and each cell inside one, to the scan that it was written in."""
    hoisted_keys = capture.origins.lost_name_stacks
    if not hoisted_keys:
        return {}
    scan_of: dict[Cell, Cell] = {}
    # JAX puts them just before their scan. So we go backwards, and remember the next scan in each body.
    next_scan: dict[Cell | None, Cell] = {}
    for cell in reversed(cells.all):
        is_hoisted = cell.node.key in hoisted_keys
        if is_hoisted and cell.caller in next_scan:
            scan_of[cell] = next_scan[cell.caller]
        elif cell.caller in scan_of:
            scan_of[cell] = scan_of[cell.caller]
        if cell.node.op == "scan" and not cell.origin.backward and not is_hoisted:
            next_scan[cell.caller] = cell
    return scan_of

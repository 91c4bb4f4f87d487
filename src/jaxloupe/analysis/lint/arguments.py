"""`unused-argument`: an array that is passed in and has no bearing on the result."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from jaxloupe.analysis.liveness import live_cells
from jaxloupe.capture.capture import Capture, definition_line
from jaxloupe.core.array_type import bytes_of
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.origin import Path
from jaxloupe.core.units import bytes_text, first_few

_MAX_NAMED = 5


def unused_arguments(cells: Cells, capture: Capture) -> Iterator[tuple[str, str]]:
    inputs = cells.inputs
    paths = dict(zip(reversed(inputs), reversed(capture.input_paths), strict=False))
    if any(cell.origin.backward for cell in cells.all):
        # A gradient need not depend on all that the function's value does.
        used = {cell for cell in inputs if cell.users}
    else:
        used = live_cells(cells)
    in_use = {path[:depth] for cell, path in paths.items() if cell in used for depth in range(1, len(path) + 1)}

    unused: dict[str, Counter[str]] = {}
    for cell in inputs:
        if cell in paths and cell not in used and not _may_idle(cell, path := paths[cell], capture):
            part = next(path[:depth] for depth in range(1, len(path) + 1) if path[:depth] not in in_use)
            unused.setdefault(path[0], Counter())["".join(part)] += bytes_of(cell.node.types)

    for parts in sorted(unused.values(), key=lambda parts: -parts.total()):
        names = first_few((name for name, _ in parts.most_common()), _MAX_NAMED)
        yield (
            definition_line(capture),
            f"No result depends on the values of {names} ({bytes_text(parts.total())})."
            " Use them, or leave them out of the call.",
        )


def _may_idle(cell: Cell, path: Path, capture: Capture) -> bool:
    """Models carry keys, counters and statistics that only some calls need."""
    if any(re.match(r"[.\[']*_(?!_)", step) for step in path) or path in capture.state_paths:
        return True
    shape = cell.node.types[0]
    return len(path) > 1 and (shape.dtype.startswith("key") or (shape.dtype[:1] in "iu" and shape.size <= 2))

"""Lint findings and the edits of a diff, as entries of the explorer's lists."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from jaxloupe.analysis.diff.edits import Change
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.analysis.lint.report import find_mistakes
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import Cell, Cells, cells_of
from jaxloupe.core.figures import cells_by
from jaxloupe.core.graph import Region
from jaxloupe.draw.explorer.answers import Remark

MAX_CONSTANT_BYTES = 1_000_000


def finding_remarks(capture: Capture, main: Region, cells: Cells) -> list[Remark]:
    """Returns a remark for each finding in the Jaxpr `main`. Each leads to some of `cells`, the stage that is drawn."""

    @functools.cache
    def operations_by_line(inclusive: bool) -> Mapping[str, Sequence[Cell]]:
        return cells_by("line", [cell for cell in cells.all if cell.count], inclusive=inclusive)

    def drawn_cells(mistake: Mistake) -> Sequence[Cell]:
        if mistake.arguments:
            # Another stage knows its inputs by name, and not every name can be split back into the same steps.
            names = {"".join(path) for path in mistake.arguments}
            return [cell for cell in cells.inputs if cell.node.name in names]
        if cells is cells_of(main):
            return mistake.cells
        # Another stage has other operations, but the same lines.
        return operations_by_line(False).get(mistake.line) or operations_by_line(True).get(mistake.line, [])

    mistakes = find_mistakes(capture, main, MAX_CONSTANT_BYTES)
    return [Remark(mistake.rule, mistake.line, mistake.message(), drawn_cells(mistake)) for mistake in mistakes]


def edit_remarks(edits: Mapping[Cell, Sequence[Change]]) -> Iterator[Remark]:
    """Yields a remark for each edit. A removed operation is shown at the cell that came after it."""
    for cell, changes in edits.items():
        place = " · ".join(filter(None, [cell.origin.module, str(cell.origin.line or cell.node.name)]))
        for change in changes:
            where = f"before {place}" if change.kind == "removed" else place
            yield Remark(f"{change.kind} {change.term.op}", where, change.in_words("→"), [cell], change.kind)

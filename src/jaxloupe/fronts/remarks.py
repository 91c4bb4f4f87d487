"""Lint findings and the edits of a diff, as entries of the explorer's lists."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from jaxloupe.analysis.diff.edits import Change
from jaxloupe.analysis.lint.report import lint_table
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.figures import cells_by
from jaxloupe.core.graph import Region
from jaxloupe.draw.explorer.answers import Remark

MAX_CONSTANT_BYTES = 1_000_000


def finding_remarks(capture: Capture, main: Region, cells: Cells) -> list[Remark]:
    findings = lint_table(capture, main, MAX_CONSTANT_BYTES)
    work = [cell for cell in cells.all if cell.count] if findings else []
    on_line, through_line = cells_by("line", work), functools.cache(lambda: cells_by("line", work, inclusive=True))
    remarks = []
    for found in findings:
        places = on_line.get(found.line) or through_line().get(found.line, [])
        if found.rule in ("unused-argument", "missed-donation"):
            names = {word.strip("`,.():") for word in found.message.split()} - {""}
            places = [cell for cell in cells.inputs if names.intersection(_starts(cell.node.name))]
        remarks.append(Remark(found.rule, found.line, found.message, places))
    return remarks


def _starts(path: str) -> Iterator[str]:
    return (path[: found.start()] for found in re.finditer(r"[.\[]|$", path))


def edit_remarks(edits: Mapping[Cell, Sequence[Change]]) -> Iterator[Remark]:
    for cell, changes in edits.items():
        place = " · ".join(filter(None, [cell.origin.module, str(cell.origin.line or cell.node.name)]))
        for change in changes:
            where = f"before {place}" if change.kind == "removed" else place
            yield Remark(
                f"{change.kind} {change.term.op}", where, change.detail.replace(" -> ", " → "), [cell], change.kind
            )

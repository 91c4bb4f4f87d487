"""Edits as a table, and as marks on a picture."""

from __future__ import annotations

import dataclasses

from jaxloupe.analysis.diff.edits import Change, Kind, changes_between
from jaxloupe.analysis.diff.flatten import terms_of
from jaxloupe.analysis.diff.terms import Occurrence, Term, fingerprint_of
from jaxloupe.capture.capture import Capture, definition_line
from jaxloupe.core.cells import Cell, cells_of
from jaxloupe.core.origin import NOWHERE, Origin
from jaxloupe.core.table import Table
from jaxloupe.stages.stages import Stages


@dataclasses.dataclass(frozen=True)
class Edit:
    kind: Kind
    op: str
    line: str
    detail: str


def fingerprint(stages: Stages) -> str:
    return fingerprint_of(stages.kept(terms_of))


def edit_table(old: Stages, new: Stages) -> Table[Edit]:
    rows = []
    for kind, term, detail, _ in changes_between(old.kept(terms_of), new.kept(terms_of)):
        capture = (old if kind == "removed" else new).capture
        rows.append(Edit(kind, term.op, str(origin_at(capture, term.site).line or definition_line(capture)), detail))
    return Table(Edit, rows)


def origin_at(capture: Capture, site: Occurrence | None) -> Origin:
    if site is None:
        return NOWHERE
    return capture.origins.of(site.eqn, site.caller is not None).within(origin_at(capture, site.caller))


def _drawn(cell: Cell) -> Cell:
    """An open call is only a frame, so its mark goes on its last operation."""
    while cell.is_wired_through:
        cell = next(inner for inner in reversed(cell.bodies[0]) if inner.count)
    return cell


class EditMarks:
    """The edits at the cells of the new program. What was removed is noted on the node that used it."""

    def __init__(self, old: Stages, new: Stages) -> None:
        cells = cells_of(new.graph("jaxpr"))
        self._top, self._ends = cells.top, {"input": cells.inputs, "output": cells.outputs}
        self._by_key: dict[Cell | None, dict[object, Cell]] = {}
        self.marks: dict[Cell, list[Change]] = {}
        for change in changes_between(old.kept(terms_of), new.kept(terms_of)):
            if cell := self._cell_of(change.near if change.kind == "removed" else change.term):
                self.marks.setdefault(_drawn(cell), []).append(change)

    def _cell_of(self, term: Term | None) -> Cell | None:
        if term is None:  # Nothing used it.
            return self._top[-1] if self._top else None
        return self._cell_at(term.site) if term.site else self._ends[term.op][int(term.params["position"])]

    def _cell_at(self, site: Occurrence | None) -> Cell | None:
        if site is None:
            return None
        caller = self._cell_at(site.caller)
        if caller not in self._by_key:
            cells = self._top if caller is None else [cell for body in caller.bodies for cell in body]
            self._by_key[caller] = {cell.node.key: cell for cell in cells}
        return self._by_key[caller].get(id(site.eqn), caller)

"""The table of `Program.summary` and `Profile.summary`."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxloupe.analysis.cost.nodes import Cost
from jaxloupe.analysis.residuals import saved_arrays
from jaxloupe.analysis.summary.folding import folded, rows_that_fit, rows_to_depth
from jaxloupe.analysis.summary.parameters import COMPUTED, ParameterCounts
from jaxloupe.analysis.summary.tree import CallTree
from jaxloupe.analysis.timing.report import UNEXPLAINED
from jaxloupe.analysis.timing.times import Times
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.table import Table
from jaxloupe.core.units import bytes_text, count_text, seconds_text

_LINES, _WIDTH = 30, 120
_NO_LAYERS = "Parameters are counted in Equinox, NNX and Linen modules, and the program calls none."
_SAVED_MODULE = "A saved module does not tell its layers, its parameters or what it saves for the backward pass."


def _amount(title: str, unit: Any, field: str) -> TableColumn:
    return TableColumn(title, unit, lambda row: getattr(row, field) or None, has_bar=True)


_COLUMNS = [
    TableColumn("name", read=lambda row: "  " * row.depth + row.name + (f" ×{row.repeats}" if row.repeats > 1 else "")),
    TableColumn("class", read="kind"),
    TableColumn("output"),
    _amount("params", count_text, "parameters"),
    _amount("fwd FLOPs", count_text, "flops"),
    _amount("bwd FLOPs", count_text, "backward_flops"),
    _amount("saved", bytes_text, "saved_bytes"),
]


@dataclasses.dataclass(frozen=True)
class SummaryRow:
    name: str
    kind: str
    depth: int
    repeats: int
    output: str
    parameters: int
    flops: int
    backward_flops: int
    saved_bytes: int

    _look: ClassVar = Look(_COLUMNS, first_is_total=True, width=_WIDTH)


@dataclasses.dataclass(frozen=True)
class TimedSummaryRow(SummaryRow):
    seconds: float
    backward_seconds: float

    _look: ClassVar = Look(
        [*_COLUMNS, TableColumn("time", seconds_text, lambda row: row.seconds or None, has_share=True)],
        first_is_total=True,
        width=_WIDTH,
    )


def summary_table(
    tree: CallTree, costs: Mapping[Cell, Cost], capture: Capture | None, depth: int | None, times: Times | None = None
) -> Table[Any]:
    """A saved module has no `capture`."""
    if depth is not None and (not isinstance(depth, int) or isinstance(depth, bool)):
        raise TypeError(f"depth is a number of levels, or None for as many as fit a screen, not {depth!r}.")
    if depth is not None and depth < 0:
        raise ValueError(f"depth is a number of levels below the total, so it cannot be {depth}.")
    cells = tree.cells
    _add_flops(tree, cells, costs)
    parameters = ParameterCounts(capture, cells, tree.root) if capture else None
    if parameters:
        for branch, count in parameters.counts():
            branch.figures["parameters"] += count
        for array in saved_arrays(cells) or ():
            branch = tree.root.child(array.apart) if array.apart else tree.branch_of(array.maker)
            branch.figures["saved_bytes"] += array.bytes
    if times:
        _add_times(tree, times)
    root = folded(tree.root, parameters.stacked if parameters else lambda branch: 1)

    doubts = sorted(set().union(*(cost.doubts for cost in costs.values())))
    notes = [f"FLOPs are not exact: {'; '.join(doubts)}."] if doubts else []
    if not root.figures["parameters"] and not any(branch.kind for branch in tree.root.children.values()):
        notes.append(_NO_LAYERS if capture else _SAVED_MODULE)
    notes += [COMPUTED] if parameters and not parameters.is_exact else []
    notes = [textwrap.shorten(note, _WIDTH, placeholder=" ...") for note in (*notes, *(times.notes if times else ()))]
    row_type = TimedSummaryRow if times else SummaryRow
    amounts = [field.name for field in dataclasses.fields(row_type)][5:]
    shown = rows_that_fit(root, _LINES - 1 - len(notes)) if depth is None else rows_to_depth(root, depth)
    rows = (
        row_type(layer.name, layer.kind, level, layer.repeats, layer.output, *(layer.figures[n] for n in amounts))
        for layer, level in shown
    )
    return Table(row_type, rows, note="\n".join(notes))


def _add_flops(tree: CallTree, cells: Cells, costs: Mapping[Cell, Cost]) -> None:
    for_gradient: set[Cell] = set()
    for cell in reversed(cells.all):
        if cell.origin.backward or (cell.users and all(user in for_gradient for user in cell.users)):
            for_gradient.add(cell)
    for cell, cost in costs.items():
        if cost.flops:
            figures = tree.branch_of(cell).figures
            figures["backward_flops" if cell.origin.backward else "flops"] += cost.flops
            figures["primal_flops"] += cost.flops * (cell not in for_gradient)


def _add_times(tree: CallTree, times: Times) -> None:
    for cell, spent in times.spent.items():
        figures: Any = tree.nearest_branch(cell.origin).figures
        figures["seconds"] += spent.seconds
        figures["backward_seconds"] += spent.seconds * cell.origin.backward
    tree.root.child(UNEXPLAINED).figures["seconds"] = times.unexplained  # type: ignore[assignment]

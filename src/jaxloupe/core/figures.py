"""The one aggregator: from a figure on each cell to rows by line, function, module or primitive."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple, TypeVar, get_args

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Frame, Origin
from jaxloupe.core.table import Row, Table
from jaxloupe.core.text import check_choice

T = TypeVar("T")
By = Literal["line", "function", "module", "primitive"]

_BORROWED = "Some products that XLA merged with a transposition have its line and layer, which may not be their own."


@dataclasses.dataclass(frozen=True)
class Total:
    name: str
    amount: float
    backward: float
    """The part of `amount` that is in the backward pass."""
    exact: bool


@dataclasses.dataclass(frozen=True)
class Figures:
    """What an analysis finds. Tables take its `rows`, and pictures its `total` of each box."""

    unit: str
    cells: Collection[Cell]
    amount: Callable[[Cell], float]
    """A cell's own, without what is inside it. It is zero for any other cell than these."""
    doubts: Callable[[Cell], Collection[str]] = lambda cell: ()
    """Why that is not exact."""
    text: Callable[[float], str] | None = None
    """Writes an amount with its unit, if it is not a count."""

    def total(self, cells: Iterable[Cell]) -> float:
        return sum(map(self.amount, cells))

    def is_exact(self, cells: Iterable[Cell]) -> bool:
        return not any(map(self.doubts, cells))

    def rows(self, by: By, *, inclusive: bool = False) -> list[Total]:
        """The largest first."""
        rows = [
            Total(name, self.total(own), self.total(cell for cell in own if cell.origin.backward), self.is_exact(own))
            for name, own in cells_by(by, self.cells, inclusive=inclusive).items()
        ]
        return sorted(rows, key=lambda row: -row.amount)


class _Name(NamedTuple):
    short: str
    file: str = ""
    owner: str = ""


def check_by(by: By) -> None:
    check_choice("grouping", by, get_args(By))


def cells_by(
    by: By | Callable[[Cell], str], cells: Iterable[Cell], *, inclusive: bool = False
) -> dict[str, list[Cell]]:
    """The cells under the names of their rows.

    A cell is in the row of its innermost line, function or module. With `inclusive` it is also in those around that.
    """
    rows: dict[_Name, list[Cell]] = {}
    known: dict[Origin | str, list[list[Cell]]] = {}
    for cell in cells:
        key = by(cell) if callable(by) else cell.node.op if by == "primitive" else cell.origin
        if key not in known:
            names = [_Name(key)] if isinstance(key, str) else _names(by, key, inclusive)
            known[key] = [rows.setdefault(name, []) for name in dict.fromkeys(names)]
        for row in known[key]:
            row.append(cell)
    uses = Counter(name.short for name in rows)
    named: dict[str, list[Cell]] = {}
    for name, members in rows.items():
        named.setdefault(name.short if uses[name.short] == 1 else _told_apart(name), []).extend(members)
    return named


def items_by(by: By, items: Iterable[T], cell_of: Callable[[T], Cell]) -> dict[str, list[T]]:
    """Likewise, for things that are each charged to a cell, such as arrays."""
    held = grouped(items, cell_of)
    return {name: [item for cell in cells for item in held[cell]] for name, cells in cells_by(by, held).items()}


def with_borrowed_origins_noted(table: Table[Row], cells: Iterable[Cell]) -> Table[Row]:
    """The rows may well be right, so plain text stays as it was released."""
    table._aside = _BORROWED * any(cell.node.has_borrowed_origin for cell in cells)
    return table


def _names(by: object, origin: Origin, inclusive: bool) -> list[_Name]:
    around = slice(None) if inclusive else slice(-1, None)
    if by == "module":
        names = [_Name(step.path) for step in origin.modules[around]]
    else:
        names = [_Name(str(own), own.file) if by == "line" else _function(own) for own in origin.own_frames[around]]
    return names or [_Name(f"(no {by})")]


def function_name(line: Frame) -> str:
    return _function(line).short


def _function(line: Frame) -> _Name:
    # Before Python 3.12 a comprehension is a function of its own.
    function = line.function
    while function.endswith(("comp>", "<genexpr>")) and "." in function:
        function = function.rpartition(".")[0].removesuffix(".<locals>")
    return _Name(function.rpartition("<locals>.")[2], line.file, f"{line.file_label}:{function}")


def _told_apart(name: _Name) -> str:
    """Two files may both be `model.py`, and two functions `body`."""
    folder = os.path.basename(os.path.dirname(name.file))
    return "/".join(filter(None, [folder, name.owner.replace("<locals>.", "") or name.short]))

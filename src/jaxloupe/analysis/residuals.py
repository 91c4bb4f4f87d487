"""What the forward pass keeps for the backward pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from jaxloupe.analysis.liveness import live_cells, with_all_they_read
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Cells, Source, callers_of
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.figures import By, items_by
from jaxloupe.core.graph import once
from jaxloupe.core.grouping import grouped
from jaxloupe.core.table import Table
from jaxloupe.core.units import bytes_text

NO_BACKWARD_PASS = "This program has no backward pass. Trace its gradient, as in `trace(jax.grad(loss), ...)`."
_GIVEN = {"input": "(arguments)", "constant": "(constants)"}
_ZEROS = "(zeros that jit drops)"
_FILLERS = {"broadcast_in_dim": 1, "empty": 2, "empty2": 2}


@dataclasses.dataclass(frozen=True)
class Residual:
    name: str
    bytes: int
    largest: str

    _look: ClassVar = Look(
        [TableColumn("name"), TableColumn("bytes", bytes_text, sums=True, has_share=True), TableColumn("largest")]
    )


class Saved(NamedTuple):
    maker: Cell
    type: ArrayType
    bytes: int
    apart: str | None
    """The name of its row, if it is charged to no line."""


@once
def saved_arrays(cells: Cells) -> list[Saved] | None:
    """None if there is no backward pass. Of nested gradients, the outermost counts."""
    levels = grouped((c for c in cells.all if c.origin.backward), lambda cell: cell.origin.passes.index("transpose"))
    saved, live, read = list[Saved](), live_cells(cells) if levels else set(), set[Cell]()
    for level in sorted(levels):
        if read.isdisjoint(levels[level]):  # Or it is in the forward pass of an outer gradient.
            saved += _saved_at(level, cells, live)
            read |= with_all_they_read(levels[level]) if len(levels) > 1 else set()
    return saved if levels else None


def _saved_at(level: int, cells: Cells, live: set[Cell]) -> list[Saved]:
    """For the gradients that are inside this many forward derivatives."""

    def pass_of(cell: Cell | None) -> str:
        if cell is not None and cell.node.kind == "constant":  # It borrows the origin of what uses it.
            cell = cell.caller
        return "".join(cell.origin.passes[level : level + 1]) if cell else ""

    def is_of_forward_pass(cell: Cell) -> bool:
        """A cotangent that the caller computes or passes in is not."""
        return "jvp" in (pass_of(cell), *map(pass_of, cell.users))

    readers = (cell for cell in cells.all if cell in live and pass_of(cell) == "transpose")
    read = dict.fromkeys(wire.source for cell in readers for wire in cell.wires)
    is_kept = {cell: pass_of(cell) != "transpose" and is_of_forward_pass(cell) for cell in {cell for cell, _ in read}}
    saved = [_saved(source) for source in read if is_kept[source.cell]]
    # The derivative of `where` or `relu` saves zeros that its transpose makes anew.
    taken = {wire[:2] for cell in cells.all if cell in live or pass_of(cell) != "transpose" for wire in cell.wires}
    loops = {cell.origin.steps for cell in cells.all if cell.node.op in traits.CONTROL_FLOW}
    for cell in cells.all:
        is_own = cell.bodies or cell.origin.steps not in loops  # A loop makes zeros too, for a tangent.
        if cell.count and is_own and not cell.is_wired_through and pass_of(cell) == "jvp":
            unread = (Source(cell, i) for i in range(len(cell.node.types)) if (cell, i) not in taken)
            saved += [_saved(source)._replace(apart=_ZEROS) for source in unread if _is_zeros(source)]
    return [array for array in saved if array.bytes]


def _saved(source: Source) -> Saved:
    maker, own = _maker(source), source.cell.node.types[source.result]
    return Saved(maker, own, own.bytes * _devices(source.cell), _GIVEN.get(maker.node.kind))


def _is_zeros(source: Source) -> bool:
    cell = _maker(source)
    while cell.wires and cell.node.op in traits.REARRANGING | traits.MARKERS:
        cell = _maker(cell.wires[0].source)
    return cell.node.op == "broadcast_in_dim" and cell.node.operands in (("0.0",), ("0",), ("0j",))


def _maker(source: Source) -> Cell:
    """The operation that computes it, inside the loop that stacks it or outside the loop that it is passed to."""
    while source.cell.node.kind == "input" and source.cell.wires:
        source = source.cell.wires[0].source
    cell, result, tried = source.cell, source.result, set[Source]()
    while True:
        inside = [wire.source for wire in cell.wires if wire.returned_as == result]
        # A branch fills in zeros for what another one saves.
        inner = min(inside, key=lambda found: _FILLERS.get(found.cell.node.op, 0), default=None)
        if inner is None or inner in tried:
            return cell
        tried.add(inner)
        if inner.cell.node.kind == "operation":
            cell, result = inner
        elif inner.cell.carried_from is not None:  # It is what the trip before returned.
            result = inner.cell.carried_from
        else:
            return cell


def _devices(cell: Cell) -> int:
    return math.prod(caller.node.bodies[0].runs for caller in callers_of(cell) if caller.node.op == "shard_map")


def residual_table(saved: Sequence[Saved] | None, by: By) -> Table[Residual]:
    if saved is None:
        return Table(Residual, (), note=NO_BACKWARD_PASS)
    given = grouped(saved, lambda array: array.apart or "")
    named = items_by(by, given.pop("", []), lambda array: array.maker)
    rows = [
        Residual(name, sum(array.bytes for array in own), max(own, key=lambda array: array.bytes).type.text)
        for name, own in (named | given).items()
    ]
    on_host = sum(array.bytes for array in saved if array.type.memory_space == "host")
    note = f"Of this, {bytes_text(on_host)} is kept in the host's memory." if on_host else ""
    return Table(Residual, sorted(rows, key=lambda row: -row.bytes), note=note)

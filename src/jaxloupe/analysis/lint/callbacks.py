"""`callback-in-loop`: a call into Python on each trip of a compiled loop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import is_called_by_user
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallbackInLoop(Mistake):
    rule = "callback-in-loop"

    op: str
    loop_op: str
    trips: int | None
    """The trips of all loops around it together, if they are known."""

    def message(self) -> str:
        trips = "each trip" if self.trips is None else f"each of {self.trips:,} trips"
        return (
            f"{self.op} inside a {self.loop_op} can call back into Python on {trips}."
            " Return the values from the loop, and make one call after it."
        )


def callbacks_in_loops(cells: Cells) -> Iterator[CallbackInLoop]:
    for cell in cells.all:
        if cell.node.op not in traits.CALLBACKS:
            continue
        loops = [caller.node for caller in callers_of(cell) if caller.node.op in traits.LOOPS]
        if not loops or _is_library_check(cell):
            continue
        bodies = [loop.bodies[-1] for loop in loops]
        trips = None if any(body.doubt for body in bodies) else math.prod(body.runs for body in bodies)
        yield CallbackInLoop(
            line=cell.origin.line_text, cells=(cell,), op=cell.node.op, loop_op=loops[0].op, trips=trips
        )


def _is_library_check(callback: Cell) -> bool:
    """Returns whether it is a library's callback under a cond, which like `eqx.error_if` runs only on an error."""
    is_from_library = bool(callback.origin.frames) and not is_called_by_user(callback)
    return is_from_library and any(caller.node.op == "cond" for caller in callers_of(callback))

"""`callback-in-loop`: a call into Python on each trip of a compiled loop."""

from __future__ import annotations

import math
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import call_of, is_called_by_user
from jaxloupe.core import traits
from jaxloupe.core.cells import Cells, callers_of


def callbacks_in_loops(cells: Cells) -> Iterator[tuple[str, str]]:
    for cell in cells.all:
        if cell.node.op not in traits.CALLBACKS:
            continue
        callers = [caller.node for caller in callers_of(cell)]
        loops = [node for node in callers if node.op in traits.LOOPS]
        # A library's callback under a cond, such as that of `eqx.error_if`, runs only when something is wrong.
        is_check = call_of(cell) and not is_called_by_user(cell) and any(node.op == "cond" for node in callers)
        if not loops or is_check:
            continue
        bodies = [loop.bodies[-1] for loop in loops]
        trips = "each trip" if any(b.doubt for b in bodies) else f"each of {math.prod(b.runs for b in bodies):,} trips"
        yield (
            cell.origin.line_text,
            f"{cell.node.op} inside a {loops[0].op} can call back into Python on {trips}."
            " Return the values from the loop, and make one call after it.",
        )

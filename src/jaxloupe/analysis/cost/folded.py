"""The operations that lowering folds away: `x * 1`, `x + 0`, and arithmetic on arrays that hold one known number.

The gradient of a sum starts with such arrays, so small programs are full of them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "add_any": operator.add,
    "broadcast_in_dim": float,
    "convert_element_type": float,
    "div": lambda a, b: a / b if b else math.nan,
    "mul": operator.mul,
    "neg": operator.neg,
    "reshape": float,
    "sub": operator.sub,
}
# For the left and the right operand: the value with which the result is the other operand. NaN equals nothing.
_NEUTRAL_OPERANDS = {"add": (0, 0), "add_any": (0, 0), "mul": (1, 1), "sub": (math.nan, 0)}


def folded_cells(cells: Cells) -> set[Cell]:
    """Returns the operations that lowering drops: arithmetic on literals, and the likes of `x * 1` and `x + 0`."""
    # The number that fills each result that is known when lowering. NaN is one that we do not work out.
    fill_values: dict[Cell, float] = {}
    folded = set()
    for cell in cells.all:
        op = cell.node.op
        if op not in _ARITHMETIC and op not in traits.ONE_STEP_EACH:
            continue
        operands = [literal_of(cell, position) for position in range(len(cell.node.operands))]
        for wire in cell.wires:
            is_known = wire.cell in fill_values and _enclosing_jit(wire.cell) is _enclosing_jit(cell)
            operands[wire.position or 0] = fill_values[wire.cell] if is_known else None
        if None not in operands:
            can_evaluate = op in _ARITHMETIC and (len(operands) == 1 or op in traits.ONE_STEP_EACH)
            fill_values[cell] = _ARITHMETIC[op](*operands) if can_evaluate else math.nan
            folded.add(cell)
        elif any(map(operator.eq, operands, _NEUTRAL_OPERANDS.get(op, ()))):
            folded.add(cell)
    return folded


def _enclosing_jit(cell: Cell) -> Cell | None:
    """Returns the innermost `jit` around a cell. It is lowered by itself, so it cannot fold its arguments."""
    return next((caller for caller in callers_of(cell) if caller.node.op == "jit"), None)


def literal_of(cell: Cell, position: int) -> float | None:
    """Returns an operand's value if it is a literal, here or in an inlined caller, or NaN if that is not real."""
    operand, caller = cell.node.operands[position], cell.caller
    if isinstance(operand, str):
        try:
            return float(operand)
        except ValueError:
            return math.nan
    if caller is None or not caller.is_wired_through or caller.node.op == "jit":
        return None
    body = caller.node.bodies[0]
    if body.feeds and body.region.nodes[operand.node].kind == "input":
        return literal_of(caller, body.feeds[operand.node])
    return None

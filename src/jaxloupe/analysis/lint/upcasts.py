"""`upcast`: a narrow float that is promoted because it meets a wider one.

JAX writes the same `convert_element_type` for a promotion, an `astype` and its own accumulation. In a promotion, the
call that converts also combines the result with a value that was wide already, and returns something wide.
"""

from __future__ import annotations

from collections.abc import Iterator

from jaxloupe.analysis.lint.context import call_of, is_called_by_user
from jaxloupe.core import traits
from jaxloupe.core.array_type import NO_DATA, ArrayType
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.graph import Scalar
from jaxloupe.core.order import post_order

_CONVERT = "convert_element_type"


def upcasts(cells: Cells) -> Iterator[tuple[str, str]]:
    # What was widened, on purpose or by a promotion that is reported, goes on to promote all that it meets.
    widened: set[Cell] = set()
    for cell in cells.all:
        if cell.origin.backward or not cell.wires:
            continue
        if cell.count and not cell.bodies and (result := _float(cell)).bits:
            operands = [_float(wire.cell, wire.result) for wire in cell.wires]
            if cell.node.op == _CONVERT and operands[0].bits > result.bits:
                continue
            if (widened or cell.node.op == "dot_general") and (message := _promotion(cell, widened)):
                yield cell.origin.line_text, message
            if any(0 < operand.bits < result.bits for operand in operands):
                widened.add(cell)
        if widened and any(wire.cell in widened and _float(wire.cell, wire.result).bits for wire in cell.wires):
            widened.add(cell)


def _float(cell: Cell, result: int = 0) -> ArrayType:
    return cell.node.types[result] if cell.node.types and cell.node.types[result].is_float else NO_DATA


def _promotion(cell: Cell, widened: set[Cell]) -> str | None:
    result = _float(cell)
    if len(cell.node.operands) < 2 or (cell.node.op == "add" and not result.dims):
        return None  # A total is best kept wide.
    narrow: list[ArrayType] = []
    wide = [f"a scalar of dtype {dtype}" for dtype in _scalar_dtypes(cell) if dtype == result.dtype]
    for wire in cell.wires:
        given = _float(wire.cell, wire.result)
        if 0 < given.bits < result.bits:
            narrow.append(given)  # A product takes mixed operands as they are.
        elif given.bits and wire.cell not in widened:
            wide.append(f"{wire.cell.node.name or 'a value'} of type {wire.cell.node.types[wire.result]}")
        elif given.bits and (before := _converted_for(cell, wire.cell)):
            narrow.append(before)
    wide += [f"a value of dtype {shape.dtype}" for shape in narrow if shape.dtype != narrow[0].dtype]
    if not (narrow and wide and (is_called_by_user(cell) or cell.node.op == "dot_general") and _stays_wide(cell)):
        return None
    return (
        f"{narrow[0]} is promoted to {result.dtype} because"
        f" {cell.node.op} combines it with {wide[0]}. Cast that to {narrow[0].dtype}, or use a Python number for a"
        " scalar. If you mean it, say so with astype."
    )


def _scalar_dtypes(cell: Cell) -> Iterator[str]:
    """Of the literals among its operands, which a call may have passed in."""
    wired = {wire.position for wire in cell.wires}
    for position, operand in enumerate(cell.node.operands):
        if isinstance(operand, Scalar):
            yield operand.dtype
        elif position not in wired and cell.caller is not None:
            yield cell.caller.node.bodies[0].region.type_of(operand)[0].dtype


def _converted_for(cell: Cell, operand: Cell) -> ArrayType | None:
    """The narrow value that `cell`'s own call made this operand from."""
    while operand.node.op in traits.RESHAPES and operand.wires:
        operand = operand.wires[0].cell
    before = next((_float(wire.cell, wire.result) for wire in operand.wires), NO_DATA)
    if operand.node.op != _CONVERT or before.weak:
        return None
    return before if 0 < before.bits < _float(operand).bits and call_of(operand) == call_of(cell) else None


def _stays_wide(start: Cell) -> bool:
    call, bits = call_of(start), _float(start).bits
    wide = post_order([start], lambda own: [u for u in own.users if call_of(u) == call and _float(u).bits >= bits])
    return any(not cell.users or any(call_of(user) != call for user in cell.users) for cell in wide)

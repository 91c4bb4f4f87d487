"""`upcast`: a narrow float that is promoted because it meets a wider one.

JAX writes the same `convert_element_type` for a promotion, an `astype` and its own accumulation. In a promotion, the
call that converts also combines the result with a value that was wide already, and returns something wide.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxloupe.analysis.lint.context import is_called_by_user, jax_call_of
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.core import traits
from jaxloupe.core.array_type import NO_DATA, ArrayType
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.graph import Scalar
from jaxloupe.core.order import post_order

_CONVERT = "convert_element_type"


class PromotingOperand(NamedTuple):
    """The operand that forces a promotion."""

    array: ArrayType
    name: str = ""
    is_literal: bool = False

    def __str__(self) -> str:
        if self.is_literal:
            return f"a scalar of dtype {self.array.dtype}"
        return f"{self.name or 'a value'} of type {self.array}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Upcast(Mistake):
    rule = "upcast"
    once_per_line = True

    op: str
    narrow: ArrayType
    wide_dtype: str
    other: PromotingOperand

    def message(self) -> str:
        return (
            f"{self.narrow} is promoted to {self.wide_dtype} because {self.op} combines it with {self.other}. Cast that"
            f" to {self.narrow.dtype}, or use a Python number for a scalar. If you mean it, say so with astype."
        )


def upcasts(cells: Cells) -> Iterator[Upcast]:
    # What was widened, on purpose or by a promotion that is reported, goes on to promote all that it meets.
    widened: set[Cell] = set()
    for cell in cells.all:
        if cell.origin.backward or not cell.wires:
            continue
        bits = _float_type(cell).bits if cell.count and not cell.bodies else 0
        if bits:
            operands = [_float_type(wire.cell, wire.result) for wire in cell.wires]
            if cell.node.op == _CONVERT and operands[0].bits > bits:
                continue
            if widened or cell.node.op == "dot_general":
                upcast = _upcast_in(cell, widened)
                if upcast is not None:
                    yield upcast
            if any(0 < operand.bits < bits for operand in operands):
                widened.add(cell)
        if widened and any(wire.cell in widened and _float_type(wire.cell, wire.result).bits for wire in cell.wires):
            widened.add(cell)


def _float_type(cell: Cell, result: int = 0) -> ArrayType:
    """Returns the type of a result if it is a float, and otherwise a type of no bits."""
    types = cell.node.types
    return types[result] if types and types[result].is_float else NO_DATA


def _upcast_in(cell: Cell, widened: set[Cell]) -> Upcast | None:
    node, result = cell.node, _float_type(cell)
    is_total = node.op == "add" and result.is_scalar  # A total is best kept wide.
    if len(node.operands) < 2 or is_total:
        return None

    narrow: list[ArrayType] = []
    others: list[PromotingOperand] = []
    if result.dtype in _literal_dtypes(cell):
        others.append(PromotingOperand(ArrayType(result.dtype), is_literal=True))
    for wire in cell.wires:
        operand = _float_type(wire.cell, wire.result)
        if not operand.bits:
            continue
        if operand.bits < result.bits:
            narrow.append(operand)  # A product takes mixed operands as they are.
        elif wire.cell not in widened:
            others.append(PromotingOperand(operand, wire.cell.node.name))
        else:
            original = _type_before_promotion(wire.cell, cell)
            if original is not None:
                narrow.append(original)
    # Two narrow types, such as bf16 and f16, promote each other.
    others += [PromotingOperand(array) for array in narrow if array.dtype != narrow[0].dtype]

    if not narrow or not others:
        return None
    if not (is_called_by_user(cell) or node.op == "dot_general") or not _stays_wide(cell):
        return None
    return Upcast(
        line=cell.origin.line_text,
        cells=(cell,),
        op=node.op,
        narrow=narrow[0],
        wide_dtype=result.dtype,
        other=others[0],
    )


def _literal_dtypes(cell: Cell) -> Iterator[str]:
    """Yields the dtypes of the literals among a cell's operands, which a call may have passed in."""
    wired = {wire.position for wire in cell.wires}
    for position, operand in enumerate(cell.node.operands):
        if isinstance(operand, Scalar):
            yield operand.dtype
        elif position not in wired and cell.caller is not None:
            yield cell.caller.node.bodies[0].region.type_of(operand)[0].dtype


def _type_before_promotion(operand: Cell, user: Cell) -> ArrayType | None:
    """Returns the narrow type that an operand had, if the same call into JAX both widened it and uses it."""
    while operand.node.op in traits.RESHAPES and operand.wires:
        operand = operand.wires[0].cell
    if operand.node.op != _CONVERT or not operand.wires or jax_call_of(operand) != jax_call_of(user):
        return None
    before = _float_type(operand.wires[0].cell, operand.wires[0].result)
    return before if 0 < before.bits < _float_type(operand).bits and not before.weak else None


def _stays_wide(start: Cell) -> bool:
    """Returns whether a wide value leaves the call into JAX that made it. An accumulation is narrowed again first."""
    call, bits = jax_call_of(start), _float_type(start).bits

    def wide_users_in_call(cell: Cell) -> list[Cell]:
        return [user for user in cell.users if jax_call_of(user) == call and _float_type(user).bits >= bits]

    for cell in post_order([start], wide_users_in_call):
        if not cell.users or any(jax_call_of(user) != call for user in cell.users):
            return True
    return False

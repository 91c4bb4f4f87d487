"""`outer-broadcast`: `(n, 1)` meets `(n,)`, and gives `(n, n)` where `n` pairs were meant."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import Surroundings, is_called_by, is_called_by_user, jax_call_of
from jaxloupe.analysis.lint.flow import results_of, source_behind, type_of
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Cells, Source

_PROMOTING = ("broadcast_in_dim", "convert_element_type", "pvary")
"""What `jax.numpy` does to the operands of a function before it combines them."""
_INDEXING = ("dynamic_slice", "gather")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OuterBroadcast(Mistake):
    rule = "outer-broadcast"
    once_per_line = True

    op: str
    column: ArrayType
    row: ArrayType
    result: ArrayType

    def message(self) -> str:
        return (
            f"{self.op} broadcasts {self.column} against {self.row} to {self.result}, which pairs each element with"
            " every other. Drop the last axis with [..., 0]. If you mean it, say so with [..., None, :] on the other"
            " side."
        )


class _UnitAxis(enum.IntEnum):
    """Where a value's axes of length 1 come from. A higher one is more likely to be there by accident."""

    DELIBERATE = 0
    """They were made by indexing, reshaping or `keepdims`."""
    CONSTANT = 1
    """They come from a constant, which may have been indexed with NumPy, or from a shape, as in `zeros`."""
    ARGUMENT = 2
    PRODUCT = 3
    """They come from a matrix product, such as a layer with one output."""


def outer_broadcasts(cells: Cells, surroundings: Surroundings) -> Iterator[OuterBroadcast]:
    suspects = {}
    for cell in cells.all:
        operands = _column_and_row(cell)
        if operands is not None:
            suspects[cell] = operands
    if not suspects:
        return

    from_data = _computed_from_data(cells)
    feed_products = _feeding_products(cells)
    unit_axes = _unit_axes(cells, from_data)
    for cell, (column, row) in suspects.items():
        if unit_axes.get(column, _UnitAxis.DELIBERATE) < _UnitAxis.ARGUMENT or row.cell not in from_data:
            continue
        if cell in feed_products or _meets_a_matrix(cell):
            continue
        # Each vmap may have put an axis in front, and one example's `(1,)` against `(n,)` is harmless.
        if cell.node.types[0].rank < 2 + surroundings.vmap_depth(cell):
            continue
        if source_behind(column, traits.REARRANGING) == source_behind(row, traits.REARRANGING):
            continue  # `x - x.ravel()` can only be meant to give all pairs.
        yield OuterBroadcast(
            line=cell.origin.line_text,
            cells=(cell,),
            op=cell.node.op,
            column=type_of(column),
            row=type_of(row),
            result=cell.node.types[0],
        )


def _column_and_row(cell: Cell) -> tuple[Source, Source] | None:
    """Returns the operands of shapes `(..., n, 1)` and `(n,)` of an elementwise operation that gives `(..., n, n)`."""
    if len(cell.wires) < 2 or cell.node.op not in traits.ELEMENTWISE or cell.origin.backward:
        return None
    shape = cell.node.types[0].shape
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] == 1:
        return None
    column = row = None
    for wire in cell.wires:
        value, lengths = _before_broadcasting(wire.source, cell)
        if lengths == (shape[-1], 1):
            column = value
        elif lengths == (None, shape[-1]):
            row = value
        elif lengths[1] == shape[-1]:
            return None
    if column and row and (is_called_by_user(cell) or is_called_by(cell, "optax.losses")):
        return column, row
    return None


def _meets_a_matrix(cell: Cell) -> bool:
    """Returns whether the result is combined with an earlier array that has both of its last axes.

    `gate * scale * x` is right for any batch, and is square only if the batch happens to equal the width.
    """
    square = cell.node.types[0].shape[-2:]
    for user in cell.users:
        if user.node.op not in traits.ELEMENTWISE or user.origin.backward:
            continue
        for wire in user.wires:
            if wire.cell.index < cell.index and _before_broadcasting(wire.source, user)[1] == square:
                return True
    return False


def _before_broadcasting(value: Source, user: Cell) -> tuple[Source, tuple[int | str | None, ...]]:
    """Returns an operand as the call got it, and its lengths along the result's last two axes. None is a new axis."""
    rank = type_of(value).rank
    axes: list[int | None] = [rank - 2, rank - 1] if rank >= 2 else [None, None]
    while value.cell.node.op in _PROMOTING and value.cell.wires and jax_call_of(value.cell) == jax_call_of(user):
        kept = value.cell.node.params.get("broadcast_dimensions")
        if kept is not None:
            axes = [kept.index(axis) if axis in kept else None for axis in axes]
        value = value.cell.wires[0].source
    return value, tuple(None if axis is None else type_of(value).shape[axis] for axis in axes)


def _unit_axes(cells: Cells, from_data: set[Cell]) -> dict[Source, _UnitAxis]:
    """Returns where each value's axes of length 1 come from. A value that is left out has made them itself."""
    unit_axes: dict[Source, _UnitAxis] = {}
    for cell in cells.all:
        node = cell.node
        if not any(1 in array.shape for array in node.types):
            continue
        operands_by_result: dict[int, list[Source]] = {}
        data_wires = cell.wires[:1] if node.op in _INDEXING else cell.wires
        for wire in data_wires:
            if 1 in type_of(wire).shape:
                for result in results_of(wire, cell):
                    operands_by_result.setdefault(result, []).append(wire.source)
        for result in range(len(node.types)):
            value = Source(cell, result)
            if node.kind == "constant" or node.op in traits.DRAWS or (cell.count and cell not in from_data):
                unit_axes[value] = _UnitAxis.CONSTANT
            elif node.kind == "input" and cell.caller is None:
                unit_axes[value] = _UnitAxis.ARGUMENT
            elif result in operands_by_result:
                unit_axes[value] = _inherited(value, operands_by_result[result], unit_axes)
    return unit_axes


def _inherited(value: Source, operands: list[Source], unit_axes: dict[Source, _UnitAxis]) -> _UnitAxis:
    """Returns where a result's axes of length 1 come from, given the operands that have such axes."""
    op = value.cell.node.op
    # The bias of a layer with one output says nothing of the layer's result.
    operands = [operand for operand in operands if _has_many_elements(type_of(operand))] or operands
    origins = [unit_axes.get(operand, _UnitAxis.DELIBERATE) for operand in operands]
    if _UnitAxis.DELIBERATE in origins:
        return _UnitAxis.DELIBERATE
    if op in traits.PRODUCTS:
        return _UnitAxis.PRODUCT
    shapes = [type_of(operand).shape for operand in operands]
    adds_one = type_of(value).shape.count(1) > max(shape.count(1) for shape in shapes)
    # vmap transposes a product's result by itself.
    moving = ("reshape",) if max(origins) == _UnitAxis.PRODUCT else ("reshape", "transpose")
    moves_one = op in moving and shapes[0][-1] != 1
    return _UnitAxis.DELIBERATE if adds_one or moves_one else max(origins)


def _has_many_elements(array: ArrayType) -> bool:
    return array.size > 1 or array.is_symbolic


def _computed_from_data(cells: Cells) -> set[Cell]:
    """Returns the cells that depend on an array or a random draw, as a grid such as `arange(n)` does not."""
    from_data: set[Cell] = set()
    for cell in cells.all:
        node = cell.node
        is_data = node.kind in ("input", "constant") and not cell.wires and _has_many_elements(node.types[0])
        if is_data or node.op in traits.DRAWS or any(wire.cell in from_data for wire in cell.wires):
            from_data.add(cell)
    return from_data


def _feeding_products(cells: Cells) -> set[Cell]:
    """Returns the cells that reach a forward matrix product without being reduced.

    The features that go into a layer are square if there happen to be as many of them as examples.
    """
    feeding: set[Cell] = set()
    for cell in reversed(cells.all):
        if cell.node.op not in traits.PRODUCTS and cell not in feeding:
            continue
        if not cell.origin.backward and not cell.node.op.startswith("reduce_"):
            feeding.update(wire.cell for wire in cell.wires)
    return feeding

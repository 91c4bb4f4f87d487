"""`outer-broadcast`: `(n, 1)` meets `(n,)`, and gives `(n, n)` where `n` pairs were meant."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import Surroundings, call_of, is_called_by, is_called_by_user
from jaxloupe.analysis.lint.flow import results_of, source_behind, type_of
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Cells, Source

_PREPARING = ("broadcast_in_dim", "convert_element_type", "pvary")
_INDEXING = ("dynamic_slice", "gather")


class _Axis(enum.IntEnum):
    """Where a value's axes of length 1 come from."""

    MADE = 0
    """By indexing, reshaping or `keepdims`."""
    CONSTANT = 1
    """From a constant, which may have been indexed with NumPy, or from a shape, as in `zeros`."""
    ARGUMENT = 2
    PRODUCT = 3
    """As from a layer with one output."""


def outer_broadcasts(cells: Cells, around: Surroundings) -> Iterator[tuple[str, str]]:
    suspects = [(cell, *pair) for cell in cells.all if (pair := _column_and_row(cell))]
    if not suspects:
        return
    from_data, matrices = _from_data(cells), _used_as_matrices(cells)
    axes = _unit_axes(cells, from_data)
    for cell, column, row in suspects:
        if (
            axes.get(column, _Axis.MADE) < _Axis.ARGUMENT
            or row.cell not in from_data
            or cell in matrices
            or _meets_a_matrix(cell)
        ):
            continue
        # Each vmap may have put an axis in front, and one example's `(1,)` against `(n,)` is harmless.
        if len(cell.node.types[0].shape) < 2 + around.vmap_depth(cell):
            continue
        if source_behind(column, traits.REARRANGING) == source_behind(row, traits.REARRANGING):
            continue  # `x - x.ravel()` can only be meant to give all pairs.
        yield (
            cell.origin.line_text,
            f"{cell.node.op} broadcasts {type_of(column)} against {type_of(row)} to {cell.node.types[0]}, which"
            " pairs each element with every other. Drop the last axis with [..., 0]. If you mean it, say so with"
            " [..., None, :] on the other side.",
        )


def _column_and_row(cell: Cell) -> tuple[Source, Source] | None:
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
    return (column, row) if column and row and (is_called_by_user(cell) or is_called_by(cell, "optax.losses")) else None


def _meets_a_matrix(cell: Cell) -> bool:
    """As in `gate * scale * x`, which is right for any batch, and square only if that happens to equal the width."""
    whole = cell.node.types[0].shape[-2:]
    users = (user for user in cell.users if user.node.op in traits.ELEMENTWISE and not user.origin.backward)
    others = ((user, wire) for user in users for wire in user.wires if wire.cell.index < cell.index)
    return any(_before_broadcasting(wire.source, user)[1] == whole for user, wire in others)


def _before_broadcasting(value: Source, user: Cell) -> tuple[Source, tuple[int | str | None, ...]]:
    """An operand as the call got it, and its lengths along the result's last two axes. None is a new axis."""
    rank = len(type_of(value).shape)
    axes: list[int | None] = [rank - 2, rank - 1] if rank >= 2 else [None, None]
    while value.cell.node.op in _PREPARING and value.cell.wires and call_of(value.cell) == call_of(user):
        if (kept := value.cell.node.params.get("broadcast_dimensions")) is not None:
            axes = [kept.index(axis) if axis in kept else None for axis in axes]
        value = value.cell.wires[0].source
    return value, tuple(None if axis is None else type_of(value).shape[axis] for axis in axes)


def _unit_axes(cells: Cells, from_data: set[Cell]) -> dict[Source, _Axis]:
    found: dict[Source, _Axis] = {}
    for cell in cells.all:
        node = cell.node
        if not any(1 in own.shape for own in node.types):
            continue
        operands: dict[int, list[Source]] = {}
        for wire in cell.wires[:1] if node.op in _INDEXING else cell.wires:
            if 1 in type_of(operand := wire.source).shape:
                for result in results_of(wire, cell):
                    operands.setdefault(result, []).append(operand)
        for result, own in enumerate(node.types):
            if node.kind == "constant" or node.op in traits.DRAWS or (cell.count and cell not in from_data):
                found[Source(cell, result)] = _Axis.CONSTANT
            elif node.kind == "input" and cell.caller is None:
                found[Source(cell, result)] = _Axis.ARGUMENT
            elif sources := operands.get(result):
                found[Source(cell, result)] = _inherited(cell, own, sources, found)
    return found


def _inherited(cell: Cell, own: ArrayType, operands: list[Source], found: dict[Source, _Axis]) -> _Axis:
    operands = [operand for operand in operands if _has_many(type_of(operand))] or operands  # Not a bias.
    axes = [found.get(operand, _Axis.MADE) for operand in operands]
    if _Axis.MADE in axes:
        return _Axis.MADE
    if cell.node.op in traits.PRODUCTS:
        return _Axis.PRODUCT
    shapes = [type_of(operand).shape for operand in operands]
    adds_one = own.shape.count(1) > max(shape.count(1) for shape in shapes)
    # vmap transposes a product's result by itself.
    moving = ("reshape",) if max(axes) == _Axis.PRODUCT else ("reshape", "transpose")
    moves_one = cell.node.op in moving and shapes[0][-1] != 1
    return _Axis.MADE if adds_one or moves_one else max(axes)


def _has_many(own: ArrayType) -> bool:
    return own.size > 1 or own.is_symbolic


def _from_data(cells: Cells) -> set[Cell]:
    """Not a grid, such as `arange(n)`."""
    found: set[Cell] = set()
    for cell in cells.all:
        is_data = cell.node.kind in ("input", "constant") and not cell.wires and _has_many(cell.node.types[0])
        if is_data or cell.node.op in traits.DRAWS or any(wire.cell in found for wire in cell.wires):
            found.add(cell)
    return found


def _used_as_matrices(cells: Cells) -> set[Cell]:
    """Such as features that go into a layer, when there happen to be as many as examples."""
    found: set[Cell] = set()
    for cell in reversed(cells.all):
        if cell.node.op in traits.PRODUCTS or cell in found:
            is_total = cell.node.op.startswith("reduce_")
            found.update(() if cell.origin.backward or is_total else (wire.cell for wire in cell.wires))
    return found

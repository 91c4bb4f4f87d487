"""Rules for the commonest operations that say which elements go into one element of the result."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Bool

from jaxloupe.analysis.nans.host import MOVES

Region = tuple[int | slice, ...]
"""An index into an operand, with a slice for each axis that is read whole."""
_WHOLE_AXIS = slice(None)


def regions(eqn: JaxprEqn, result: int, at: tuple[int, ...]) -> dict[int, Region] | None:
    """Returns the region that is read for this element, by the position of the operand. None if there is no rule."""
    name = eqn.primitive.name
    shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    if name in MOVES:
        return _moved_element(eqn, shapes, result, at)
    if name in ("reduce_max", "reduce_min", "reduce_prod", "reduce_sum"):
        kept = iter(at)
        return {0: tuple(_WHOLE_AXIS if axis in eqn.params["axes"] else next(kept) for axis in range(len(shapes[0])))}
    if name == "dot_general":
        return _row_and_column(eqn, shapes, at)
    return None


def _moved_element(eqn: JaxprEqn, shapes: list[Any], result: int, at: tuple[int, ...]) -> dict[int, Region]:
    """Numbers the elements of all operands, makes the same move with the numbers, and reads off the one at `at`."""
    starts = np.cumsum([0, *map(math.prod, shapes)])
    dtype = np.min_scalar_type(starts[-1])
    labels = [np.arange(starts[i], starts[i + 1], dtype=dtype).reshape(shape) for i, shape in enumerate(shapes)]
    moved = MOVES[eqn.primitive.name](*labels, **eqn.params)
    if eqn.primitive.multiple_results:
        moved = moved[result]
    label = int(moved[at])
    position = int(np.searchsorted(starts, label, "right")) - 1
    return {position: tuple(map(int, np.unravel_index(label - starts[position], shapes[position])))}


def _row_and_column(eqn: JaxprEqn, shapes: list[Any], at: tuple[int, ...]) -> dict[int, Region]:
    # The result has the batch axes, then the left operand's free axes, then the right's.
    contracted, batched = eqn.params["dimension_numbers"]
    free = iter(at[len(batched[0]) :])
    by_side = {}
    for side, shape in enumerate(shapes):
        shared: dict[int, Any] = dict(zip(batched[side], at, strict=False))
        shared |= dict.fromkeys(contracted[side], _WHOLE_AXIS)
        by_side[side] = tuple(shared[axis] if axis in shared else next(free) for axis in range(len(shape)))
    return by_side


def read_mask(eqn: JaxprEqn, position: int, at: tuple[int, ...]) -> Bool[np.ndarray, "..."]:
    """Returns a mask of the elements that are read, over an operand's last two axes.

    Some operations read only one triangle of a matrix, or one right-hand side.
    """
    if eqn.primitive.name not in ("cholesky", "eigh", "triangular_solve"):
        return np.array(True)
    params, shape = eqn.params, getattr(eqn.invars[position].aval, "shape", ())
    rows, columns = np.indices(shape[-2:], sparse=True)
    if position == 1:
        return columns == at[-1] if params["left_side"] else rows == at[-2]
    triangle = rows > columns if params.get("lower", True) else rows < columns
    return triangle if params.get("unit_diagonal") else triangle | (rows == columns)


def index_in(region: Region, inner: tuple[int, ...]) -> tuple[int, ...]:
    """Turns an index within the region into an index of the whole operand."""
    remaining = iter(inner)
    return tuple(next(remaining) if isinstance(entry, slice) else entry for entry in region)

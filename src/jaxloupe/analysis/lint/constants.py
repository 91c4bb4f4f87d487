"""`large-constant`: an array that the function closes over, and that is compiled into the program."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxloupe._compat.jaxprs import data_of
from jaxloupe.analysis.lint.closures import reachable_arrays
from jaxloupe.core.array_type import bytes_of
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.units import bytes_text


def large_constants(cells: Cells, roots: Iterable[tuple[str, object]], max_bytes: float) -> Iterator[tuple[str, str]]:
    large: dict[int, Cell] = {}
    for cell in cells.all:
        is_ref = cell.node.kind == "constant" and cell.node.types[0].own_name  # It is passed in, not compiled in.
        if cell.node.kind == "constant" and not is_ref and cell.users and bytes_of(cell.node.types) > max_bytes:
            large.setdefault(id(cell.node.params["value"]), cell)
    arrays = reachable_arrays(roots) if large else []
    for cell in sorted(large.values(), key=lambda cell: -bytes_of(cell.node.types)):
        name = _name_of(cell.node.params["value"], arrays) or "An array"
        yield (
            _first_use(cell).origin.line_text,
            f"{name} ({cell.node.types[0]}, {bytes_text(bytes_of(cell.node.types))}) is a constant of the program,"
            " which slows compiling and ties it to this value. Pass it as an argument.",
        )


def _first_use(cell: Cell) -> Cell:
    """A loop or a branch only hands the array on."""
    while cell.node.kind != "operation" and cell.users:
        cell = next((user for user in cell.users if user.users or user.node.kind != "input"), cell.users[0])
    return cell


def _name_of(value: Any, arrays: list[tuple[str, Any]]) -> str | None:
    held = data_of(value)
    alike = [(name, array) for name, array in arrays if array.shape == np.shape(held)]
    if same := next((name for name, array in alike if array is held or array is value), None):
        return same
    if not isinstance(held, np.ndarray | jax.Array) or not isinstance(held.dtype, np.dtype):
        return None
    # JAX keeps a copy of a NumPy array, in its own dtype.
    data, candidates = np.asarray(held), [pair for pair in alike if isinstance(pair[1], np.ndarray)]
    for name, array in candidates:
        if np.may_share_memory(array, data) and array.ctypes.data == data.ctypes.data:
            return name
    matches = [n for n, a in candidates if a.dtype.kind == data.dtype.kind and _bytes(a, data.dtype) == data.tobytes()]
    return " or ".join(matches[:3]) or None


def _bytes(array: np.ndarray, dtype: np.dtype) -> bytes:
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False).tobytes()

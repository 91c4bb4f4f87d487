"""`large-constant`: an array that the function closes over, and that is compiled into the program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxloupe._compat.jaxprs import data_of
from jaxloupe.analysis.lint.closures import reachable_arrays
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.core.array_type import ArrayType, bytes_of
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.units import bytes_text

_MAX_NAMED = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class LargeConstant(Mistake):
    rule = "large-constant"

    array: ArrayType
    names: tuple[str, ...]
    """The variables that it may come from. There are several if they hold equal values."""

    def message(self) -> str:
        name = " or ".join(self.names[:_MAX_NAMED]) or "An array"
        return (
            f"{name} ({self.array}, {bytes_text(self.array.bytes)}) is a constant of the program,"
            " which slows compiling and ties it to this value. Pass it as an argument."
        )


def large_constants(cells: Cells, roots: Iterable[tuple[str, object]], max_bytes: float) -> Iterator[LargeConstant]:
    """Yields the largest first. Their names are sought from `roots`: the function and its static arguments."""
    large: dict[int, Cell] = {}
    for cell in cells.all:
        if cell.node.kind != "constant" or not cell.users:
            continue
        is_ref = bool(cell.node.types[0].special_text)  # A Ref is passed in, and not compiled in.
        if not is_ref and bytes_of(cell.node.types) > max_bytes:
            large.setdefault(id(cell.node.params["value"]), cell)
    if not large:
        return
    named_arrays = reachable_arrays(roots)
    for cell in sorted(large.values(), key=lambda cell: -bytes_of(cell.node.types)):
        use = _first_use(cell)
        names = _names_of(cell.node.params["value"], named_arrays)
        yield LargeConstant(line=use.origin.line_text, cells=(use,), array=cell.node.types[0], names=tuple(names))


def _first_use(cell: Cell) -> Cell:
    """Returns the first operation that reads a constant, looking into the loops and branches that it is passed to."""
    while cell.node.kind != "operation" and cell.users:
        readers = (user for user in cell.users if user.users or user.node.kind != "input")
        cell = next(readers, cell.users[0])
    return cell


def _names_of(constant: Any, named_arrays: list[tuple[str, Any]]) -> list[str]:
    data = data_of(constant)
    candidates = [(name, array) for name, array in named_arrays if array.shape == np.shape(data)]
    for name, array in candidates:
        if array is data or array is constant:
            return [name]
    if not isinstance(data, np.ndarray | jax.Array) or not isinstance(data.dtype, np.dtype):
        return []

    # JAX keeps a view of a NumPy array, or a copy in the dtype that it computes in.
    data = np.asarray(data)
    candidates = [(name, array) for name, array in candidates if isinstance(array, np.ndarray)]
    for name, array in candidates:
        if np.may_share_memory(array, data) and array.ctypes.data == data.ctypes.data:
            return [name]
    return [name for name, array in candidates if _converts_to(array, data)]


def _converts_to(array: np.ndarray, data: np.ndarray) -> bool:
    if array.dtype.kind != data.dtype.kind:
        return False
    with np.errstate(all="ignore"):
        return array.astype(data.dtype, copy=False).tobytes() == data.tobytes()

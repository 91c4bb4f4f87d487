"""The kernels of an optimized program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from jaxloupe.analysis.cost.nodes import NodeCosts
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, callers_of, cells_of
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.figures import borrowed_origin_notes
from jaxloupe.core.graph import Region
from jaxloupe.core.origin import NOWHERE
from jaxloupe.core.table import Table
from jaxloupe.core.units import bytes_text


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    bytes: int

    _look: ClassVar = Look(
        [
            TableColumn("name"),
            TableColumn("ops"),
            TableColumn("lines"),
            TableColumn("bytes", bytes_text, sums=True, has_share=True),
        ]
    )


def kernel_table(graph: Region, platform: str) -> Table[Kernel]:
    costs, cells = NodeCosts(graph, platform), cells_of(graph)
    kernel_cells = list(launched(cells.top))
    kernels = {}  # By node, so that a kernel that two calls reach has one row.
    for cell in kernel_cells:
        node = cell.node
        parts = [part for part in _fused_operations(cell) if part.node.op not in traits.BOOKKEEPING]
        ops = dict.fromkeys(part.node.name or part.node.op for part in parts)
        kernels[node] = Kernel(node.instruction, tuple(ops), _source_lines(cell, parts), costs.exclusive[node].bytes)
    rows = sorted(kernels.values(), key=lambda kernel: -kernel.bytes)

    notes = borrowed_origin_notes(cells.all)
    if any(caller.node.op in traits.CONTROL_FLOW for cell in kernel_cells for caller in callers_of(cell)):
        notes.append("A kernel in a loop or a branch counts one run.")
    return Table(Kernel, rows, note="\n".join(notes))


def launched(body: list[Cell]) -> Iterator[Cell]:
    """Yields the operations that run as kernels, in loops and branches too."""
    for cell in body:
        if cell.node.op in traits.RUN_KERNELS:
            for inner in cell.bodies:
                yield from launched(inner)
        elif cell.count and cell.node.op not in traits.BOOKKEEPING:
            yield cell


def _fused_operations(cell: Cell) -> Iterator[Cell]:
    """Yields the operations inside a fusion. Any other operation yields itself."""
    if cell.node.op == "fusion" and cell.bodies:
        for part in cell.bodies[0]:
            yield from _fused_operations(part)
    elif cell.count:
        yield cell


def _source_lines(kernel: Cell, parts: list[Cell]) -> tuple[str, ...]:
    # An operation that XLA added only borrows a neighbour's origin, so that is the last resort.
    from_source = [cell for cell in (*parts, kernel) if cell.node.origin is not NOWHERE] or [kernel]
    lines = {cell.origin.line for cell in from_source}
    return tuple(dict.fromkeys(str(line) for line in sorted(filter(None, lines))))

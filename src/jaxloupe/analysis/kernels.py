"""The kernels of an optimized program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from jaxloupe.analysis.cost.nodes import NodeCosts
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, cells_of
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.figures import with_borrowed_origins_noted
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
        ],
        prints_fields=True,
    )


def kernel_table(graph: Region, platform: str) -> Table[Kernel]:
    costs = NodeCosts(graph, platform)
    kernels = {}
    for cell in launched(cells_of(graph).top):
        node, parts = cell.node, [part for part in _inside(cell) if part.node.op not in traits.BOOKKEEPING]
        # An operation that XLA made up only borrows a neighbour's origin.
        placed = [part for part in (*parts, cell) if part.node.origin is not NOWHERE] or [cell]
        lines = sorted({line for part in placed if (line := part.origin.line)})
        ops = dict.fromkeys(part.node.name or part.node.op for part in parts)
        kernels[node] = Kernel(
            node.instruction, tuple(ops), tuple(dict.fromkeys(map(str, lines))), costs.own[node].bytes
        )
    table = Table(Kernel, sorted(kernels.values(), key=lambda kernel: -kernel.bytes))
    return with_borrowed_origins_noted(table, cells_of(graph).all)


def launched(body: list[Cell]) -> Iterator[Cell]:
    """The operations that run by themselves, in loops and branches too."""
    for cell in body:
        if cell.node.op in traits.RUN_KERNELS:
            for inner in cell.bodies:
                yield from launched(inner)
        elif cell.count and cell.node.op not in traits.BOOKKEEPING:
            yield cell


def _inside(cell: Cell) -> Iterator[Cell]:
    if cell.node.op == "fusion" and cell.bodies:
        for part in cell.bodies[0]:
            yield from _inside(part)
    elif cell.count:
        yield cell

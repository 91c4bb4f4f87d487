"""The cost of each cell of a program, and the table of them."""

from __future__ import annotations

import dataclasses
import functools
from typing import ClassVar

from jaxloupe.analysis.cost.folded import folded_cells
from jaxloupe.analysis.cost.nodes import FREE, Cost, NodeCosts, Runs, dearest, total
from jaxloupe.analysis.liveness import live_cells
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, cells_of, last_operation
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.figures import By, Figures, cells_by, with_borrowed_origins_noted
from jaxloupe.core.graph import Region
from jaxloupe.core.table import Table
from jaxloupe.core.units import bytes_text, count_text


@dataclasses.dataclass(frozen=True)
class CostRow:
    name: str
    equations: int
    flops: int
    bytes: int
    exact: bool

    _look: ClassVar = Look(
        [
            TableColumn("name"),
            TableColumn("equations", count_text, sums=True),
            TableColumn("FLOPs", count_text, "flops", sums=True, has_share=True),
            TableColumn("bytes", bytes_text, sums=True, has_bar=True),
            TableColumn("exact"),
        ],
        prints_fields=True,
    )


def cell_costs(graph: Region, platform: str) -> dict[Cell, Cost]:
    """For each operation, without what is inside it, over all the times that it runs."""
    cells, nodes = cells_of(graph), NodeCosts(graph, platform)
    is_jaxpr = any(cell.count and not cell.node.instruction for cell in cells.top)
    live = live_cells(cells) - folded_cells(cells) if is_jaxpr else set(cells.all)

    @functools.cache
    def runs_of(cell: Cell) -> Runs:
        """Which branch is dearest depends on which results of this call are read."""
        runs = nodes.runs[cell.node]
        is_choice = is_jaxpr and cell.node.op in traits.BRANCHES and runs.doubts
        return dearest(list(map(live_cost, cell.bodies))) if is_choice else runs

    def live_cost(body: list[Cell]) -> Cost:
        parts = []
        for cell in body:
            if cell.count and cell in live:
                parts.append(nodes.own[cell.node] if cell.bodies else nodes.with_bodies(cell.node))
                parts += map(Cost.times, map(live_cost, cell.bodies), runs_of(cell).counts) if cell.bodies else ()
        return total(parts)

    costs: dict[Cell, Cost] = {}
    pending = [(cells.top, 1, frozenset[str](), False)]
    while pending:
        body, runs, doubts, is_fused = pending.pop()
        for cell in body:
            if not cell.count:
                continue
            node = cell.node
            cost = nodes.own[node] if cell.bodies else nodes.with_bodies(node)
            if is_fused:
                cost = cost._replace(bytes=0)
            own_runs = runs if cell in live else 0
            costs[cell] = (cost if own_runs else FREE).times(own_runs, doubts)
            if cell.bodies:
                counts, inner_doubts = runs_of(cell)
                within = doubts | inner_doubts if own_runs else doubts
                pairs = zip(cell.bodies, counts, strict=True)
                fuses = is_fused or node.op == "fusion"
                pending += [(inside, own_runs * count, within, fuses) for inside, count in pairs]
    # An open fusion is only a frame in a picture, so its traffic goes to the operation that writes its result.
    for cell in costs:
        if cell.node.op == "fusion" and (last := last_operation(cell)) is not cell:
            costs[last], costs[cell] = costs[last]._replace(bytes=costs[cell].bytes), costs[cell]._replace(bytes=0)
    return costs


def cost_figures(costs: dict[Cell, Cost]) -> dict[str, Figures]:
    def doubts(cell: Cell) -> frozenset[str]:
        return costs.get(cell, FREE).doubts

    return {
        "flops": Figures("FLOPs", costs, lambda cell: costs.get(cell, FREE).flops, doubts),
        "bytes": Figures("bytes", costs, lambda cell: costs.get(cell, FREE).bytes, doubts),
    }


def cost_table(costs: dict[Cell, Cost], by: By) -> Table[CostRow]:
    rows, doubts = [], set[str]()
    for name, cells in cells_by(by, costs).items():
        cost = total([costs[cell] for cell in cells])
        rows.append(CostRow(name, sum(cell.count for cell in cells), cost.flops, cost.bytes, not cost.doubts))
        doubts |= cost.doubts
    rows.sort(key=lambda row: (-row.flops, -row.bytes, -row.equations, row.name))
    table = Table(CostRow, rows, note=f"Not exact: {'; '.join(sorted(doubts))}." if doubts else "")
    return table if by == "primitive" else with_borrowed_origins_noted(table, costs)

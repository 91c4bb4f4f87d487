"""A graph with its calls spread out: one cell for each node and each way that calls reach it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxloupe.core import traits
from jaxloupe.core.graph import WHOLE, Body, Node, Operand, Region, once, regions
from jaxloupe.core.nesting import check_depth
from jaxloupe.core.origin import NOWHERE, Origin

# Shared bodies that call shared bodies can spread exponentially. Past this, the deepest calls stay shut.
MAX_CELLS = 500_000


Address = tuple[Hashable, ...]
"""Finds a cell in another graph of the same Jaxpr."""


class Source(NamedTuple):
    cell: Cell
    result: int


class Wire(NamedTuple):
    cell: Cell
    result: int
    position: int | None
    """Which operand it is. None for a result of one of the node's bodies."""
    returned_as: int | None = None
    """The node's result that this result of a body becomes."""

    @property
    def source(self) -> Source:
        return Source(self.cell, self.result)


@dataclasses.dataclass(slots=True, eq=False)
class Cell:
    node: Node
    origin: Origin
    caller: Cell | None = None
    index: int = 0
    """Its place in an order in which every cell follows those that it uses."""
    count: int = 0
    """The operations that it stands for: more than one if its bodies are not spread out."""
    wires: list[Wire] = dataclasses.field(default_factory=list)
    users: list[Cell] = dataclasses.field(default_factory=list)
    bodies: tuple[list[Cell], ...] = ()
    is_wired_through: bool = False
    """Whether it is a plain call, whose operands go straight to the operations inside."""
    is_literal: bool = False
    """Whether it is a scalar constant or a broadcast of one, which HLO has in place of literals."""
    carried_from: int | None = None
    """For an input of a loop's body: the loop's result that it is, from the second trip on."""
    last_backward: int = -1
    """The index of the latest operation of a backward pass that it depends on."""

    @property
    def address(self) -> Address:
        return self.node.key, *(caller.node.key for caller in callers_of(self))


def callers_of(cell: Cell) -> Iterator[Cell]:
    """Innermost first."""
    while cell.caller is not None:
        yield (cell := cell.caller)


class Cells:
    def __init__(self, main: Region) -> None:
        check_depth(main)
        self.name = main.name
        self.all: list[Cell] = []
        self.memo: dict[object, object] = {}
        self._joined = functools.cache(Origin.within)
        self._placed = functools.cache(_placed_origins)
        ordered = regions(main)
        self._sizes = _operation_counts(ordered)
        self._max_depth = _affordable_depth(ordered)
        self.top = self._spread(main, None, NOWHERE, None, 0)[0]
        del self._joined, self._placed
        self.inputs, self.outputs = ([c for c in self.top if c.node.kind == kind] for kind in ("input", "output"))

    @functools.cached_property
    def has_fusions(self) -> bool:
        return any(cell.node.op == "fusion" for cell in self.all)

    def _spread(
        self, region: Region, caller: Cell | None, base: Origin, fed: list[Source | None] | None, depth: int
    ) -> tuple[list[Cell], list[Source | None]]:
        """The region's own cells, and what it returns. Origins in the region continue `base`."""
        cells: list[Cell] = []
        values: list[Cell | list[Source | None]] = []
        given = dict(zip(region.inputs, fed, strict=True)) if fed is not None else {}

        def source(operand: Operand) -> Source | None:
            if isinstance(operand, str):
                return None
            value = values[operand.node]
            if isinstance(value, Cell):
                return Source(value, operand.result)
            return value[0 if len(value) == 1 else operand.result]

        # When XLA inlines a call, it leaves the stacks in a reducer as they were. So the reduction's is taken.
        is_reducer = caller is not None and fed is None and bool(caller.node.instruction)
        for position, (node, own) in enumerate(zip(region.nodes, self._placed(region), strict=True)):
            fed_from = given.get(position)
            if position in given and caller is not None and caller.is_wired_through:
                values.append([fed_from])
                continue
            if own is NOWHERE or is_reducer:
                origin = caller.origin if caller else NOWHERE
            else:
                origin = own if base is NOWHERE else self._joined(own, base)
            cell = Cell(node, origin, caller, count=int(node.kind == "operation"))
            operands: list[Source | None] = [fed_from] if fed_from else list(map(source, node.operands))
            values.append(self._wire(cell, operands, base, depth))
            self._add(cell)
            cells.append(cell)
        return cells, [source(result) for result in region.results]

    def _wire(self, cell: Cell, operands: list[Source | None], base: Origin, depth: int) -> Cell | list[Source | None]:
        node = cell.node
        passed_on: set[int] = set()
        if node.bodies and depth >= self._max_depth:
            cell.count += sum(self._sizes[body.region] for body in node.bodies)
        elif node.bodies:
            cell.is_wired_through = _is_plain_call(node)
            for body in node.bodies:
                fed = None if body.feeds is None else [operands[position] for position in body.feeds]
                inside, results = self._spread(
                    body.region, cell, cell.origin if body.relative else base, fed, depth + 1
                )
                cell.bodies += (inside,)
                if cell.is_wired_through:
                    return results
                is_test = body.role == "cond"
                cell.wires += [Wire(*found, None, None if is_test else i) for i, found in enumerate(results) if found]
                for number, position in enumerate(body.carried):
                    inside[body.region.inputs[position]].carried_from = number
                passed_on.update(body.feeds or ())
        cell.wires += [Wire(*found, i) for i, found in enumerate(operands) if found and i not in passed_on]
        return cell

    def _add(self, cell: Cell) -> None:
        node = cell.node
        cell.index = len(self.all)
        self.all.append(cell)
        for wire in cell.wires:
            used = wire.cell
            used.users.append(cell)
            cell.last_backward = max(cell.last_backward, used.index if used.origin.backward else used.last_backward)
        if node.kind == "constant":
            cell.is_literal = len(node.types) == 1 and node.types[0].is_scalar
        elif node.op == "broadcast" and cell.wires:
            cell.is_literal = cell.wires[0].cell.is_literal


@once
def cells_of(main: Region) -> Cells:
    return Cells(main)


def last_operation(cell: Cell) -> Cell:
    """Of a fusion, the one that makes its result. Any other cell is its own."""
    if cell.node.op != "fusion" or not cell.bodies:
        return cell
    return next((inner for inner in reversed(cell.bodies[0]) if inner.count and inner.node.op != "bitcast"), cell)


def _is_plain_call(node: Node) -> bool:
    body: Body = node.bodies[0]
    results = body.region.results
    is_one_value = len(results) == 1 and not isinstance(results[0], str) and results[0].result == WHOLE
    returns_its_results = is_one_value or len(results) == len(node.types)
    does_work = any(inner.kind == "operation" for inner in body.region.nodes)
    return node.op in traits.PLAIN_CALLS and body.feeds is not None and returns_its_results and does_work


def _placed_origins(region: Region) -> list[Origin]:
    """Constants and the operations that XLA makes up have no origin, so they take a neighbour's."""
    nodes = region.nodes
    origins = [node.origin if node.kind == "operation" else NOWHERE for node in nodes]
    homeless = {i for i, node in enumerate(nodes) if origins[i] is NOWHERE and node.kind in ("operation", "constant")}
    for index in reversed(range(len(nodes)) if homeless else ()):
        for operand in nodes[index].operands:
            if not isinstance(operand, str) and operand.node in homeless and origins[index] is not NOWHERE:
                origins[operand.node] = origins[index]
    for index in sorted(homeless):
        if origins[index] is NOWHERE or nodes[index].op == "get-tuple-element":
            used = (origins[operand.node] for operand in nodes[index].operands if not isinstance(operand, str))
            origins[index] = next((origin for origin in used if origin is not NOWHERE), origins[index])
    return origins


def _operation_counts(ordered: list[Region]) -> dict[Region, int]:
    counts: dict[Region, int] = {}
    for region in reversed(ordered):
        operations = [node for node in region.nodes if node.kind == "operation"]
        counts[region] = len(operations) + sum(counts[body.region] for node in operations for body in node.bodies)
    return counts


def _affordable_depth(ordered: list[Region]) -> int:
    limit = MAX_CELLS + sum(len(region.nodes) for region in ordered)
    level, total, depth = {ordered[0]: 1}, len(ordered[0].nodes), 0
    while level:
        deeper: dict[Region, int] = {}
        for region, calls in level.items():
            for node in region.nodes:
                for body in node.bodies:
                    deeper[body.region] = deeper.get(body.region, 0) + calls
        total += sum(len(region.nodes) * calls for region, calls in deeper.items())
        if total > limit:
            break
        level, depth = deeper, depth + 1
    return depth

"""A graph with its calls expanded: one cell for each node and each way that calls reach it.

A graph stores a function once, however often it is called. But each call has its own source line and layer, so
analyses work on cells, which are as if every call had been inlined.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxloupe.core import traits
from jaxloupe.core.graph import WHOLE, Body, Node, Operand, Region, once, regions
from jaxloupe.core.nesting import check_depth
from jaxloupe.core.origin import NOWHERE, Origin

# Shared bodies that call shared bodies can expand exponentially. Past this, the deepest calls are not expanded.
MAX_CELLS = 500_000


Address = tuple[Hashable, ...]
"""Identifies a cell in another graph of the same Jaxpr."""


class Source(NamedTuple):
    """One result of a cell."""

    cell: Cell
    result: int


class Wire(NamedTuple):
    """A value that a cell uses: a result of `cell`."""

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
    """A node at one of the places that calls reach it, wired to the cells that it uses."""

    node: Node
    origin: Origin
    caller: Cell | None = None
    index: int = 0
    """Its position in `Cells.all`."""
    count: int = 0
    """How many operations it stands for: 0 for an input, constant or output, and several if it is not expanded."""
    wires: list[Wire] = dataclasses.field(default_factory=list)
    users: list[Cell] = dataclasses.field(default_factory=list)
    bodies: tuple[list[Cell], ...] = ()
    is_wired_through: bool = False
    """Whether it is a plain call, whose operands go straight to the operations inside."""
    is_literal: bool = False
    """Whether it is a scalar constant or a broadcast of one, which HLO has in place of literals."""
    carried_from: int | None = None
    """For a carried input of a loop's body: the position of the result that feeds it in the next trip."""
    last_backward: int = -1
    """The index of the latest operation of a backward pass that it depends on."""

    @property
    def address(self) -> Address:
        return self.node.key, *(caller.node.key for caller in callers_of(self))


def callers_of(cell: Cell) -> Iterator[Cell]:
    """Yields the calls, loops and branches around a cell, innermost first."""
    caller = cell.caller
    while caller is not None:
        yield caller
        caller = caller.caller


class Cells:
    """All the cells of one graph. `cells_of` builds them once."""

    def __init__(self, main: Region) -> None:
        check_depth(main)
        self.name = main.name
        self.all: list[Cell] = []
        """In topological order. The cells of a body come before their caller."""
        self.memo: dict[object, object] = {}
        self._origin_within = functools.cache(Origin.within)
        self._origins_of = functools.cache(_origins_of)
        callers_first = regions(main)
        self._operation_counts = _operation_counts(callers_first)
        self._max_depth = _affordable_depth(callers_first)
        self.is_complete = True
        """Whether every call is expanded. In a huge program the deepest are not, and what is in them has no cells."""
        self.top, _ = self._expand(main, caller=None, base=NOWHERE, arguments=None, depth=0)
        """The cells of the main region."""
        del self._origin_within, self._origins_of  # These caches are large, and needed no more.
        self.inputs = [cell for cell in self.top if cell.node.kind == "input"]
        self.outputs = [cell for cell in self.top if cell.node.kind == "output"]

    @functools.cached_property
    def has_fusions(self) -> bool:
        return any(cell.node.op == "fusion" for cell in self.all)

    def _expand(
        self, region: Region, caller: Cell | None, base: Origin, arguments: list[Source | None] | None, depth: int
    ) -> tuple[list[Cell], list[Source | None]]:
        """Makes the cells of one call of a region, and returns them with the region's results.

        Args:
            region: What is called.
            caller: The cell that calls it, or None for the main region.
            base: The origin that the origins of the region's nodes are relative to.
            arguments: What each input receives, with None for a literal. None if that is not known.
            depth: The number of callers around it.
        """
        cells: list[Cell] = []
        # For each node: its cell, or the values that it stands for if it is wired through.
        values: list[Cell | list[Source | None]] = []
        argument_at = dict(zip(region.inputs, arguments, strict=True)) if arguments is not None else {}

        def source_of(operand: Operand) -> Source | None:
            if isinstance(operand, str):
                return None
            value = values[operand.node]
            if isinstance(value, Cell):
                return Source(value, operand.result)
            return value[0 if len(value) == 1 else operand.result]

        # A reducer is the small body of an HLO reduction or sort. XLA does not update its call stacks when it inlines
        # a call, so its cells take the origin of the reduction.
        is_reducer = caller is not None and arguments is None and bool(caller.node.instruction)
        for position, (node, origin) in enumerate(zip(region.nodes, self._origins_of(region), strict=True)):
            argument = argument_at.get(position)
            if position in argument_at and caller is not None and caller.is_wired_through:
                values.append([argument])
                continue
            if origin is NOWHERE or is_reducer:
                origin = caller.origin if caller else NOWHERE
            elif base is not NOWHERE:
                origin = self._origin_within(origin, base)
            cell = Cell(node, origin, caller, count=int(node.kind == "operation"))
            operands: list[Source | None] = [argument] if argument else list(map(source_of, node.operands))
            values.append(self._connect(cell, operands, base, depth))
            self._add(cell)
            cells.append(cell)
        return cells, [source_of(result) for result in region.results]

    def _connect(
        self, cell: Cell, operands: list[Source | None], base: Origin, depth: int
    ) -> Cell | list[Source | None]:
        """Expands the cell's bodies and adds its wires. Returns the cell, or for a plain call its body's results."""
        node = cell.node
        passed_to_bodies: set[int] = set()
        if node.bodies and depth >= self._max_depth:
            self.is_complete = False
            cell.count += sum(self._operation_counts[body.region] for body in node.bodies)
        elif node.bodies:
            cell.is_wired_through = _is_plain_call(node)
            for body in node.bodies:
                arguments = None if body.feeds is None else [operands[position] for position in body.feeds]
                body_base = cell.origin if body.relative else base
                inner_cells, results = self._expand(body.region, cell, body_base, arguments, depth + 1)
                cell.bodies += (inner_cells,)
                if cell.is_wired_through:
                    return results
                for number, source in enumerate(results):
                    if source:
                        returned_as = None if body.role == "cond" else number  # A loop does not return its condition.
                        cell.wires.append(Wire(source.cell, source.result, None, returned_as))
                for number, position in enumerate(body.carried):
                    inner_cells[body.region.inputs[position]].carried_from = number
                passed_to_bodies.update(body.feeds or ())
        for position, source in enumerate(operands):
            if source and position not in passed_to_bodies:
                cell.wires.append(Wire(source.cell, source.result, position))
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
    """Returns the operation that makes a fusion's result. For any other cell, returns the cell."""
    if cell.node.op != "fusion" or not cell.bodies:
        return cell
    return next((inner for inner in reversed(cell.bodies[0]) if inner.count and inner.node.op != "bitcast"), cell)


def _is_plain_call(node: Node) -> bool:
    """Returns whether a node only calls its body once, as `jit` does, so that wires can pass straight through it."""
    body: Body = node.bodies[0]
    results = body.region.results
    is_one_value = len(results) == 1 and not isinstance(results[0], str) and results[0].result == WHOLE
    returns_its_results = is_one_value or len(results) == len(node.types)
    does_work = any(inner.kind == "operation" for inner in body.region.nodes)
    return node.op in traits.PLAIN_CALLS and body.feeds is not None and returns_its_results and does_work


def _origins_of(region: Region) -> list[Origin]:
    """Returns each node's origin. Constants and the operations that XLA adds have none, so they take a neighbour's."""
    nodes = region.nodes
    origins = [node.origin if node.kind == "operation" else NOWHERE for node in nodes]
    missing = {i for i, node in enumerate(nodes) if origins[i] is NOWHERE and node.kind in ("operation", "constant")}
    if not missing:
        return origins
    # First choice: the origin of the earliest node that uses it.
    for index in reversed(range(len(nodes))):
        if origins[index] is NOWHERE:
            continue
        for operand in nodes[index].operands:
            if not isinstance(operand, str) and operand.node in missing:
                origins[operand.node] = origins[index]
    # Second choice: that of an operand. An element of a tuple belongs with the tuple in any case.
    for index in sorted(missing):
        if origins[index] is not NOWHERE and nodes[index].op != "get-tuple-element":
            continue
        for operand in nodes[index].operands:
            if not isinstance(operand, str) and origins[operand.node] is not NOWHERE:
                origins[index] = origins[operand.node]
                break
    return origins


def _operation_counts(callers_first: list[Region]) -> dict[Region, int]:
    """Returns the number of operations that each region has when all its calls are expanded."""
    counts: dict[Region, int] = {}
    for region in reversed(callers_first):
        operations = [node for node in region.nodes if node.kind == "operation"]
        counts[region] = len(operations) + sum(counts[body.region] for node in operations for body in node.bodies)
    return counts


def _affordable_depth(callers_first: list[Region]) -> int:
    """Returns how many levels of calls can be expanded before that adds more than `MAX_CELLS` cells."""
    main = callers_first[0]
    limit = MAX_CELLS + sum(len(region.nodes) for region in callers_first)
    call_counts, cell_count, depth = {main: 1}, len(main.nodes), 0
    while call_counts:
        deeper: dict[Region, int] = {}
        for region, calls in call_counts.items():
            for node in region.nodes:
                for body in node.bodies:
                    deeper[body.region] = deeper.get(body.region, 0) + calls
        cell_count += sum(len(region.nodes) * calls for region, calls in deeper.items())
        if cell_count > limit:
            break
        call_counts, depth = deeper, depth + 1
    return depth

"""Which operation a buffer is charged to: the one that computes its values, and not the loop that stacks them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, callers_of, cells_of, last_operation
from jaxloupe.core.graph import Node, Operand, Port, Region, regions
from jaxloupe.core.origin import NOWHERE

# The operand whose values each of these moves.
_MOVED = {
    **dict.fromkeys("broadcast concatenate convert copy dynamic-slice reshape reverse slice transpose".split(), 0),
    "dynamic-update-slice": 1,
}
# A GPU's stand-in for an array of zeros that is written before it is read.
_UNINITIALIZED = "AllocateBuffer"


class _Array(NamedTuple):
    caller: Cell | None
    node: Node
    part: int


class Authors:
    def __init__(self, main: Region) -> None:
        cells = cells_of(main).all
        self._cells = {(cell.caller, cell.node): cell for cell in cells}
        self._regions = {node: region for region in regions(main) for node in region.nodes}
        self._numbers = {r.nodes[i]: number for r in regions(main) for number, i in enumerate(r.inputs)}
        self._loops = _loops_of_users(cells)
        self._loop_sites = {loop.origin.call_site for loop in self._loops} - {()}
        self._fillers: dict[_Array, _Array] = {}
        """For a blank array that a loop starts from, that loop's result."""
        for loop in (cell for cell in cells if cell.node.op == "while" and cell.bodies):
            for part in range(len(loop.node.types)):
                result = _Array(loop.caller, loop.node, part)
                if self._is_written(loop, part):
                    for blank in self._blanks(self._operand(result, 0, part)):
                        self._fillers.setdefault(blank, result)

    def of(self, cell: Cell, part: int) -> Cell:
        """For one array of a cell's result. If a loop only moves an argument's values, that is the loop."""
        pending, seen, mover = [_Array(cell.caller, cell.node, part)], set(), None
        while pending:
            array = pending.pop()
            array = self._fillers.get(array, array)
            if array in seen:
                continue
            seen.add(array)
            found, sources = self._cells.get(array[:2]), self._sources(array)
            if found and found.count and not sources:
                if not self._is_moved_by_loop(found):
                    return found
                mover = mover or found
                sources = [self._operand(array, _MOVED[array.node.op], 0)]
            pending += reversed(sources)
        return mover or last_operation(cell)

    def _is_moved_by_loop(self, cell: Cell) -> bool:
        """JAX slices and stacks under the scan's own frames. XLA's copies have none, or those of something outside."""
        if cell.node.op not in _MOVED:
            return False
        if cell.node.params.get("by_scan"):
            return True
        around = [caller for caller in callers_of(cell) if caller.node.op in traits.CONTROL_FLOW]
        if self._loops.isdisjoint(around):  # The trips that unrolling leaves over are joined on outside.
            return cell.origin.call_site in self._loop_sites
        if around[0].node.op == "while" and around[0] not in self._loops:
            return False
        frames = cell.origin.frames
        return cell.node.origin is NOWHERE or frames == around[0].origin.frames[: len(frames)]

    def _sources(self, array: _Array) -> list[_Array]:
        """The same array under other names. Nothing if this is where it is written."""
        caller, node, part = array
        if node.kind == "input":
            if caller and caller.node.op == "while" and self._is_written(caller, part):
                return [_Array(caller.caller, caller.node, part), *self._passed(array)]
            return self._passed(array)
        cell = self._cells.get((caller, node))
        if cell and cell.bodies and node.op in ("call", "conditional", "fusion", "while"):
            bodies = (body.region for body in node.bodies if body.role != "cond")
            return [_array(cell, region, region.results[0], part) for region in bodies]
        if part < len(node.places) and (place := node.places[part]).kind == "view":
            return [self._operand(array, place.operand, place.part)]
        return []

    def _passed(self, parameter: _Array) -> list[_Array]:
        caller, node, part = parameter
        if caller is None:
            return []
        feeds = next(body.feeds for body in caller.node.bodies if body.region is self._regions[node])
        call = _Array(caller.caller, caller.node, 0)
        return [self._operand(call, feeds[self._numbers[node]], part)] if feeds else []

    def _operand(self, array: _Array, position: int, part: int) -> _Array:
        return _array(array.caller, self._regions[array.node], array.node.operands[position], part)

    def _is_written(self, loop: Cell, part: int) -> bool:
        """Whether the body does more than hand this part of the carry on."""
        body = loop.node.bodies[1].region
        array = _array(loop, body, body.results[0], part)
        while array.node.op in ("get-tuple-element", "tuple"):
            (array,) = self._sources(array)
        return array.node.kind != "input" or array.part != part

    def _blanks(self, array: _Array) -> list[_Array]:
        """The array and those that it is a copy of, if it holds one constant. Otherwise nothing."""
        copies = []
        while array.node.kind != "constant" and array.node.name != _UNINITIALIZED:
            copies.append(array)
            caller, node, part = array
            if node.op == "while" or (node.kind == "input" and caller and caller.node.op == "while"):
                loop = self._cells.get((caller, node)) if node.op == "while" else caller
                if loop is None or self._is_written(loop, part):
                    return []
                sources = [self._operand(_Array(loop.caller, loop.node, part), 0, part)]
            else:
                is_fill = node.op in ("broadcast", "copy")
                sources = [self._operand(array, 0, 0)] if is_fill else self._sources(array)
            if len(sources) != 1:
                return []
            (array,) = sources
        # The scalar that fills it may be used for anything else.
        return [own for own in (*copies, array) if own.node.types[own.part].shape]


def _array(caller: Cell | None, region: Region, operand: Operand, part: int) -> _Array:
    assert isinstance(operand, Port)
    return _Array(caller, region.nodes[operand.node], part)


def _loops_of_users(cells: Iterable[Cell]) -> set[Cell]:
    """Those with lines of their own inside. XLA also makes loops, of scatters for one, and JAX for random numbers."""
    return {
        loop
        for cell in cells
        if cell.caller and (frames := cell.origin.frames)
        for loop in callers_of(cell)
        if loop.node.op == "while" and frames != loop.origin.frames[: len(frames)]
    }

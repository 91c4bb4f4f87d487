"""Which operation a buffer is charged to: the one that computes its values, and not the loop that stacks them.

For the gradient of a scan, XLA allocates a blank array before the loop and writes one slice of it in each trip. The
operation that allocates it has the scan's line, which tells the user nothing. So we follow the array into the loop,
and back through the operations that only move its values, until we reach one that computes them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, callers_of, cells_of, last_operation
from jaxloupe.core.graph import Node, Operand, Port, Region, regions
from jaxloupe.core.origin import NOWHERE

# For each operation that only moves values: the operand that they come from.
_MOVED_OPERAND = {
    **dict.fromkeys("broadcast concatenate convert copy dynamic-slice reshape reverse slice transpose".split(), 0),
    "dynamic-update-slice": 1,
}
# A GPU's stand-in for an array of zeros that is written before it is read.
_UNINITIALIZED = "AllocateBuffer"


class _Array(NamedTuple):
    """One array of a node's result, at one of the places that calls reach the node."""

    caller: Cell | None
    node: Node
    part: int


class Producers:
    def __init__(self, main: Region) -> None:
        cells = cells_of(main).all
        self._cells = {(cell.caller, cell.node): cell for cell in cells}
        self._region_of: dict[Node, Region] = {}
        self._parameter_numbers: dict[Node, int] = {}
        for region in regions(main):
            self._region_of.update(dict.fromkeys(region.nodes, region))
            for number, index in enumerate(region.inputs):
                self._parameter_numbers[region.nodes[index]] = number
        self._user_loops = _user_loops(cells)
        self._user_loop_sites = {loop.origin.call_site for loop in self._user_loops} - {()}
        self._filled_by: dict[_Array, _Array] = {}
        """For a blank array that a loop starts from, that loop's result."""
        for cell in cells:
            if cell.node.op == "while" and cell.bodies:
                self._add_blanks_filled_by(cell)

    def of(self, cell: Cell, part: int) -> Cell:
        """Returns the producer of one array of a cell's result. If a loop only moves an argument, that is the loop."""
        pending = [_Array(cell.caller, cell.node, part)]
        seen = set()
        first_mover = None
        while pending:
            array = pending.pop()
            array = self._filled_by.get(array, array)
            if array in seen:
                continue
            seen.add(array)
            writer = self._cells.get((array.caller, array.node))
            sources = self._aliases(array)
            if writer and writer.count and not sources:
                if not self._is_moved_by_loop(writer):
                    return writer
                first_mover = first_mover or writer
                sources = [self._operand(array, _MOVED_OPERAND[array.node.op], 0)]
            pending += reversed(sources)
        return first_mover or last_operation(cell)

    def _add_blanks_filled_by(self, loop: Cell) -> None:
        """Records the constant-filled arrays that a loop starts from and then writes, as a scan does its stacks."""
        for part in range(len(loop.node.types)):
            if self._writes_carry(loop, part):
                result = _Array(loop.caller, loop.node, part)
                for blank in self._blanks(self._operand(result, 0, part)):
                    self._filled_by.setdefault(blank, result)

    def _is_moved_by_loop(self, cell: Cell) -> bool:
        """Returns whether the cell is a loop's own slicing, stacking or copying, and not the user's.

        JAX slices and stacks under the scan's own frames. XLA's copies have none, or those of something outside.
        """
        if cell.node.op not in _MOVED_OPERAND:
            return False
        if cell.node.params.get("by_scan"):
            return True
        enclosing = [caller for caller in callers_of(cell) if caller.node.op in traits.CONTROL_FLOW]
        if self._user_loops.isdisjoint(enclosing):  # The trips that unrolling leaves over are joined on outside.
            return cell.origin.call_site in self._user_loop_sites
        innermost = enclosing[0]
        if innermost.node.op == "while" and innermost not in self._user_loops:
            return False
        return cell.node.origin is NOWHERE or not _has_frames_beyond(cell, innermost)

    def _aliases(self, array: _Array) -> list[_Array]:
        """Returns the same array under earlier names, or nothing if this is where it is written."""
        caller, node, part = array
        if node.kind == "input":
            if caller and caller.node.op == "while" and self._writes_carry(caller, part):
                return [_Array(caller.caller, caller.node, part), *self._passed_to(array)]
            return self._passed_to(array)
        cell = self._cells.get((caller, node))
        if cell and cell.bodies and node.op in ("call", "conditional", "fusion", "while"):
            bodies = [body.region for body in node.bodies if body.role != "cond"]
            return [_array_of(cell, region, region.results[0], part) for region in bodies]
        if part < len(node.places) and node.places[part].kind == "view":
            place = node.places[part]
            return [self._operand(array, place.operand, place.part)]
        return []

    def _passed_to(self, parameter: _Array) -> list[_Array]:
        """Returns the caller's operand that a body's parameter receives, if there is one."""
        caller, node, part = parameter
        if caller is None:
            return []
        feeds = next(body.feeds for body in caller.node.bodies if body.region is self._region_of[node])
        if not feeds:
            return []
        call = _Array(caller.caller, caller.node, 0)
        return [self._operand(call, feeds[self._parameter_numbers[node]], part)]

    def _operand(self, array: _Array, position: int, part: int) -> _Array:
        return _array_of(array.caller, self._region_of[array.node], array.node.operands[position], part)

    def _writes_carry(self, loop: Cell, part: int) -> bool:
        """Returns whether the body does more than pass this part of the carry on."""
        body = loop.node.bodies[1].region
        array = _array_of(loop, body, body.results[0], part)
        while array.node.op in ("get-tuple-element", "tuple"):
            (array,) = self._aliases(array)
        return array.node.kind != "input" or array.part != part

    def _blanks(self, array: _Array) -> list[_Array]:
        """Returns the array and those that it is a copy of, if it is filled with one constant. Otherwise nothing."""
        chain = [array]
        while chain[-1].node.kind != "constant" and chain[-1].node.name != _UNINITIALIZED:
            sources = self._unchanged_sources(chain[-1])
            if len(sources) != 1:
                return []
            chain += sources
        # The scalar that fills it may be used for anything else.
        return [blank for blank in chain if blank.node.types[blank.part].rank > 0]

    def _unchanged_sources(self, array: _Array) -> list[_Array]:
        """Returns what the array is a copy, a broadcast or another name of."""
        caller, node, part = array
        if node.op in ("broadcast", "copy"):
            return [self._operand(array, 0, 0)]
        if node.op == "while":
            loop = self._cells.get((caller, node))
        elif node.kind == "input" and caller and caller.node.op == "while":
            loop = caller
        else:
            return self._aliases(array)
        if loop is None or self._writes_carry(loop, part):
            return []
        return [self._operand(_Array(loop.caller, loop.node, part), 0, part)]


def _array_of(caller: Cell | None, region: Region, operand: Operand, part: int) -> _Array:
    assert isinstance(operand, Port)
    return _Array(caller, region.nodes[operand.node], part)


def _has_frames_beyond(cell: Cell, caller: Cell) -> bool:
    """Returns whether the cell's call stack is anything but the caller's, or the outer part of that."""
    frames = cell.origin.frames
    return frames != caller.origin.frames[: len(frames)]


def _user_loops(cells: Iterable[Cell]) -> set[Cell]:
    """Returns the loops that have source lines inside. XLA makes others for scatters, and JAX for random numbers."""
    loops = set()
    for cell in cells:
        for caller in callers_of(cell):
            if caller.node.op == "while" and caller not in loops and _has_frames_beyond(cell, caller):
                loops.add(caller)
    return loops

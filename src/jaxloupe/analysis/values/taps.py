"""The places at which a marked program is watched."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.analysis.hoisted import hoisted_cells
from jaxloupe.analysis.values.lanes import in_idle_lanes
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.marks import LineMark, ReturnMark
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, callers_of, cells_of
from jaxloupe.core.figures import function_name
from jaxloupe.core.grouping import Numbered
from jaxloupe.core.origin import Scope
from jaxloupe.core.units import first_few
from jaxloupe.pytree.groups.marks import MembersTag
from jaxloupe.stages.jaxpr.graph import jaxpr_graph

By = Literal["module", "line", "function"]

MAX_TRIPS = 128
"""A longer scan is summed up."""
_MAX_NESTED_TRIPS = 1024
_OPENED = traits.CONTROL_FLOW | traits.PLAIN_CALLS | {"custom_vmap_call", "shard_map"}


class Around(NamedTuple):
    """A loop around a tap."""

    place: int
    trips: int | None
    """None if they are summed up."""
    is_reversed: bool = False
    """Whether it runs through its arrays from the end."""
    is_undoing: bool = False
    """Whether it is the backward pass of a scan, whose first trip belongs to that one's last."""


@dataclasses.dataclass(frozen=True)
class Tap:
    """One array that a module, a function or a line gives, or the gradient of one."""

    name: str
    backward: bool
    type: ArrayType
    place: int
    """Of its marker's cell, which also tells the order of execution."""
    loops: tuple[Around, ...]
    """Outermost first."""
    visit: int
    """The same for all arrays of one call, or of one run of a line."""
    classes: tuple[str, ...] = ()
    """Of the modules around it, outermost first."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(loop.trips for loop in self.loops if loop.trips is not None)


class Taps:
    def __init__(self, capture: Capture) -> None:
        self.cells = cells_of(jaxpr_graph(capture))
        markers = [cell for cell in self.cells.all if cell.node.op == traits.PROBE and _is_new(cell)]
        self._closed = {cell: closed for cell in markers if (closed := _closed_caller(cell))}
        self.markers = [cell for cell in markers if cell not in self._closed]
        self._idling = in_idle_lanes(self.markers, self.cells)
        hoisted = hoisted_cells(self.cells, capture)
        self.hoisted = {c: hoisted[c] for c in self.markers if c in hoisted and _loops(c) == _loops(hoisted[c])}
        """With the scan in whose every trip they would have had the same value."""
        entries = (entry for eqn in jaxprs.equations_in(capture.traced.jaxpr) for entry in stacks.source_of(eqn)[1])
        self._has_padding = any(isinstance(entry, MembersTag) and entry.is_padded for entry in entries)
        self.summed = _summed_loops(map(self._written_in, self.markers))

    def _written_in(self, cell: Cell) -> list[Cell]:
        return [self.hoisted[cell], *_loops(cell)] if cell in self.hoisted else _loops(cell)

    def notes(self, by: By) -> list[str]:
        wanted = ReturnMark if by == "module" else LineMark
        unseen = {closed.node.op for cell, closed in self._closed.items() if type(cell.node.params["mark"]) is wanted}
        notes = [f"What runs inside {' and '.join(sorted(unseen))} cannot be watched."] if unseen else []
        if any(caller.node.params.get("check_vma") is False for cell in self.markers for caller in callers_of(cell)):
            notes.append("In a shard_map with check_vma=False, every device's copy of a value counts.")
        if self._has_padding:
            notes.append("Members of a Groups run padded here, so their rows count the repeated edges too.")
        if names := list(dict.fromkeys(name for cell in self._idling for name, _ in _owners(cell, by))):
            notes.append(
                "Under vmap, a branch or a while loop also runs for examples that discard its result. Those count in"
                f" the rows of {first_few(names, 3)}."
            )
        return notes

    def of(self, by: By) -> list[Tap]:
        visits, met = Numbered(), Counter[Hashable]()
        found = []
        for cell in self.markers:
            mark, backward = cell.node.params["mark"], _role(cell) == "gradient"
            met[cell.caller, mark, backward] += 1  # `grad` spreads out a body that is called twice.
            for name, visit in _owners(cell, by):
                number = visits((cell.caller, id(visit), backward, met[cell.caller, mark, backward]))
                classes = tuple(step.class_name for step in cell.origin.modules)
                found.append(Tap(name, backward, cell.node.types[0], cell.index, self.loops_of(cell), number, classes))
        return found

    def loops_of(self, cell: Cell) -> tuple[Around, ...]:
        return tuple(map(self._around, reversed(self._written_in(cell))))

    def _around(self, loop: Cell) -> Around:
        if loop in self.summed:
            return Around(loop.index, None)
        return Around(loop.index, loop.node.params["length"], loop.node.params["reverse"], loop.origin.backward)


def _loops(cell: Cell) -> list[Cell]:
    """Innermost first."""
    return [caller for caller in callers_of(cell) if caller.node.op in traits.LOOPS]


def _is_new(marker: Cell) -> bool:
    """The backward pass computes values again, and under remat the gradients of an inner `grad` too."""
    if _role(marker) == "gradient":
        return Scope("rematted_computation") not in marker.origin.steps
    return _role(marker) == "value" and not marker.origin.backward


def _role(cell: Cell) -> str:
    return cell.node.params["role"]


def _owners(cell: Cell, by: By) -> Iterator[tuple[str, object]]:
    mark = cell.node.params["mark"]
    if isinstance(mark, ReturnMark):
        if by == "module" and (name := cell.origin.module):
            yield name, mark.result
    elif not cell.node.types[0].dtype.startswith(("f", "bf", "c")):
        return
    elif by == "line" and mark.leaves_line is not False:
        yield str(mark.line.frame), mark.line
    elif by == "function":
        calls = reversed(mark.returned_from) if _role(cell) == "gradient" else mark.returned_from
        yield from ((function_name(call.frame), call) for call in calls)


def _closed_caller(cell: Cell) -> Cell | None:
    inner = cell
    for caller in callers_of(cell):
        node = caller.node
        is_a_test = node.op == "while" and any(own is inner for own in caller.bodies[0])
        # Its rules need the call itself, and a second copy to watch would have the effects twice.
        is_custom = node.op.startswith("custom_") and node.has_effects
        if node.op not in _OPENED or is_a_test or is_custom or node.bodies[0].platforms is not None:
            return caller
        inner = caller
    return None


def _summed_loops(nests: Iterable[list[Cell]]) -> set[Cell]:
    """Of loops that have too many trips together, the outer ones are summed up."""
    inside: dict[Cell, list[Cell]] = {}
    for loops in nests:
        for depth, loop in enumerate(loops):
            inside.setdefault(loop, [])
            inside[loop] += loops[depth - 1 : depth] if depth else []
    trips: dict[Cell, int] = {}
    summed = set()
    for loop in sorted(inside, key=lambda loop: loop.index):  # A loop comes after those inside it.
        inner, length = max((trips[own] for own in inside[loop]), default=1), loop.node.params.get("length", math.inf)
        if length > MAX_TRIPS or length * inner > _MAX_NESTED_TRIPS:
            summed.add(loop)
        trips[loop] = inner if loop in summed else inner * length
    return summed

"""Finding the markers of the outputs that `keep=` asks for, and putting their arrays back together."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxloupe.analysis.values.taps import Taps
from jaxloupe.capture.marks import Hole, LineMark, ReturnMark, Visit
from jaxloupe.core.cells import Cell, callers_of
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Frame, Step

_NO_MARKER = -1
"""The place of an array that nothing reads, and that `grad` has therefore dropped."""


@dataclasses.dataclass(frozen=True)
class Kept:
    """What one call returned, or one array of a line."""

    name: str
    places: tuple[int, ...]
    """The place of each array's marker."""
    outline: Any = dataclasses.field(default=Hole(0), compare=False)
    """The output, with a `Hole` for each array."""
    steps: tuple[Step, ...] = dataclasses.field(default=(), compare=False)
    """The modules by whose paths and classes it can be asked for, besides its name."""

    def filled(self, arrays: Mapping[int, Any], ran: Mapping[int, Any]) -> Any:
        """Returns the output with its arrays, masked where a branch skipped it."""

        def fill(leaf: Any) -> Any:
            if type(leaf) is not Hole:
                return leaf
            place = self.places[leaf.number]
            array, flags = arrays.get(place), ran.get(place, True)
            if array is None or isinstance(flags, jax.core.Tracer) or np.all(flags):
                return array
            is_skipped = ~np.asarray(flags).reshape(flags.shape + (1,) * (array.ndim - flags.ndim))
            return np.ma.masked_array(array, np.broadcast_to(is_skipped, array.shape))

        return jax.tree.map(fill, self.outline)

    def has_run(self, ran: Mapping[int, Any]) -> bool:
        """Returns False only if it is certain that its branch was never taken."""
        all_flags = [ran[place] for place in self.places if place in ran]
        return not all_flags or any(isinstance(flags, jax.core.Tracer) or np.any(flags) for flags in all_flags)


def module_outputs(taps: Taps) -> list[Kept]:
    """Returns the output of every call of a module."""
    forward = (tap for tap in taps.of("module") if not tap.backward)
    outputs = []
    for call in grouped(forward, lambda tap: tap.visit).values():
        markers = [taps.cells.all[tap.place] for tap in call]
        place_of_hole = {marker.node.params["mark"].number: marker.index for marker in markers}
        outline, module = markers[0].node.params["mark"].call.result, markers[0].origin.innermost_module
        assert module is not None
        hole_count = sum(type(leaf) is Hole for leaf in jax.tree.leaves(outline))
        places = tuple(place_of_hole.get(number, _NO_MARKER) for number in range(hole_count))
        outputs.append(Kept(module.path, places, outline, (module,)))
    return outputs


def function_outputs(name: str, is_wanted: Callable[[Frame], bool], taps: Taps) -> list[Kept]:
    """Returns the output of every call of the wanted functions."""
    markers_by_mark = grouped(_line_markers(taps), lambda marker: marker.node.params["mark"])
    calls: dict[Visit, None] = {}
    for mark in markers_by_mark:
        calls.update(dict.fromkeys(mark.returned_from))
    outputs = []
    for call in calls:
        if not is_wanted(call.frame):
            continue
        # A body that JAX has cached has the same marks in each of its calls, so one mark may have several markers.
        markers_by_array = [markers_by_mark.get(mark, []) for mark in call.marks]
        if len(set(map(len, markers_by_array))) > 1:
            raise ValueError(f"Cannot keep {name!r}: it returns an array that it does not compute, or nothing reads.")
        for markers in zip(*markers_by_array, strict=True):
            outputs.append(Kept(name, tuple(marker.index for marker in markers), call.result))
    return outputs


def outputs_of(name: str, part: Collection[Cell], taps: Taps) -> list[Kept]:
    """Returns the arrays that leave a part of the program, such as a scope or a line."""

    def is_used_outside(cell: Cell) -> bool:
        for user in cell.users:
            if user.origin.backward:
                continue
            # A module's marker only passes the array on.
            is_passed_on = isinstance(user.node.params.get("mark"), ReturnMark)
            if is_used_outside(user) if is_passed_on else user not in part:
                return True
        return False

    outputs = []
    for marker in _line_markers(taps):
        may_leave = marker in part and marker.node.params["mark"].leaves_line is not False
        if may_leave and (not marker.users or is_used_outside(marker)):
            outputs.append(Kept(name, (marker.index,)))
    return outputs


def _line_markers(taps: Taps) -> Iterator[Cell]:
    """Yields those on values, and not on gradients."""
    for marker in taps.markers:
        if marker.node.params["role"] == "value" and isinstance(marker.node.params["mark"], LineMark):
            yield marker


def refuse_while_loops(kept: Sequence[Kept], taps: Taps) -> None:
    for output in kept:
        marker = taps.cells.all[max(output.places)]
        if any(caller.node.op == "while" for caller in callers_of(marker)):
            raise ValueError(
                f"Cannot keep {output.name}: it runs in a while loop, whose number of trips is not known ahead."
            )

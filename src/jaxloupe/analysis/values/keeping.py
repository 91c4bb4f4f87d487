"""The real arrays that `keep=` asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxloupe.analysis.values.taps import Taps
from jaxloupe.capture.marks import Hole, LineMark, ReturnMark
from jaxloupe.core.cells import Cell, callers_of
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Frame, Step


@dataclasses.dataclass(frozen=True)
class Kept:
    """What one call returned, or one array of a line."""

    name: str
    places: tuple[int, ...]
    outline: Any = dataclasses.field(default=Hole(0), compare=False)
    steps: tuple[Step, ...] = dataclasses.field(default=(), compare=False)
    """What it answers to."""

    def filled(self, arrays: Mapping[int, Any], ran: Mapping[int, Any]) -> Any:
        def array_at(place: int) -> Any:
            array, flags = arrays.get(place), ran.get(place, True)
            if array is None or isinstance(flags, jax.core.Tracer) or np.all(flags):
                return array
            skipped = ~np.asarray(flags).reshape(flags.shape + (1,) * (array.ndim - flags.ndim))
            return np.ma.masked_array(array, np.broadcast_to(skipped, array.shape))

        return jax.tree.map(
            lambda leaf: array_at(self.places[leaf.number]) if type(leaf) is Hole else leaf, self.outline
        )

    def has_run(self, ran: Mapping[int, Any]) -> bool:
        flags = [ran[place] for place in self.places if place in ran]
        return any(isinstance(flag, jax.core.Tracer) or np.any(flag) for flag in flags) or not flags


def module_outputs(taps: Taps) -> list[Kept]:
    """An array that nothing reads may be gone after `grad`, and has the place -1."""
    calls: dict[int, dict[int, Cell]] = {}
    cells = {cell.index: cell for cell in taps.markers}
    for tap in taps.of("module"):
        if not tap.backward:
            calls.setdefault(tap.visit, {})[cells[tap.place].node.params["mark"].number] = cells[tap.place]
    found = []
    for own in calls.values():
        cell = next(iter(own.values()))
        (outline,), ref = cell.node.params["mark"].result, cell.origin.innermost_module
        count = sum(type(leaf) is Hole for leaf in jax.tree.leaves(outline))
        places = tuple(own[number].index if number in own else -1 for number in range(count))
        assert ref is not None
        found.append(Kept(ref.path, places, outline, (ref,)))
    return found


def function_outputs(name: str, is_wanted: Callable[[Frame], bool], taps: Taps) -> list[Kept]:
    values = (cell for cell in taps.markers if cell.node.params["role"] == "value")
    cells = grouped(values, lambda cell: cell.node.params["mark"])
    found = []
    for call in dict.fromkeys(call for mark in cells if isinstance(mark, LineMark) for call in mark.returned_from):
        if is_wanted(call.frame):
            # A body that JAX has cached has the same marks in each of its calls.
            each = [cells.get(mark, []) for mark in call.marks]
            if len(set(map(len, each))) > 1:
                raise ValueError(
                    f"Cannot keep {name!r}: it returns an array that it does not compute, or nothing reads."
                )
            found += [Kept(name, tuple(cell.index for cell in own), call.result) for own in zip(*each, strict=True)]
    return found


def outputs_of(name: str, part: Collection[Cell], taps: Taps) -> list[Kept]:
    """The arrays that leave a part of the program, such as a scope or a line."""

    def leaves(cell: Cell) -> bool:
        users = [user for user in cell.users if not user.origin.backward]
        is_passed_on = [isinstance(user.node.params.get("mark"), ReturnMark) for user in users]
        return any(leaves(u) if passes else u not in part for u, passes in zip(users, is_passed_on, strict=True))

    values = (cell for cell in taps.markers if cell in part and cell.node.params["role"] == "value")
    marked = [(cell, mark) for cell in values if isinstance(mark := cell.node.params["mark"], LineMark)]
    found = [cell for cell, mark in marked if mark.leaves_line is not False and (leaves(cell) or not cell.users)]
    return [Kept(name, (cell.index,)) for cell in found]


def refuse_while_loops(kept: Sequence[Kept], taps: Taps) -> None:
    for own in kept:
        if any(caller.node.op == "while" for caller in callers_of(taps.cells.all[max(own.places)])):
            raise ValueError(
                f"Cannot keep {own.name}: it runs in a while loop, whose number of trips is not known ahead."
            )

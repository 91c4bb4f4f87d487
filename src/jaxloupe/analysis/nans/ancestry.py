"""Finding the trip in which a NaN entered a loop's carry, without following it through every trip.

An element that has been NaN for a thousand trips may have been overwritten by a new NaN on the way. So we mark the NaNs
of an earlier carry, run the loop forward with shadows, and see whether a mark arrives. Bisection then gives the
earliest trip, and the element in it, from which one does. `shadows.py` says what a shadow is.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxloupe.analysis.nans.elements import Index, Symptom, in_place_of, index_of, is_inexact
from jaxloupe.analysis.nans.replay import Replay
from jaxloupe.analysis.nans.runner import Runner
from jaxloupe.analysis.nans.shadows import HARMLESS, Shadowed, run_with_shadows
from jaxloupe.run.loops import Loop


class Carried(NamedTuple):
    """One element of the carry with which a trip begins."""

    trip: int
    position: int
    """Which array of the carry it is in."""
    at: Index
    part: str | None
    """`"real"` or `"imag"` if the element is complex."""


class _Suspects(NamedTuple):
    """Some elements of one array of a carry."""

    position: int
    part: str | None
    flat_indices: Int[np.ndarray, " n"]


class Ancestry:
    """Searches the earlier trips of one loop for the element that a NaN, or another symptom, came from."""

    def __init__(self, loop: Loop, replay: Replay, runner: Runner, symptom: Symptom) -> None:
        self._loop, self._replay, self._runner, self._symptom = loop, replay, runner, symptom.within(None)
        self._floats = [position for position, value in enumerate(loop.initial_carry) if is_inexact(value)]

    def oldest_ancestor(self, target: Carried) -> Carried:
        """Returns the earliest element that `target` is proved to descend from. That may be `target` itself."""
        trip = self._first_trip_that_reaches(target)
        if trip == target.trip:
            return target
        suspects = self._suspects(trip)
        total = sum(len(group.flat_indices) for group in suspects)
        if total == 1:
            return self._nth(trip, suspects, 0)

        # Most often it has stayed in its place.
        same_place = target._replace(trip=trip)
        if self._shows(same_place) and self._reaches(trip, self._suspects_at(same_place), target):
            return same_place

        def first_ones_reach(count: int) -> bool:
            return self._reaches(trip, _first(suspects, count), target)

        # The ancestor is the last of the fewest leading suspects that reach the target.
        count = 1 if first_ones_reach(1) else _first_true(first_ones_reach, 1, total)
        return self._nth(trip, suspects, count - 1)

    def guessed_ancestor(self, target: Carried) -> Carried:
        """Guesses an ancestor without shadows: an element in the first trip that `target`'s array has the symptom."""

        def suspects_in(trip: int) -> list[_Suspects]:
            return [group for group in self._suspects(trip) if group.position == target.position]

        trip = _first_true(lambda trip: bool(suspects_in(trip)), 0, target.trip)
        same_place = target._replace(trip=trip)
        return same_place if trip == target.trip or self._shows(same_place) else self._nth(trip, suspects_in(trip), 0)

    def _first_trip_that_reaches(self, target: Carried) -> int:
        def reaches_from(trip: int) -> bool:
            return self._reaches(trip, self._suspects(trip), target)

        # Each test runs the loop, so first try the likely answer: the trip since which this element has had it.
        likely = _first_true(lambda trip: self._shows(target._replace(trip=trip)), 0, target.trip)
        low, high = 0, target.trip
        for trip in (likely, likely - 1):
            if low <= trip < high:
                low, high = (low, trip) if reaches_from(trip) else (trip + 1, high)
        return _first_true(reaches_from, low, high)

    def _shows(self, element: Carried) -> bool:
        array = self._replay.carry_before(element.trip)[element.position]
        return self._symptom.within(element.part).shows(array, element.at)

    def _suspects(self, trip: int) -> list[_Suspects]:
        """Returns all the elements that have the symptom when this trip begins."""
        suspects = []
        for position, array in enumerate(self._replay.carry_before(trip)):
            for part in _parts(array):
                mask = self._symptom.within(part).mask(array)
                if mask is not None:
                    suspects.append(_Suspects(position, part, np.flatnonzero(mask)))
        return suspects

    def _suspects_at(self, element: Carried) -> list[_Suspects]:
        array = self._loop.initial_carry[element.position]
        flat_indices = np.array([np.ravel_multi_index(element.at, np.shape(array)) if element.at else 0])
        parts = [element.part] if element.part and np.iscomplexobj(array) else _parts(array)
        return [_Suspects(element.position, part, flat_indices) for part in parts]

    def _nth(self, trip: int, suspects: Sequence[_Suspects], number: int) -> Carried:
        """Returns the suspect at position `number`, counting through all the groups."""
        position, part, flat_indices = _first(suspects, number + 1)[-1]
        return Carried(trip, position, index_of(flat_indices[-1], np.shape(self._loop.initial_carry[position])), part)

    def _reaches(self, trip: int, suspects: Sequence[_Suspects], target: Carried) -> bool:
        """Returns whether `target` descends from any of these elements of an earlier trip's carry."""
        if not suspects:
            return False
        carry = self._replay.carry_before(trip)
        shadows = []
        for position in self._floats:
            shadows.append(_shadow(carry[position], [group for group in suspects if group.position == position]))
        run_trips = self._loop.jitted(("shadows", self._symptom), self._run_trips)
        shadows = run_trips(self._loop.operands, carry, shadows, trip, target.trip)
        return self._symptom.within(target.part).shows(shadows[self._floats.index(target.position)], target.at)

    def _run_trips(self, operands: list[Any], carry: list[Any], shadows: list[Any], first: Any, end: Any) -> list[Any]:
        """Returns the shadows of the carry's float arrays after these trips."""
        loop, jaxpr = self._loop, self._loop.body.jaxpr
        # A shadow has the type of its array.
        input_atoms = [*jaxpr.invars, *(jaxpr.invars[loop.carried_inputs[position]] for position in self._floats)]
        output_atoms = [*jaxpr.outvars[: loop.num_carry], *(jaxpr.outvars[position] for position in self._floats)]
        key = ("shadows of a body", id(loop.eqn), self._symptom)

        def step(trip: Any, state: list[Any]) -> list[Any]:
            carry, shadows = state[: loop.num_carry], state[loop.num_carry :]
            inputs = [*loop.body_inputs(operands, carry, trip), *shadows]
            results = self._runner.run_function(key, self._run_body, input_atoms, output_atoms, inputs)
            return loop.in_running_lanes(operands, carry, results, state)

        return loop.repeat(first, end, step, [*carry, *shadows])[loop.num_carry :]

    def _run_body(self, values: list[Any]) -> list[Any]:
        """Takes the body's inputs and then the carry's shadows. Returns the next carry and then its shadows."""
        loop, num_inputs = self._loop, len(self._loop.body.jaxpr.invars)
        shadowed_inputs = [loop.carried_inputs[position] for position in self._floats]
        shadows = dict(zip(shadowed_inputs, values[num_inputs:], strict=True))
        inputs = [Shadowed(value, shadows.get(i)) for i, value in enumerate(values[:num_inputs])]
        carry = run_with_shadows(loop.body, inputs, self._symptom)[: loop.num_carry]
        return [*(result.value for result in carry), *(carry[position].filled().shadow for position in self._floats)]


def _first_true(predicate: Callable[[int], bool], start: int, stop: int) -> int:
    """Bisects for the first number in the range from which on `predicate` holds. Returns `stop` if there is none."""
    return start + bisect.bisect(range(start, stop), False, key=predicate)


def _parts(array: Any) -> list[str | None]:
    return ["real", "imag"] if is_inexact(array) and np.iscomplexobj(array) else [None]


def _first(suspects: Sequence[_Suspects], count: int) -> list[_Suspects]:
    """Returns the first `count` elements of all the groups together."""
    groups = []
    for group in suspects:
        if count > 0:
            groups.append(group._replace(flat_indices=group.flat_indices[:count]))
        count -= len(group.flat_indices)
    return groups


def _shadow(array: Any, marked: Sequence[_Suspects]) -> Any:
    """Returns a shadow that has the array's values at the marked elements, and a harmless number elsewhere."""
    values = np.asarray(array)
    shadow = np.empty(values.shape, values.dtype)
    for part in _parts(values):
        _view(shadow, part)[...] = HARMLESS
    for _, part, flat_indices in marked:
        _view(shadow, part).flat[flat_indices] = _view(values, part).flat[flat_indices]
    return in_place_of(array, shadow)


def _view(array: np.ndarray, part: str | None) -> np.ndarray:
    return array if part is None else getattr(array, part)

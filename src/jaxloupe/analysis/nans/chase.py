"""Following one element backward through a program, for as long as it shows a symptom."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.analysis.nans.elements import EXTREMES, INFINITY, NAN, Element, Index, Symptom
from jaxloupe.analysis.nans.levels import Doubt, Level, Nesting, Spot
from jaxloupe.call.frames import is_hidden
from jaxloupe.core import traits
from jaxloupe.core.origin import Origin


class Footprint(NamedTuple):
    """What a chase remembers of a step. It holds no arrays."""

    nesting: Nesting
    name_stack: tuple[Any, ...]
    shape: tuple[int, ...]
    at: Index
    backward: bool


class Step(NamedTuple):
    """An operation that a chase passes, with the element of its result that is followed."""

    level: Level
    element: Element

    @property
    def op(self) -> str:
        return self.element.eqn.primitive.name

    @property
    def origin(self) -> Origin:
        return self.level.origin(self.element.eqn)

    @property
    def footprint(self) -> Footprint:
        nesting, element = self.level.nesting, self.element
        name_stack = nesting.name_stack + stacks.source_of(element.eqn)[1]
        return Footprint(nesting, name_stack, element.shape, element.local_index, self.origin.backward)

    def cause(self, effect: Symptom, symptom: Symptom, *, newest: bool = False) -> Spot | None:
        """Returns the operand's element that has `symptom`, and brings about this element's `effect`."""
        eqn = self.element.eqn
        order = self.level.oldest_first(eqn, symptom)
        cause = self.element.cause(effect, symptom, order[::-1] if newest else order)
        if cause is None:
            return None
        position, at = cause
        return Spot(self.level, eqn.invars[position], at, self.element.operand_part)


class _Fork(NamedTuple):
    """A step at which two equal infinities met, with the one that was not followed."""

    other: Spot
    step: Step
    trail_length: int


class Chase:
    """Iterating over a chase runs it, and yields the operations that it passes.

    Attributes:
        end: The argument or constant in which it ended. If this is None, `last_step` made the symptom.
        trail: A footprint of each step so far.
        doubt: Set if a step through a loop may have been wrong.
    """

    def __init__(self, start: Spot, symptom: Symptom) -> None:
        self.symptom, self._start = symptom, start
        self.end: Spot | None = None
        self.last_step: Step | None = None
        self.trail: list[Footprint] = []
        self.doubt: Doubt | None = None
        self._fork: _Fork | None = None

    def __iter__(self) -> Iterator[Step]:
        spot: Spot | None = self._start
        while spot is not None:
            self.doubt = spot.doubt or self.doubt
            eqn = spot.level.producer(spot.atom)
            if eqn is None:
                spot = self._beyond_input(spot)
                continue
            inside = spot.level.inside(eqn, spot)
            # Compiled as a whole, a body may round otherwise than step by step. Then it is taken as one operation.
            if inside is not None and inside.shows(self.symptom):
                spot = inside
                continue
            step = self._record_step(eqn, spot)
            yield step
            spot = step.cause(self.symptom, self.symptom)
            if spot is not None and self.symptom == INFINITY and step.op in EXTREMES:
                other = step.cause(INFINITY, INFINITY, newest=True)
                if other is not None and other.atom is not spot.atom:
                    self._fork = _Fork(other, step, len(self.trail))

    def finish(self) -> None:
        for _ in self:
            pass

    def _record_step(self, eqn: JaxprEqn, spot: Spot) -> Step:
        level, result = spot.level, eqn.outvars.index(spot.atom)
        self.last_step = Step(level, Element(eqn, level.operands(eqn), result, spot.at, level.runner.run, spot.part))
        self.trail.append(self.last_step.footprint)
        return self.last_step

    def _beyond_input(self, spot: Spot) -> Spot | None:
        """Returns where an input or a constant of a body came from. If there is no such place, it ends the chase."""
        level = spot.level
        position = position_of(spot.atom, level.jaxpr.invars)
        if position is not None and level.entrance is not None:
            return level.entrance.leave(position, spot, self.symptom)
        operand = self._operand_behind_constant(level)
        if operand is not None:
            return operand
        if position is None and self._fork is not None:
            # A bound of infinity, as in `clip(x, 0, inf)`, only lets one through that something else made.
            fork, self._fork = self._fork, None
            self.last_step = fork.step
            del self.trail[fork.trail_length :]
            return fork.other
        self.end = spot
        return None

    def _operand_behind_constant(self, level: Level) -> Spot | None:
        """Returns the operand that made a function of JAX's return a constant, if this level is such a function.

        `jnp.median`, `jnp.hypot` and others answer a NaN or an infinity in their input with a constant one.
        """
        entrance, definition = level.entrance, jaxprs.definition_of(level.jaxpr)
        if self.symptom not in (NAN, INFINITY) or entrance is None:
            return None
        if definition is None or not is_hidden(definition[0]) or entrance.eqn.primitive.name not in traits.PLAIN_CALLS:
            return None
        outside, eqn = entrance.outside, entrance.eqn
        result, at = level.entered_for
        call = Element(eqn, outside.operands(eqn), result, at, outside.runner.run, part=None)
        return Step(outside, call).cause(self.symptom, self.symptom)


def position_of(atom: Any, atoms: list[Any]) -> int | None:
    return next((position for position, other in enumerate(atoms) if other is atom), None)

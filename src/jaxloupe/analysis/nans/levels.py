"""Stepping into and out of bodies while a NaN is followed back to its cause, which `chase.py` calls a chase.

A level is one run of one body. A chase enters the body of a call or a loop by a result, and leaves it by an input. The
symptom is what it follows, such as being NaN or infinite.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxloupe._compat import equations, jaxprs, stacks
from jaxloupe.analysis.nans.ancestry import Ancestry, Carried
from jaxloupe.analysis.nans.elements import Index, Symptom
from jaxloupe.analysis.nans.replay import Replay
from jaxloupe.analysis.nans.runner import Runner
from jaxloupe.analysis.nans.shards import ShardRunner
from jaxloupe.analysis.nans.store import Store
from jaxloupe.capture.origins import OriginReader
from jaxloupe.core import traits
from jaxloupe.core.origin import NOWHERE, Origin

_SEARCH_AFTER_TRIPS = (8, 32, 128)
"""Once an element has been followed through this many trips of a loop, its oldest ancestor is searched for."""
_GUESS_AFTER_TRIPS = 256
"""By then the searches have lost track of it, and following it through every trip could take hours."""


class Doubt(enum.Enum):
    """A reason why a step from one trip of a loop to an earlier one may be wrong."""

    SKIPPED_TRIPS = enum.auto()
    ROUNDING = enum.auto()


class Spot(NamedTuple):
    """One element of one variable in one run of a body."""

    level: Level
    atom: Any
    at: Index
    part: str | None = None
    """The part that is followed, if the element is complex."""
    doubt: Doubt | None = None

    @property
    def array(self) -> Any:
        return self.level.read(self.atom)

    def shows(self, symptom: Symptom) -> bool:
        return symptom.within(self.part).shows(self.array, self.at)


class Nesting(NamedTuple):
    """Where a level is in the program. It holds no arrays, so that it can outlive the level."""

    jaxpr: Jaxpr
    parent: Nesting | None = None
    caller: Origin = NOWHERE
    name_stack: tuple[Any, ...] = ()
    """The name stacks of all its callers, joined."""
    iterations: tuple[int, ...] = ()
    """The iteration of each enclosing loop, outermost first."""


class Entrance(NamedTuple):
    """How a body was reached."""

    outside: Level
    eqn: JaxprEqn
    leave: Callable[[int, Spot, Symptom], Spot]
    """Takes an input's position, an element of that input and its symptom. Returns where the element came from."""
    iteration: tuple[int, ...] = ()
    """It has one number for a loop, and is empty otherwise."""
    carried_inputs: range = range(0)


class Level:
    """One run of a body, as far as the `wanted` results need it."""

    entered_for: tuple[int, Index]
    """The result, and the element of it, that the chase came in by."""

    def __init__(
        self,
        body: jaxprs.SubJaxpr,
        inputs: Sequence[Any],
        wanted: Sequence[Any],
        runner: Runner,
        origins: OriginReader,
        entrance: Entrance | None = None,
    ) -> None:
        self.jaxpr, self.runner, self.entrance, self._origins = body.jaxpr, runner, entrance, origins
        self._store = Store(body, inputs, runner, wanted)
        self.read, self.producer = self._store.read, self._store.producer
        self._onsets: dict[Symptom, dict[int, int]] = {}
        self.nesting: Nesting = Nesting(body.jaxpr) if entrance is None else _nesting_of(body, entrance)

    def operands(self, eqn: JaxprEqn) -> list[Any]:
        return [self.read(atom) for atom in eqn.invars]

    def origin(self, eqn: JaxprEqn) -> Origin:
        return self._origins.of(eqn, self.entrance is not None).within(self.nesting.caller)

    def oldest_first(self, eqn: JaxprEqn, symptom: Symptom) -> list[int]:
        """Returns the operands' positions, sorted by how early the symptom appears upstream of each.

        If two operands are to blame, the older one is the one to fix.
        """
        if len(eqn.invars) == 1:
            return [0]
        if symptom not in self._onsets:
            self._onsets[symptom] = self._onsets_of(symptom)
        never = len(self.jaxpr.eqns)
        onsets = [self._onsets[symptom].get(id(atom), never) for atom in eqn.invars]
        return sorted(range(len(onsets)), key=onsets.__getitem__)

    def _onsets_of(self, symptom: Symptom) -> dict[int, int]:
        """Returns, by the id of each variable that has the symptom, the number of the equation where that began."""
        carried_inputs = self.entrance.carried_inputs if self.entrance else ()
        onsets = {}
        for position, var in enumerate(self.jaxpr.invars):
            if self._store.has(var, symptom):
                # Inputs are older than any equation, and what an earlier trip left is the oldest.
                onsets[id(var)] = -2 if position in carried_inputs else -1
        for number, eqn in enumerate(self._store.eqns):
            onset = min((onsets.get(id(atom), number) for atom in eqn.invars), default=number)
            onsets.update((id(var), onset) for var in eqn.outvars if self._store.has(var, symptom))
        return onsets

    def inside(self, eqn: JaxprEqn, spot: Spot) -> Spot | None:
        """Returns where the body of a call, a branch or a loop makes this element of the equation's results.

        It returns None if the equation has no body that can be run step by step.
        """
        name, result = eqn.primitive.name, eqn.outvars.index(spot.atom)
        if name in traits.LOOPS:
            return _LoopVisit(self, eqn).enter(result, spot.at, spot.part)
        if name == "shard_map":
            return None if self.runner.axes else self._inside_shard_map(eqn, result, spot)

        solver = equations.solver_of(eqn)
        bodies = [solver] if solver else jaxprs.bodies_of(eqn)
        if not bodies:
            return None
        operands, body = self.operands(eqn), bodies[0]
        if name == "cond":
            device = spot.at[: len(self.runner.axes)]
            body = bodies[int(np.clip(np.asarray(operands[0])[device], 0, len(bodies) - 1))]
        feeds = body.feeds
        if feeds is None:
            return None

        def leave(position: int, inner: Spot, symptom: Symptom) -> Spot:
            return Spot(self, eqn.invars[feeds[position]], inner.at, inner.part)

        inputs = [operands[position] for position in feeds]
        return self.enter(body, inputs, result, spot.at, spot.part, Entrance(self, eqn, leave))

    def _inside_shard_map(self, eqn: JaxprEqn, result: int, spot: Spot) -> Spot:
        (body,) = jaxprs.bodies_of(eqn)
        runner = ShardRunner(eqn, self.runner.splits_bodies)
        specs, block_types = eqn.params["in_specs"], [var.aval for var in body.jaxpr.invars]

        def leave(position: int, inner: Spot, symptom: Symptom) -> Spot:
            at = runner.global_index(inner.at, specs[position], block_types[position])
            return Spot(self, eqn.invars[position], at, inner.part)

        inputs = list(map(runner.blocks, self.operands(eqn), specs, block_types))
        at = runner.block_index(spot.at, eqn.params["out_specs"][result], body.jaxpr.outvars[result].aval)
        return self.enter(body, inputs, result, at, spot.part, Entrance(self, eqn, leave), runner)

    def enter(
        self,
        body: jaxprs.SubJaxpr,
        inputs: Sequence[Any],
        result: int,
        at: Index,
        part: str | None,
        entrance: Entrance,
        runner: Runner | None = None,
    ) -> Spot:
        """Runs a body as a new level, and returns an element of one of its results."""
        atom = body.jaxpr.outvars[result]
        level = Level(body, inputs, [atom], runner or self.runner, self._origins, entrance)
        level.entered_for = result, at
        return Spot(level, atom, at, part)


def _nesting_of(body: jaxprs.SubJaxpr, entrance: Entrance) -> Nesting:
    parent = entrance.outside.nesting
    name_stack = parent.name_stack + stacks.source_of(entrance.eqn)[1]
    caller = entrance.outside.origin(entrance.eqn)
    return Nesting(body.jaxpr, parent, caller, name_stack, parent.iterations + entrance.iteration)


class _LoopVisit:
    """The way of one chase back through the trips of one loop. Each trip that it looks into is a level."""

    def __init__(self, outside: Level, eqn: JaxprEqn) -> None:
        self._outside, self._eqn = outside, eqn
        self._loop = outside.runner.loop(eqn, outside.operands(eqn))
        self._replay = Replay(self._loop)
        self._trips_followed = 0

    def enter(self, result: int, at: Index, part: str | None) -> Spot:
        """Returns where this element of the loop's results is made."""
        loop = self._loop
        if result < loop.num_carry:
            return self._source_of(Carried(loop.trip_count(at), result, at, part))
        device, position, index = at[: loop.mesh_rank], at[loop.mesh_rank], at[loop.mesh_rank + 1 :]
        return self._result_of_trip(loop.position(position), result, (*device, *index), part)

    def _source_of(self, element: Carried) -> Spot:
        if element.trip > 0:
            return self._result_of_trip(element.trip - 1, element.position, element.at, element.part)
        return Spot(self._outside, self._eqn.invars[self._loop.num_consts + element.position], element.at, element.part)

    def _result_of_trip(self, trip: int, result: int, at: Index, part: str | None) -> Spot:
        loop = self._loop
        inputs = loop.body_inputs(loop.operands, self._replay.carry_before(trip), trip)
        # The index of the slice is the same for a forward trip and for the backward trip that belongs to it.
        iteration = (loop.position(trip),)
        leave = functools.partial(self._leave_trip, trip)
        entrance = Entrance(self._outside, self._eqn, leave, iteration, loop.carried_inputs)
        return self._outside.enter(loop.body, inputs, result, at, part, entrance)

    def _leave_trip(self, trip: int, position: int, spot: Spot, symptom: Symptom) -> Spot:
        loop, at = self._loop, spot.at
        if position in loop.carried_inputs:
            return self._follow_carry(Carried(trip, loop.carried_inputs.index(position), at, spot.part), symptom)
        if position >= loop.carried_inputs.stop:  # It is a slice of a scanned array.
            at = (*at[: loop.mesh_rank], loop.position(trip), *at[loop.mesh_rank :])
        assert loop.body.feeds is not None
        return Spot(self._outside, self._eqn.invars[loop.body.feeds[position]], at, spot.part)

    def _follow_carry(self, element: Carried, symptom: Symptom) -> Spot:
        """Returns where an element of the carry was made: in the trip before, or in one that a search skips to."""
        self._trips_followed += 1
        doubt = None
        # A search has to compile the body, which is not worth it for a few trips.
        if element.trip > _SEARCH_AFTER_TRIPS[0]:
            ancestry = Ancestry(self._loop, self._replay, self._outside.runner, symptom)
            if self._trips_followed in _SEARCH_AFTER_TRIPS:
                element = ancestry.oldest_ancestor(element)
            elif self._trips_followed % _GUESS_AFTER_TRIPS == 0:
                element, doubt = ancestry.guessed_ancestor(element), Doubt.SKIPPED_TRIPS
        source = self._source_of(element)
        # The carry comes from compiled trips, and the trip before it has now run operation by operation.
        return source._replace(doubt=doubt if source.shows(symptom) else Doubt.ROUNDING)

"""The values of one run of a body, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxloupe._compat import equations, jaxprs
from jaxloupe.analysis.nans.elements import Symptom, symptoms_of
from jaxloupe.analysis.nans.runner import Runner
from jaxloupe.core import traits

_MIN_SEGMENT_BYTES = 2**26
_NEVER_RUN_AGAIN = traits.LOOPS | traits.CALLBACKS


class Store:
    """Runs the equations that the `wanted` results need, and gives the value of any of their variables.

    It works like gradient checkpointing. The equations are cut into segments, and only the values that one segment
    hands to a later one are kept. Reading another value runs its segment again. A chase goes backward, so that happens
    about once for each segment. All the dicts are keyed by the id of a variable, since a literal cannot be hashed.
    """

    def __init__(self, body: jaxprs.SubJaxpr, inputs: Sequence[Any], runner: Runner, wanted: Sequence[Any]) -> None:
        self._runner = runner
        self.eqns = _needed_equations(body.jaxpr.eqns, wanted)
        self._segments = _split_into_segments(self.eqns)
        self._producers: dict[int, JaxprEqn] = {}
        self._segment_numbers: dict[int, int] = {}
        for number, segment in enumerate(self._segments):
            for eqn in segment:
                for var in eqn.outvars:
                    self._producers[id(var)], self._segment_numbers[id(var)] = eqn, number

        variables, values = (*body.jaxpr.constvars, *body.jaxpr.invars), (*runner.constants(body), *inputs)
        self._kept = {id(var): value for var, value in zip(variables, values, strict=True)}
        self._current: dict[int, Any] = {}
        """The values of the segment that ran last."""
        self._symptoms: dict[int, Sequence[Symptom]] = {}

        to_keep = self._ids_to_keep(wanted)
        for segment in self._segments:
            self._run_segment(segment)
            self._kept.update((key, value) for key, value in self._current.items() if key in to_keep)

    def _ids_to_keep(self, wanted: Sequence[Any]) -> set[int]:
        ids = set(map(id, wanted))
        for number, segment in enumerate(self._segments):
            for eqn in segment:
                ids.update(id(atom) for atom in eqn.invars if self._segment_numbers.get(id(atom)) != number)
                if eqn.primitive.name in _NEVER_RUN_AGAIN or equations.has_effects(eqn):
                    ids.update(map(id, eqn.outvars))
        return ids

    def _run_segment(self, segment: Sequence[JaxprEqn], is_rerun: bool = False) -> None:
        # The symptoms outlast the values, so that `has` never needs to run a segment again.
        for key, value in self._current.items():
            if key not in self._symptoms:
                self._symptoms[key] = symptoms_of(value)
        self._current = {}
        for eqn in segment:
            if is_rerun and all(id(var) in self._kept for var in eqn.outvars):
                continue
            results = self._runner.run(eqn, [self.read(atom) for atom in eqn.invars])
            self._current.update(zip(map(id, eqn.outvars), results, strict=True))

    def producer(self, atom: Any) -> JaxprEqn | None:
        """Returns the equation that computes this variable, or None for an input or a constant."""
        return self._producers.get(id(atom))

    def read(self, atom: Any) -> Any:
        if isinstance(atom, Literal):
            return self._runner.read(atom)
        key = id(atom)
        if key in self._kept:
            return self._kept[key]
        if key not in self._current:
            self._run_segment(self._segments[self._segment_numbers[key]], is_rerun=True)
        return self._current[key]

    def has(self, var: Any, symptom: Symptom) -> bool:
        """Returns whether any element of this variable has the symptom."""
        if id(var) not in self._symptoms:
            self._symptoms[id(var)] = symptoms_of(self.read(var))
        return symptom in self._symptoms[id(var)]


def _needed_equations(eqns: Sequence[JaxprEqn], wanted: Sequence[Any]) -> list[JaxprEqn]:
    used, needed = set(map(id, wanted)), []
    for eqn in reversed(eqns):
        if equations.has_effects(eqn) or not used.isdisjoint(map(id, eqn.outvars)):
            used.update(map(id, eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def _split_into_segments(eqns: Sequence[JaxprEqn]) -> list[list[JaxprEqn]]:
    sizes = [sum(jaxprs.array_type(var.aval).bytes for var in eqn.outvars) for eqn in eqns]
    # Longer segments hold more at a time, and shorter ones hand on more. The square root balances the two.
    limit = max(_MIN_SEGMENT_BYTES, math.isqrt(sum(sizes) * max(sizes, default=0)))
    segments: list[list[JaxprEqn]] = [[]]
    segment_bytes = 0
    for eqn, size in zip(eqns, sizes, strict=True):
        if segment_bytes + size > limit:
            segments.append([])
            segment_bytes = 0
        segments[-1].append(eqn)
        segment_bytes += size
    return segments

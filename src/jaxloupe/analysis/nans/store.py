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

_STRETCH_BYTES = 2**26
_NEVER_RUN_AGAIN = traits.LOOPS | traits.CALLBACKS


class Store:
    """It runs what the `wanted` results need, in stretches, and keeps what one stretch hands to a later one.

    The rest is computed again when it is read. A chase goes backward, so that happens about once for each stretch.
    """

    def __init__(self, body: jaxprs.SubJaxpr, inputs: Sequence[Any], runner: Runner, wanted: Sequence[Any]) -> None:
        given = zip((*body.jaxpr.constvars, *body.jaxpr.invars), (*runner.constants(body), *inputs), strict=True)
        self._runner, self._kept = runner, {id(var): value for var, value in given}
        self.eqns = _needed(body.jaxpr.eqns, wanted)
        self._makers = {id(var): eqn for eqn in self.eqns for var in eqn.outvars}
        self._stretches = _stretches(self.eqns)
        self._homes = {id(v): i for i, stretch in enumerate(self._stretches) for eqn in stretch for v in eqn.outvars}
        self._recent: dict[int, Any] = {}
        self._symptoms: dict[int, Sequence[Symptom]] = {}

        lasting = set(map(id, wanted))
        for number, stretch in enumerate(self._stretches):
            for eqn in stretch:
                lasting.update(id(atom) for atom in eqn.invars if self._homes.get(id(atom)) != number)
                if eqn.primitive.name in _NEVER_RUN_AGAIN or equations.has_effects(eqn):
                    lasting.update(map(id, eqn.outvars))
        for stretch in self._stretches:
            self._symptoms.update((key, symptoms_of(value)) for key, value in self._recent.items())
            self._recent = {}
            for eqn in stretch:
                self._run(eqn)
            self._kept.update((key, value) for key, value in self._recent.items() if key in lasting)

    def maker(self, atom: Any) -> JaxprEqn | None:
        return self._makers.get(id(atom))

    def read(self, atom: Any) -> Any:
        if isinstance(atom, Literal):
            return self._runner.read(atom)
        if (key := id(atom)) in self._kept:
            return self._kept[key]
        if key not in self._recent:
            self._symptoms.update((k, symptoms_of(v)) for k, v in self._recent.items() if k not in self._symptoms)
            self._recent = {}
            for eqn in self._stretches[self._homes[key]]:
                if not all(id(var) in self._kept for var in eqn.outvars):
                    self._run(eqn)
        return self._recent[key]

    def _run(self, eqn: JaxprEqn) -> None:
        results = self._runner.run(eqn, list(map(self.read, eqn.invars)))
        self._recent.update(zip(map(id, eqn.outvars), results, strict=True))

    def has(self, var: Any, symptom: Symptom) -> bool:
        if id(var) not in self._symptoms:
            self._symptoms[id(var)] = symptoms_of(self.read(var))
        return symptom in self._symptoms[id(var)]


def _needed(eqns: Sequence[JaxprEqn], wanted: Sequence[Any]) -> list[JaxprEqn]:
    used, found = set(map(id, wanted)), []
    for eqn in reversed(eqns):
        if equations.has_effects(eqn) or not used.isdisjoint(map(id, eqn.outvars)):
            used.update(map(id, eqn.invars))
            found.append(eqn)
    return found[::-1]


def _stretches(eqns: Sequence[JaxprEqn]) -> list[list[JaxprEqn]]:
    """Longer ones hold more at a time, and shorter ones hand on more. The square root balances the two."""
    sizes = [sum(jaxprs.array_type(var.aval).bytes or 0 for var in eqn.outvars) for eqn in eqns]
    limit = max(_STRETCH_BYTES, math.isqrt(sum(sizes) * max(sizes, default=0)))
    stretches: list[list[JaxprEqn]] = [[]]
    held = 0
    for eqn, size in zip(eqns, sizes, strict=True):
        if held + size > limit:
            stretches.append([])
            held = 0
        stretches[-1].append(eqn)
        held += size
    return stretches

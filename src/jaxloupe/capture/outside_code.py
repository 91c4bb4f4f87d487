"""What a Jaxpr only points at, read before it can change: callbacks, the user's derivative rules, and Refs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs
from jaxloupe.capture.constants import array_digest, digests_of_writable_constants
from jaxloupe.capture.derivatives import DERIVATIVES, Rules, rules_of
from jaxloupe.capture.object_texts import ObjectTexts, Reading
from jaxloupe.capture.rule_closures import RuleClosure
from jaxloupe.core import traits

_LARGE = 1000
"""A rule's constant with more elements is kept only as a digest."""

_readings = itertools.count()


@dataclasses.dataclass(frozen=True)
class OutsideCode:
    """By the ids of objects that the Jaxpr or `rules` keep alive. What is not here is read when it is compared."""

    packages: frozenset[str] = frozenset()
    """The installed ones that count as the user's."""
    parameters: dict[int, str] = dataclasses.field(default_factory=dict)
    constants: dict[int, str] = dataclasses.field(default_factory=dict)
    rules: dict[tuple[int, int], Rules] = dataclasses.field(default_factory=dict)
    """By equation, and by how many derivatives are left to follow."""
    given: dict[int, tuple[list[Any], str | None]] = dataclasses.field(default_factory=dict)
    """For a library's rule, which can take seconds to trace: the user's code that it was given, and its text."""
    weak_readings: list[Reading] = dataclasses.field(default_factory=list)
    unseen_values: list[object] = dataclasses.field(default_factory=list)

    def readings(self) -> Iterator[Reading]:
        """Of objects inside callbacks. They may be met again beside a Jaxpr, or in a library's rule."""
        for reading in self.weak_readings:
            if (value := reading.value()) is not None:  # type: ignore[operator]
                yield reading._replace(value=value)

    def has_changed(self, eqn: JaxprEqn, texts: ObjectTexts) -> bool:
        """Whether a library's rule would no longer trace as it would have. `texts` must read afresh."""
        code, text = self.given.get(id(eqn), ([], None))
        return text is not None and texts.of_parameter(tuple(code)) != text


def read_outside_code(jaxpr: jaxprs.AnyJaxpr, packages: frozenset[str]) -> OutsideCode:
    reader = _CodeReader(packages)
    with jax.core.eval_context():
        reader.read(jaxpr, DERIVATIVES)
    return reader.finished()


class _CodeReader:
    def __init__(self, packages: frozenset[str]) -> None:
        self.found = OutsideCode(packages)
        self._texts = ObjectTexts(None, packages)
        self._alike: dict[Hashable, tuple[RuleClosure, Rules]] = {}
        # Under a cache context that was used before, a jitted function inside a rule would not be entered.
        self._context = f"comparing {next(_readings)}"

    def finished(self) -> OutsideCode:
        self.found.unseen_values.extend(self._texts.unseen_values)
        for reading in self._texts.readings():
            with contextlib.suppress(TypeError):  # Lists and dicts have no weak references.
                self.found.weak_readings.append(reading._replace(value=weakref.ref(reading.value)))
        return self.found

    def read(self, jaxpr: jaxprs.AnyJaxpr, derivatives: int) -> None:
        users_rules: dict[int, RuleClosure] = {}
        for body in jaxprs.nested(jaxpr):
            refs = (constant for constant in body.constants if isinstance(constant, jax.Ref))
            self.found.constants.update((id(ref), self._texts.of(ref)) for ref in refs if not _is_traced(ref))
            for eqn in body.jaxpr.eqns:
                if eqn.primitive.name in traits.CUSTOM_DERIVATIVES:
                    if derivatives and (closure := RuleClosure(eqn)).is_users:
                        users_rules[id(eqn)] = closure
                    elif derivatives and closure.given:
                        text = self._texts.of_parameter(tuple(closure.given))
                        self.found.given[id(eqn)] = closure.given, text
                elif eqn.primitive.name not in traits.ONLY_NUMBERS:
                    self._read_parameters(eqn)
        if users_rules:  # Last, since running a rule may change what a callback reads.
            self._read_rules(jaxprs.opened(jaxpr), users_rules, derivatives, set())

    def _read_parameters(self, eqn: JaxprEqn) -> None:
        for value in jaxprs.parameters_of(eqn).values():
            is_new = equations.may_be_code(value) and id(value) not in self.found.parameters
            if is_new and (text := self._texts.of_parameter(value)) is not None:
                self.found.parameters[id(value)] = text

    def _read_rules(self, jaxpr: Any, users: dict[int, RuleClosure], derivatives: int, seen: set[int]) -> None:
        """Only the outermost rules count. A library's is read now if a rule of the user's lies inside its function."""
        seen.add(id(jaxpr))
        for eqn in jaxpr.eqns:
            bodies = jaxprs.sub_jaxprs(eqn.primitive.name, eqn.params, len(eqn.invars))
            if eqn.primitive.name not in traits.CUSTOM_DERIVATIVES:
                for body in bodies:
                    if id(body.jaxpr) not in seen:
                        self._read_rules(body.jaxpr, users, derivatives, seen)
                continue
            inside = jaxprs.equations_in(*(body.jaxpr for body in bodies))
            if closures := [users[id(own)] for own in (eqn, *inside) if id(own) in users]:
                closure = users.get(id(eqn)) or RuleClosure(eqn)
                self.found.rules[id(eqn), derivatives] = self._traced(eqn, closure, closures, derivatives)

    def _traced(self, eqn: JaxprEqn, own: RuleClosure, closures: list[RuleClosure], derivatives: int) -> Rules:
        key = own.likeness, derivatives
        if key not in self._alike:
            for closure in (own, *closures):  # JAX may have served this equation from a cache.
                closure.forget_traces()
            rules = rules_of(eqn, self._context, own.tests_for_zeros)
            for closure in (own, *closures):
                closure.forget_traces()
            self._alike[key] = own, [self._kept(rule, derivatives - 1) for rule in rules]
        return self._alike[key][1]

    def _kept(self, rule: jaxprs.AnyJaxpr | str | None, derivatives: int) -> jaxprs.AnyJaxpr | str | None:
        if not isinstance(rule, jaxprs.AnyJaxpr):
            return rule
        light = rule.replace(consts=[self._without_data(constant) for constant in jaxprs.constants_of(rule)])
        self.found.constants.update(digests_of_writable_constants(light))
        self.read(light, derivatives)
        return light

    def _without_data(self, constant: Any) -> Any:
        data = jaxprs.data_of(constant)
        is_array = isinstance(data, np.ndarray | jax.Array) and isinstance(data.dtype, np.dtype)
        if not is_array or _is_traced(data) or data.size <= _LARGE:
            return constant
        placeholder = jax.ShapeDtypeStruct(data.shape, data.dtype)
        self.found.constants[id(placeholder)] = array_digest(data)
        return placeholder


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)

"""Reads what a Jaxpr only points at, before it can change: callbacks, the user's derivative rules, and Refs.

`diff` and pins compare programs long after they were traced, and must see these as they were then.
"""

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
from jaxloupe.capture.derivatives import DERIVATIVES, Rule, Rules, rules_of
from jaxloupe.capture.object_texts import ObjectTexts, Reading
from jaxloupe.capture.rule_closures import RuleClosure
from jaxloupe.core import traits

_MAX_KEPT_ELEMENTS = 1000
"""A rule's constant with more elements is kept only as a digest."""

_reader_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class OutsideCode:
    """What was read at the time of a trace. What is not here is read when the program is compared.

    The keys are ids of objects that the Jaxpr or `rules` keep alive.
    """

    packages: frozenset[str] = frozenset()
    """The installed packages that count as the user's."""
    parameters: dict[int, str] = dataclasses.field(default_factory=dict)
    """The text of each parameter that holds code, such as a callback."""
    constants: dict[int, str] = dataclasses.field(default_factory=dict)
    """The digest of each Ref, and of the constants of rules that may change or were dropped."""
    rules: dict[tuple[int, int], Rules] = dataclasses.field(default_factory=dict)
    """The traced rules, by equation and by how many orders of derivative are left to follow."""
    rule_arguments: dict[int, tuple[list[Any], str | None]] = dataclasses.field(default_factory=dict)
    """For a library's rule, which is traced later since that can take seconds: the user's code in it, and its text."""
    weak_readings: list[Reading] = dataclasses.field(default_factory=list)
    """Readings whose values are weak references, so that a program keeps no large array alive."""
    unseen_values: list[object] = dataclasses.field(default_factory=list)
    """The objects that texts name by their ids, which must not be reused."""

    def readings(self) -> Iterator[Reading]:
        """Yields the live objects inside callbacks. They may be met again beside a Jaxpr, or in a library's rule."""
        for reading in self.weak_readings:
            value = reading.value()  # type: ignore[operator]
            if value is not None:
                yield reading._replace(value=value)

    def has_changed(self, eqn: JaxprEqn, fresh_texts: ObjectTexts) -> bool:
        """Tells whether the user's code inside a library's rule reads other values than it did in the trace."""
        arguments, text = self.rule_arguments.get(id(eqn), ([], None))
        return text is not None and fresh_texts.of_parameter(tuple(arguments)) != text


def read_outside_code(jaxpr: jaxprs.AnyJaxpr, packages: frozenset[str]) -> OutsideCode:
    """Reads the callbacks, the Refs and the user's derivative rules of a Jaxpr as they are now."""
    reader = _CodeReader(packages)
    with jax.core.eval_context():
        reader.read(jaxpr, DERIVATIVES)
    return reader.finish()


class _CodeReader:
    def __init__(self, packages: frozenset[str]) -> None:
        self._code = OutsideCode(packages)
        self._texts = ObjectTexts(None, packages)
        self._rule_cache: dict[Hashable, tuple[RuleClosure, Rules]] = {}
        """Each entry keeps its closure alive, since the key holds ids."""
        # Under a cache context that was used before, a jitted function inside a rule would not be entered.
        self._context = f"comparing {next(_reader_numbers)}"

    def finish(self) -> OutsideCode:
        self._code.unseen_values.extend(self._texts.unseen_values)
        for reading in self._texts.readings():
            with contextlib.suppress(TypeError):  # Lists and dicts have no weak references.
                self._code.weak_readings.append(reading._replace(value=weakref.ref(reading.value)))
        return self._code

    def read(self, jaxpr: jaxprs.AnyJaxpr, orders_left: int) -> None:
        users_rules: dict[int, RuleClosure] = {}
        for body in jaxprs.nested(jaxpr):
            for constant in body.constants:
                if isinstance(constant, jax.Ref) and not _is_tracer(constant):
                    self._code.constants[id(constant)] = self._texts.of(constant)
            for eqn in body.jaxpr.eqns:
                if eqn.primitive.name in traits.CUSTOM_DERIVATIVES:
                    if orders_left:
                        self._note_rule(eqn, users_rules)
                elif eqn.primitive.name not in traits.ONLY_NUMBERS:
                    self._read_parameters(eqn)
        if users_rules:  # Last, since running a rule may change what a callback reads.
            self._read_rules(jaxprs.opened(jaxpr), users_rules, orders_left, visited=set())

    def _note_rule(self, eqn: JaxprEqn, users_rules: dict[int, RuleClosure]) -> None:
        """Adds a rule of the user's to `users_rules`. Of a library's rule it reads only the user's arguments."""
        closure = RuleClosure(eqn)
        if closure.is_users:
            users_rules[id(eqn)] = closure
        elif closure.users_arguments:
            text = self._texts.of_parameter(tuple(closure.users_arguments))
            self._code.rule_arguments[id(eqn)] = closure.users_arguments, text

    def _read_parameters(self, eqn: JaxprEqn) -> None:
        for value in jaxprs.parameters_of(eqn).values():
            if equations.may_be_code(value) and id(value) not in self._code.parameters:
                text = self._texts.of_parameter(value)
                if text is not None:
                    self._code.parameters[id(value)] = text

    def _read_rules(self, jaxpr: Any, users_rules: dict[int, RuleClosure], orders_left: int, visited: set[int]) -> None:
        """Traces each outermost rule that is the user's, or that has one of the user's inside its function."""
        visited.add(id(jaxpr))
        for eqn in jaxpr.eqns:
            bodies = jaxprs.sub_jaxprs(eqn.primitive.name, eqn.params, len(eqn.invars))
            if eqn.primitive.name not in traits.CUSTOM_DERIVATIVES:
                for body in bodies:
                    if id(body.jaxpr) not in visited:
                        self._read_rules(body.jaxpr, users_rules, orders_left, visited)
                continue
            covered = [eqn, *jaxprs.equations_in(*(body.jaxpr for body in bodies))]
            users_closures = [users_rules[id(equation)] for equation in covered if id(equation) in users_rules]
            if users_closures:
                closure = users_rules.get(id(eqn)) or RuleClosure(eqn)
                self._code.rules[id(eqn), orders_left] = self._trace_rules(eqn, closure, users_closures, orders_left)

    def _trace_rules(
        self, eqn: JaxprEqn, closure: RuleClosure, users_closures: list[RuleClosure], orders_left: int
    ) -> Rules:
        def clear_caches() -> None:
            for cached in (closure, *users_closures):
                cached.clear_caches()

        key = closure.cache_key, orders_left
        if key not in self._rule_cache:
            clear_caches()  # JAX may have served this equation from a cache, with a rule that read older values.
            rules = rules_of(eqn, self._context, closure.tests_for_zeros)
            clear_caches()  # The user's next gradient must not get our trace.
            self._rule_cache[key] = closure, [self._read_traced_rule(rule, orders_left - 1) for rule in rules]
        return self._rule_cache[key][1]

    def _read_traced_rule(self, rule: Rule, orders_left: int) -> Rule:
        """Reads what a rule points at in turn, and returns the rule without its large constants."""
        if not isinstance(rule, jaxprs.AnyJaxpr):
            return rule
        constants = [self._placeholder_if_large(constant) for constant in jaxprs.constants_of(rule)]
        light_rule = rule.replace(consts=constants)
        self._code.constants.update(digests_of_writable_constants(light_rule))
        self.read(light_rule, orders_left)
        return light_rule

    def _placeholder_if_large(self, constant: Any) -> Any:
        data = jaxprs.data_of(constant)
        is_array = isinstance(data, np.ndarray | jax.Array) and isinstance(data.dtype, np.dtype)
        if not is_array or _is_tracer(data) or data.size <= _MAX_KEPT_ELEMENTS:
            return constant
        placeholder = jax.ShapeDtypeStruct(data.shape, data.dtype)
        self._code.constants[id(placeholder)] = array_digest(data)
        return placeholder


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)

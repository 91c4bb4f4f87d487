"""Whether two traces of one function compute the same. Where that cannot be told, they count as the same."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxloupe._compat import arrays, jaxprs, jits
from jaxloupe.core import traits


def differ(ours: jaxprs.AnyJaxpr, cached: jaxprs.AnyJaxpr, *, is_wrapped: bool) -> bool:
    """The wrappers of Equinox and NNX put the inputs in another order, and add outputs."""
    for constant_key in (id, _contents):  # Most arrays are the same objects, and need not be read.
        digests = _Digests(constant_key)
        shown, run = (digests.results(jaxpr, by_position=not is_wrapped) for jaxpr in (ours, cached))
        if set(shown) <= set(run) if is_wrapped else sorted(shown) == sorted(run):
            return False
    return True


def _contents(array: Any) -> Hashable:
    with contextlib.suppress(Exception):  # A tracer, a Ref, or an array that is deleted or on another host.
        if hasattr(array, "dtype") and not isinstance(array, jax.Ref):
            return hash(np.asarray(arrays.without_keys(array)).tobytes())
    return None


class _Digests:
    def __init__(self, constant_key: Callable[[Any], Hashable]) -> None:
        self._constant_key = constant_key
        self._bodies: dict[int, Hashable] = {}
        self._is_error_code = jits.error_code_test()

    def results(self, jaxpr: jaxprs.AnyJaxpr, *, by_position: bool = True) -> list[int]:
        """One number for each output and each effect, which depends on all that goes into it."""
        body, effects = jaxprs.as_body(jaxpr), []

        def apply(eqn: JaxprEqn, operands: list[int]) -> list[int]:
            if eqn.primitive.name == traits.PROBE:
                return operands
            params = frozenset((key, self._parameter(value)) for key, value in eqn.params.items() if key != "name")
            operation = hash((eqn.primitive.name, params, *operands))
            effects.extend([operation] * bool(eqn.effects))
            return [hash((operation, i)) for i in range(len(eqn.outvars))]

        def literal(atom: Literal) -> int:
            return hash(self._value(jaxprs.data_of(atom.val)))

        inputs = [hash((i * by_position, jaxprs.array_type(var.aval).text)) for i, var in enumerate(body.jaxpr.invars)]
        constants = [hash(self._value(value)) for value in body.constants] or [0] * len(body.jaxpr.constvars)
        return [*jaxprs.evaluate(body._replace(constants=constants), inputs, apply, literal), *effects]

    def _value(self, value: Any) -> Hashable:
        if np.shape(value):
            return self._constant_key(value)
        return None if self._is_error_code(value) else _contents(np.asarray(value) if np.isscalar(value) else value)

    def _parameter(self, value: Any) -> Hashable:
        if isinstance(value, jaxprs.AnyJaxpr):
            if id(value) not in self._bodies:
                self._bodies[id(value)] = hash(tuple(self.results(value)))
            return self._bodies[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        is_plain = isinstance(value, int | float | str | enum.Enum | np.dtype | np.generic | jax.sharding.NamedSharding)
        return repr(value) if is_plain else None  # Each trace makes its own callbacks and derivative rules.

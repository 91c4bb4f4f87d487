"""Running a program equation by equation with few compiles, since those take most of the time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxloupe._compat import arrays, equations, jaxprs
from jaxloupe.analysis.nans import host
from jaxloupe.core import traits
from jaxloupe.run.loops import Loop, SteppedLoop

_MAX_HOST_ELEMENTS = 2**22
"""On a larger array, NumPy's arithmetic takes longer than a compile."""
_LONG_BODY = 60
"""The equations of a longer body have to be compiled one by one anyway, so it is not also compiled as a whole."""
_MAX_STEPPED_EQUATIONS = 20_000


class Runner:
    """Runs equations on JAX arrays and NumPy arrays, with NumPy wherever that gives the same bits as XLA.

    Args:
        splits_bodies: Whether a call or a scan may run equation by equation. Otherwise each is compiled as a whole.
    """

    axes: tuple[str, ...] = ()
    """The mesh axes that every value has in front of the axes of its type."""

    def __init__(self, splits_bodies: bool) -> None:
        self.splits_bodies = splits_bodies
        self._compiled: dict[Hashable, Any] = {}
        self._equation_counts: dict[Any, int] = {}

    def constant(self, value: Any, aval: Any) -> Any:
        return np.asarray(value, aval.dtype) if _suits_host(aval) and not isinstance(value, jax.Array) else value

    def constants(self, body: jaxprs.SubJaxpr) -> list[Any]:
        return [self.constant(value, var.aval) for var, value in zip(body.jaxpr.constvars, body.constants, strict=True)]

    def read(self, literal: Literal) -> Any:
        return self.constant(literal.val, literal.aval)

    def run(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        if eqn.primitive.name in traits.PLAIN_CALLS:
            body = jaxprs.bodies_of(eqn)[0]
            if self._is_split(body):
                return self.run_body(body, operands)
        if self._is_stepped(eqn):
            return SteppedLoop(eqn, operands, self.run_body, len(self.axes)).results()
        return self._run_on_host(eqn, operands) or self._run_on_device(eqn, operands)

    def _run_on_host(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any] | None:
        types: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        if not (host.has_rule(eqn) and all(map(_suits_host, types)) and all(map(_is_in_host_memory, operands))):
            return None
        if eqn.primitive.name in host.MOVES or all(aval.size <= _MAX_HOST_ELEMENTS for aval in types):
            return host.run(eqn, list(map(np.asarray, operands)))
        return None

    def _run_on_device(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        return equations.run(eqn, _with_weak_types(eqn.invars, operands))

    def run_body(self, body: jaxprs.SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
        """Runs a body equation by equation, and frees each value after its last use."""
        values: dict[Any, Any] = {}
        result_ids = set(map(id, body.jaxpr.outvars))
        last_users = {}
        for eqn in body.jaxpr.eqns:
            last_users.update(dict.fromkeys(map(id, eqn.invars), eqn))

        def run_and_free(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            for atom in eqn.invars:
                if last_users[id(atom)] is eqn and id(atom) not in result_ids and not isinstance(atom, Literal):
                    values.pop(atom, None)
            results = zip(map(id, eqn.outvars), self.run(eqn, operands), strict=True)
            return [value if key in last_users or key in result_ids else None for key, value in results]

        return jaxprs.evaluate(body._replace(constants=self.constants(body)), inputs, run_and_free, self.read, values)

    def run_function(
        self,
        key: Hashable,
        fun: Callable[[list[Any]], list[Any]],
        input_atoms: Sequence[Any],
        output_atoms: Sequence[Any],
        values: Sequence[Any],
    ) -> list[Any]:
        """Returns `fun(values)`, which is compiled once for each key. The atoms give the types on both sides."""
        if key not in self._compiled:
            self._compiled[key] = jax.jit(fun)
        return self._compiled[key](_with_weak_types(input_atoms, values))

    def loop(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
        if self._is_stepped(eqn):
            return SteppedLoop(eqn, operands, self.run_body, len(self.axes))
        return self._compiled_loop(eqn, operands)

    def _compiled_loop(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
        return Loop(eqn, _with_weak_types(eqn.invars, operands), self._compiled)

    def _equation_count(self, body: jaxprs.SubJaxpr) -> int:
        if body.jaxpr not in self._equation_counts:
            self._equation_counts[body.jaxpr] = sum(len(inner.jaxpr.eqns) for inner in jaxprs.nested(body.jaxpr))
        return self._equation_counts[body.jaxpr]

    def _is_split(self, body: jaxprs.SubJaxpr) -> bool:
        """Returns whether the body of a call runs equation by equation."""
        if body.feeds is None or not self.splits_bodies:
            return False
        if self._equation_count(body) > _LONG_BODY:
            return True
        # With one operation that rounds, there is nothing that fusing could change.
        return sum(not host.rounds_nothing(eqn) for eqn in body.jaxpr.eqns) <= 1

    def _is_stepped(self, eqn: JaxprEqn) -> bool:
        """Returns whether this is a scan whose trips run equation by equation: one with a long body and few trips."""
        if eqn.primitive.name != "scan" or not self.splits_bodies:
            return False
        count = self._equation_count(jaxprs.bodies_of(eqn)[0])
        has_few_trips = 0 < count * eqn.params["length"] <= _MAX_STEPPED_EQUATIONS
        return count > _LONG_BODY and has_few_trips and all(_numpy_can_hold(var.aval) for var in eqn.outvars)


def _numpy_can_hold(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return is_array and aval.dtype != jax.dtypes.float0 and not aval.sharding.mesh.explicit_axes


def _suits_host(aval: Any) -> bool:
    return _numpy_can_hold(aval) and jax.default_backend() == "cpu"


def _is_in_host_memory(value: Any) -> bool:
    return not isinstance(value, jax.Array) or all(device.platform == "cpu" for device in value.devices())


def _with_weak_types(atoms: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Restores the weak types that NumPy has lost, since a body takes only the types that it was traced for."""
    typed = []
    for atom, value in zip(atoms, values, strict=True):
        if isinstance(value, np.ndarray) and getattr(atom.aval, "weak_type", False):
            (value,) = arrays.from_host([value.copy()], True, None, copy=False)
        typed.append(value)
    return typed

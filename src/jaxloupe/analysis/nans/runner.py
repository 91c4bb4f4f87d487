"""Running single equations with few compiles, which are what running a program step by step costs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxloupe._compat import arrays, equations, jaxprs
from jaxloupe.analysis.nans import host
from jaxloupe.core import traits
from jaxloupe.run.loops import Loop, SteppedLoop

_MAX_HOST_ELEMENTS = 2**22
"""On more, NumPy's arithmetic takes longer than a compile."""
_LONG_BODY = 60
"""The equations of such a body have to be compiled one by one anyway, so it is not also compiled as a whole."""
_MAX_STEPPED_EQUATIONS = 20_000


class Runner:
    """A value is a JAX array or a NumPy one. `splits_bodies=False` compiles each call and loop as a whole."""

    axes: tuple[str, ...] = ()
    """The mesh axes that every value has in front of its own."""

    def __init__(self, splits_bodies: bool) -> None:
        self.splits_bodies = splits_bodies
        self.compiled: dict[Hashable, Any] = {}
        self._lengths: dict[Any, int] = {}

    def constant(self, value: Any, aval: Any) -> Any:
        return np.asarray(value, aval.dtype) if _suits_host(aval) and not isinstance(value, jax.Array) else value

    def read(self, literal: Literal) -> Any:
        return self.constant(literal.val, literal.aval)

    def run(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in traits.PLAIN_CALLS and self._is_split(body := jaxprs.bodies_of(eqn)[0]):
            return self.call(body, operands)
        if name == "scan" and self._is_stepped(eqn):
            return SteppedLoop(eqn, operands, self.call, len(self.axes)).results()
        return self.on_host(eqn, operands) or self.on_device(eqn, operands)

    def on_host(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any] | None:
        types: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        if not (host.has_rule(eqn) and all(map(_suits_host, types)) and all(map(_is_at_hand, operands))):
            return None
        if eqn.primitive.name in host.MOVES or all(own.size <= _MAX_HOST_ELEMENTS for own in types):
            return host.on_host(eqn, list(map(np.asarray, operands)))
        return None

    def on_device(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        return equations.run(eqn, _typed(eqn, operands))

    def call(self, body: jaxprs.SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
        """It lets go of each value after its last use."""
        values, last_use = dict[Any, Any](), {id(atom): eqn for eqn in body.jaxpr.eqns for atom in eqn.invars}
        results = set(map(id, body.jaxpr.outvars))

        def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            for atom in eqn.invars:
                if last_use[id(atom)] is eqn and id(atom) not in results and not isinstance(atom, Literal):
                    values.pop(atom, None)
            made = zip(map(id, eqn.outvars), self.run(eqn, operands), strict=True)
            return [value if key in last_use or key in results else None for key, value in made]

        return jaxprs.evaluate(body._replace(constants=self.constants(body)), inputs, apply, self.read, values)

    def constants(self, body: jaxprs.SubJaxpr) -> list[Any]:
        return [self.constant(own, var.aval) for var, own in zip(body.jaxpr.constvars, body.constants, strict=True)]

    def loop(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
        if eqn.primitive.name == "scan" and self._is_stepped(eqn):
            return SteppedLoop(eqn, operands, self.call, len(self.axes))
        return self.compiled_loop(eqn, operands)

    def compiled_loop(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
        return Loop(eqn, _typed(eqn, operands), self.compiled)

    def _length(self, body: jaxprs.SubJaxpr) -> int:
        if body.jaxpr not in self._lengths:
            self._lengths[body.jaxpr] = sum(len(inner.jaxpr.eqns) for inner in jaxprs.nested(body.jaxpr))
        return self._lengths[body.jaxpr]

    def _is_split(self, body: jaxprs.SubJaxpr) -> bool:
        if body.feeds is None or not self.splits_bodies:
            return False
        # With one operation that rounds, there is nothing that fusing could change.
        return self._length(body) > _LONG_BODY or sum(not host.rounds_nothing(eqn) for eqn in body.jaxpr.eqns) <= 1

    def _is_stepped(self, scan: JaxprEqn) -> bool:
        length = self._length(jaxprs.bodies_of(scan)[0])
        is_short = 0 < length * scan.params["length"] <= _MAX_STEPPED_EQUATIONS
        is_plain = all(_is_plain(var.aval) for var in scan.outvars)
        return self.splits_bodies and length > _LONG_BODY and is_short and is_plain


def _is_plain(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return is_array and aval.dtype != jax.dtypes.float0 and not aval.sharding.mesh.explicit_axes


def _suits_host(aval: Any) -> bool:
    return _is_plain(aval) and jax.default_backend() == "cpu"


def _is_at_hand(value: Any) -> bool:
    return not isinstance(value, jax.Array) or all(device.platform == "cpu" for device in value.devices())


def _typed(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """NumPy has no weak types, and a body takes only the types that it was traced for."""
    return [
        arrays.from_host([value.copy()], True, None, copy=False)[0]
        if isinstance(value, np.ndarray) and getattr(atom.aval, "weak_type", False)
        else value
        for atom, value in zip(eqn.invars, operands, strict=True)
    ]

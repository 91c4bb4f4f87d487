"""Questions about the Jaxpr of a function of one member."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxloupe._compat import equations, jaxprs
from jaxloupe.core import traits
from jaxloupe.pytree.groups.classes import value_key

_BY_BIN = traits.ELEMENTWISE | traits.MARKERS | traits.RESHAPES - {"reshape"}
_CALLS = traits.PLAIN_CALLS | traits.BRANCHES

Visit = Callable[[JaxprEqn, list[bool]], bool]


def _spread(jaxpr: Jaxpr, inputs: Sequence[bool], calls: Collection[str], visit: Visit) -> list[bool]:
    """Carries a mark from inputs to outputs. `visit` hears which operands have it, and says if the results do."""

    def apply(eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        bodies = jaxprs.bodies_of(eqn) if eqn.primitive.name in calls else []
        if not bodies or any(body.feeds is None for body in bodies):
            return [visit(eqn, operands)] * len(eqn.outvars)
        each = [_spread(body.jaxpr, [operands[i] for i in body.feeds or ()], calls, visit) for body in bodies]
        return list(map(any, zip(*each, strict=True)))

    return jaxprs.evaluate(
        jaxprs.SubJaxpr("", jaxpr, None, [False] * len(jaxpr.constvars)), inputs, apply, lambda _: False
    )


def is_elementwise(jaxpr: Jaxpr) -> bool:
    names = (eqn.primitive.name for eqn in jaxprs.equations_in(jaxpr))
    return all(name in _BY_BIN or name in _CALLS for name in names)


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    read = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    return [id(var) in read for var in jaxpr.invars]


def constant_result(jaxpr: Jaxpr, result: int) -> Any:
    """The one number that fills a result, or None."""
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    var = jaxpr.outvars[result]
    while not isinstance(var, Literal):
        if var not in makers or makers[var].primitive.name != "broadcast_in_dim":
            return None
        var = makers[var].invars[0]
    return None if var.aval.shape else jaxprs.data_of(var.val)  # type: ignore[attr-defined]


def with_finite_slope(jaxpr: Jaxpr, input_number: int) -> list[bool]:
    """The results that depend on an input. None do, if an operation on the way can have an infinite slope.

    Only with such an operation can forward mode give a NaN where reverse mode gives none.
    """
    obstacles = []

    def visit(eqn: JaxprEqn, operands: list[bool]) -> bool:
        name = eqn.primitive.name
        is_finite = (
            name in traits.FINITE_SLOPE
            or (name == "div" and not operands[1])
            or (name == "pow" and not operands[0])
            or (name == "integer_pow" and eqn.params["y"] >= 0)
        )
        if any(operands) and not is_finite:
            obstacles.append(name)
        return any(operands) and is_finite and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)  # type: ignore[attr-defined]

    results = _spread(jaxpr, [i == input_number for i in range(len(jaxpr.invars))], traits.BOUNDARIES, visit)
    return [False] * len(results) if obstacles or jaxpr.effects else results


def mixing_bins(jaxpr: Jaxpr, padded: Sequence[bool], sizes: Collection[int]) -> str | None:
    """The first operation that may carry padding into real bins. Any axis of one of `sizes` is taken to be padded."""
    found = []

    def visit(eqn: JaxprEqn, operands: list[bool]) -> bool:
        shapes = [getattr(var.aval, "shape", ()) for var in eqn.invars]
        axes = [{axis for axis, size in enumerate(shape) if size in sizes} for shape in shapes]
        if any(own for own, is_marked in zip(axes, operands, strict=True) if is_marked) and _mixes(eqn, shapes, axes):
            found.append(eqn.primitive.name)
        return any(operands) or eqn.primitive.name == "broadcast_in_dim"  # As in `ones_like`.

    _spread(jaxpr, padded, _CALLS, visit)
    return found[0] if found else None


def _mixes(eqn: JaxprEqn, shapes: Sequence[tuple[int, ...]], axes: Sequence[set[int]]) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if name in traits.ALONG_AXES:
        along = params[traits.ALONG_AXES[name]]
        return any(own & ({along} if isinstance(along, int) else set(along)) for own in axes)
    if name == "dot_general":
        return any(own & set(contracted) for own, contracted in zip(axes, params["dimension_numbers"][0], strict=True))
    if name in ("slice", "reshape"):
        shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
        if name == "slice":
            return any(shape[axis] != shapes[0][axis] for axis in axes[0])
        return params["dimensions"] is not None or [n for n in shape if n != 1] != [n for n in shapes[0] if n != 1]
    return name not in _BY_BIN and name != "stack"


def outline(closed: jaxprs.AnyJaxpr) -> list[Hashable]:
    """All but the shapes. It differs between two lengths if Python code looked at the length."""
    bodies = list(jaxprs.nested(closed))
    parts: list[Hashable] = []
    for body in bodies:
        parts += [*map(value_key, body.constants), *_literals(body.jaxpr.outvars)]
    for eqn in (eqn for body in bodies for eqn in body.jaxpr.eqns):
        name = eqn.primitive.name
        parts += _literals(eqn.invars)
        if name == "iota":
            parts.append(eqn.params["shape"])
        elif name != "broadcast_in_dim":
            parts += [name, *(value for value in eqn.params.values() if isinstance(value, int | float | str))]
    return parts


def _literals(operands: Sequence[Any]) -> list[Hashable]:
    return [value_key(jaxprs.data_of(var.val)) for var in operands if isinstance(var, Literal)]


def signature(body: jaxprs.SubJaxpr, inputs: Sequence[Hashable]) -> Hashable:
    """Equal for bodies that compute the same from the inputs of these names."""
    parts: list[Hashable] = []

    def apply(eqn: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
        bodies = [signature(own, range(len(own.jaxpr.invars))) for own in jaxprs.bodies_of(eqn)]
        # The thunks of derivative rules are among these. They are never equal, and may well differ.
        params = {**eqn.params, **equations.computing_parameters(eqn)}
        settings = [(key, value_key(value)) for key, value in params.items() if not jaxprs.has_jaxpr(value)]
        parts.append((eqn.primitive, *operands, *(var.aval for var in eqn.invars), *settings, *bodies))
        return [("result", len(parts), number) for number in range(len(eqn.outvars))]

    body = body._replace(constants=list(map(value_key, body.constants)))
    results = jaxprs.evaluate(body, inputs, apply, lambda literal: _literals([literal])[0])
    return (*parts, *results, *(var.aval for var in body.jaxpr.outvars))

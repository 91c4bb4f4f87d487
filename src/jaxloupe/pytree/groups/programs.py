"""Inspects and trims the Jaxpr of a function of one member."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxloupe._compat import equations, jaxprs
from jaxloupe.core import traits
from jaxloupe.pytree.groups.classes import value_key

NON_MIXING = traits.ELEMENTWISE | traits.MARKERS | traits.RESHAPES - {"reshape"}
"""The operations that never bring two elements of one array together."""
_CHEAP = NON_MIXING | traits.PLAIN_CALLS | traits.BRANCHES | {"slice"}


def _is_unrolled_scan(eqn: JaxprEqn) -> bool:
    """Returns whether XLA sees no loop in a scan, as in that of `jnp.polyval`, which evermore's morphing calls."""
    return eqn.primitive.name == "scan" and eqn.params["length"] <= eqn.params["unroll"]


def is_elementwise(jaxpr: Jaxpr) -> bool:
    return all(eqn.primitive.name in _CHEAP or _is_unrolled_scan(eqn) for eqn in jaxprs.equations_in(jaxpr))


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    used_ids = set(map(id, jaxpr.outvars))
    for eqn in jaxpr.eqns:
        used_ids.update(map(id, eqn.invars))
    return [id(var) in used_ids for var in jaxpr.invars]


def constant_results(program: jaxprs.AnyJaxpr) -> list[Any]:
    """Returns for each result the one number that fills it, or None."""

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in traits.BOUNDARIES:
            return results_of(jaxprs.bodies_of(eqn)[0], operands)
        is_exact_cast = name == "convert_element_type" and operands[0] in (0, 1)
        has_equal_cases = name == "select_n" and len(set(operands[1:])) == 1
        if name in ("broadcast_in_dim", traits.PROBE) or is_exact_cast or has_equal_cases:
            return operands[-1:]
        return [None] * len(eqn.outvars)

    def literal(atom: Literal) -> Any:
        value = np.asarray(jaxprs.data_of(atom.val))
        return None if value.ndim else value.item()

    def results_of(body: jaxprs.SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(body._replace(constants=[None] * len(body.constants)), inputs, apply, literal)

    body = jaxprs.as_body(program)
    return results_of(body, [None] * len(body.jaxpr.invars))


def before_broadcasting(program: jaxprs.AnyJaxpr, results: Sequence[int]) -> jaxprs.AnyJaxpr:
    """Returns a program for these results alone, each as it was before a last broadcast.

    evermore broadcasts one factor to every bin, and multiplying the factors first is far less work.
    """
    jaxpr = jaxprs.opened(program)
    producers = {}
    for eqn in jaxpr.eqns:
        producers.update(dict.fromkeys(eqn.outvars, eqn))
    outputs = []
    for number in results:
        var: Any = jaxpr.outvars[number]
        while not isinstance(var, Literal) and var in producers and _broadcasts_as_numpy_does(producers[var]):
            var = producers[var].invars[0]
        outputs.append(var)
    return jaxprs.with_outputs(program, outputs)


def _broadcasts_as_numpy_does(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "broadcast_in_dim" or any(eqn.outvars[0].aval.sharding.spec):  # type: ignore[attr-defined]
        return False
    axes, rank = tuple(eqn.params["broadcast_dimensions"]), len(eqn.params["shape"])
    return axes == tuple(range(rank - len(axes), rank))


def smoothly_dependent_results(jaxpr: Jaxpr, input_number: int) -> list[bool]:
    """Returns for each result whether it depends on an input, through operations whose derivatives are all finite.

    If one derivative can be infinite, all results count as False: forward mode could then give a NaN where reverse
    mode gives none.
    """
    obstacles = []

    def apply(eqn: JaxprEqn, depends: list[bool]) -> list[bool]:
        name = eqn.primitive.name
        if not any(depends):
            return [False] * len(eqn.outvars)
        if name in traits.BOUNDARIES:
            return results_of(jaxprs.bodies_of(eqn)[0].jaxpr, depends)
        if _is_unrolled_scan(eqn):  # A later trip may have the input in any of its operands.
            return results_of(jaxprs.bodies_of(eqn)[0].jaxpr, [True] * len(depends))
        is_finite = (
            name in traits.FINITE_DERIVATIVE
            or (name == "div" and not depends[1])
            or (name == "pow" and not depends[0])
            or (name == "integer_pow" and eqn.params["y"] >= 0)
        )
        if not is_finite:
            obstacles.append(name)
        return [is_finite and jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in eqn.outvars]  # type: ignore[attr-defined]

    def results_of(body: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
        constants = [False] * len(body.constvars)
        return jaxprs.evaluate(jaxprs.SubJaxpr("", body, None, constants), inputs, apply, lambda _: False)

    results = results_of(jaxpr, [number == input_number for number in range(len(jaxpr.invars))])
    return [False] * len(results) if obstacles or jaxpr.effects else results


def literal_key(literal: Literal) -> Hashable:
    return value_key(jaxprs.data_of(literal.val))


def signature(body: jaxprs.SubJaxpr, inputs: Sequence[Hashable]) -> Hashable:
    """Returns a key that is equal for bodies that compute the same from the inputs of these names."""
    parts: list[Hashable] = []

    def apply(eqn: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
        if eqn.primitive.name == traits.PROBE:
            return operands
        bodies = [signature(inner, range(len(inner.jaxpr.invars))) for inner in jaxprs.bodies_of(eqn)]
        # These include the thunks of custom derivatives, which are never equal. That is safe: the rules may differ.
        params = {**eqn.params, **equations.computing_parameters(eqn)}
        settings = [(key, value_key(value)) for key, value in params.items() if not jaxprs.has_jaxpr(value)]
        parts.append((eqn.primitive, *operands, *(var.aval for var in eqn.invars), *settings, *bodies))
        return [("result", len(parts), number) for number in range(len(eqn.outvars))]

    body = body._replace(constants=list(map(value_key, body.constants)))
    results = jaxprs.evaluate(body, inputs, apply, literal_key)
    return (*parts, *results, *(var.aval for var in body.jaxpr.outvars))

"""A custom derivative rule as a Jaxpr, so that it can be compared like any other code."""

from __future__ import annotations

import traceback
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs
from jaxloupe._compat.cache_context import cache_context
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe.capture.frames import is_hidden
from jaxloupe.capture.rule_closures import RuleClosure

DERIVATIVES = 2
"""How many to follow. A rule calls functions that have rules, its own among them, so there is no last one."""

Rules = list[AnyJaxpr | str | None]


def rules_of(eqn: JaxprEqn, context: str = "comparing", tests_for_zeros: bool = False) -> Rules:
    """For all operands at once or, since a rule may refuse some of them, for each by itself."""
    operands = enumerate(eqn.invars)
    varied = [i for i, operand in operands if i >= eqn.params["num_consts"] and _is_inexact(operand.aval)]
    rule = _rule(eqn, varied, context)
    if len(varied) > 1 and isinstance(rule, str):
        return [_rule(eqn, [i], context) for i in varied]
    # So that each operand's tangent is a symbolic zero once.
    halves = [varied[::2], varied[1::2]] if len(varied) > 1 and tests_for_zeros else []
    return [rule, *(_rule(eqn, half, context) for half in halves)]


def _rule(eqn: JaxprEqn, varied: list[int], context: str) -> AnyJaxpr | str | None:
    """Text if the rule itself raises. None if it cannot be traced, as when it closes over a tracer."""
    types = [operand.aval for operand in eqn.invars]
    is_forward = eqn.primitive.name == "custom_jvp_call"

    def derivative(operands: list[Any], directions: list[Any]) -> Any:
        def call(*values: Any) -> list[Any]:
            given = dict(zip(varied, values, strict=True))
            results = equations.run(eqn, [given.get(i, operand) for i, operand in enumerate(operands)])
            return [result for result, var in zip(results, eqn.outvars, strict=True) if _is_inexact(var.aval)]

        point = [operands[i] for i in varied]
        if is_forward:
            return jax.jvp(call, point, directions)
        results, pull_back = jax.vjp(call, *point)
        return results, pull_back(directions)

    directions = [types[i] for i in varied] if is_forward else [v.aval for v in eqn.outvars if _is_inexact(v.aval)]
    try:
        with cache_context(context), eqn.ctx.manager, equations.whole_tracebacks():
            return jax.make_jaxpr(derivative)(types, directions)
    except Exception as error:
        is_refusal = not is_hidden(traceback.extract_tb(error.__traceback__)[-1].filename)
        return f"raises {type(error).__name__}" if is_refusal else None
    finally:
        _forget_traces(eqn)


def _forget_traces(eqn: JaxprEqn) -> None:
    """JAX keeps a rule's trace and its results' structure apart, so after ours a later gradient would mix two."""
    for own in (eqn, *jaxprs.equations_in(*(body.jaxpr for body in jaxprs.bodies_of(eqn)))):
        if own.primitive.name == "custom_vjp_call":
            RuleClosure(own).forget_traces()


def _is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)

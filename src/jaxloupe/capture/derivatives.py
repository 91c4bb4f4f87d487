"""A custom derivative rule as a Jaxpr, so that it can be compared like any other code."""

from __future__ import annotations

import traceback

from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs, rules
from jaxloupe._compat.cache_context import cache_context
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe.capture.frames import is_hidden
from jaxloupe.capture.rule_closures import RuleClosure

DERIVATIVES = 2
"""How many to follow. A rule calls functions that have rules, its own among them, so there is no last one."""

Rules = list[AnyJaxpr | str | None]


def rules_of(eqn: JaxprEqn, context: str = "comparing", tests_for_zeros: bool = False) -> Rules:
    """For all operands at once or, since a rule may refuse some of them, for each by itself."""
    varied = rules.differentiable_operands(eqn)
    rule = _rule(eqn, varied, context)
    if len(varied) > 1 and isinstance(rule, str):
        return [_rule(eqn, [i], context) for i in varied]
    # So that each operand's tangent is a symbolic zero once.
    halves = [varied[::2], varied[1::2]] if len(varied) > 1 and tests_for_zeros else []
    return [rule, *(_rule(eqn, half, context) for half in halves)]


def _rule(eqn: JaxprEqn, varied: list[int], context: str) -> AnyJaxpr | str | None:
    """Text if the rule itself raises. None if it cannot be traced, as when it closes over a tracer."""
    try:
        with cache_context(context), equations.whole_tracebacks():
            return rules.traced_rule(eqn, varied)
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

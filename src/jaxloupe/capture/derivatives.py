"""A custom derivative rule as a Jaxpr, so that it can be compared like any other code."""

from __future__ import annotations

import traceback

from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs, rules
from jaxloupe._compat.cache_context import cache_context
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe.call.frames import is_hidden
from jaxloupe.capture.rule_closures import RuleClosure

DERIVATIVES = 2
"""To which order of derivative rules are followed. A rule may call its own function, so there is no last order."""

Rule = AnyJaxpr | str | None
"""A traced rule, or text if the rule itself raises, or None if it cannot be traced, as when it closes over a tracer."""

Rules = list[Rule]


def rules_of(eqn: JaxprEqn, context: str = "comparing", tests_for_zeros: bool = False) -> Rules:
    """Traces the derivative of an equation in all its operands or, if the rule refuses that, in each by itself.

    Args:
        eqn: A call of a `custom_jvp` or a `custom_vjp`.
        context: The cache context to trace under.
        tests_for_zeros: Whether the rule may branch on symbolic zeros, and so needs further traces.
    """
    operands = rules.differentiable_operands(eqn)
    rule = _trace_rule(eqn, operands, context)
    if len(operands) > 1 and isinstance(rule, str):
        return [_trace_rule(eqn, [operand], context) for operand in operands]
    if len(operands) > 1 and tests_for_zeros:
        # Each operand's tangent is a symbolic zero in one of the two halves.
        return [rule, _trace_rule(eqn, operands[::2], context), _trace_rule(eqn, operands[1::2], context)]
    return [rule]


def _trace_rule(eqn: JaxprEqn, operands: list[int], context: str) -> Rule:
    try:
        with cache_context(context), equations.whole_tracebacks():
            return rules.traced_rule(eqn, operands)
    except Exception as error:
        is_raised_by_rule = not is_hidden(traceback.extract_tb(error.__traceback__)[-1].filename)
        return f"raises {type(error).__name__}" if is_raised_by_rule else None
    finally:
        _clear_vjp_caches(eqn)


def _clear_vjp_caches(eqn: JaxprEqn) -> None:
    # JAX keeps a rule's trace and its results' structure apart, so after ours a later gradient would mix two.
    inner_equations = jaxprs.equations_in(*(body.jaxpr for body in jaxprs.bodies_of(eqn)))
    for equation in (eqn, *inner_equations):
        if equation.primitive.name == "custom_vjp_call":
            RuleClosure(equation).clear_caches()

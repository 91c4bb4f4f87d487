"""Reading the custom derivative rules of an equation. JAX keeps them in closures, some of which cache their trace."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.extend.linear_util import WrappedFun

from jaxloupe._compat import equations
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe._compat.private import guarded, private_module
from jaxloupe._compat.stacks import Tag
from jaxloupe._compat.versions import public_core
from jaxloupe.core.functions import closure_of

linear_util = private_module("jax._src.linear_util")


def rule_parameters(eqn: JaxprEqn) -> list[Any]:
    """Returns the parameters that hold an equation's derivative rules."""
    return [eqn.params[key] for key in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd") if key in eqn.params]


def differentiable_operands(eqn: JaxprEqn) -> list[int]:
    """Returns the positions of the operands that a custom rule can differentiate."""
    after_constants = range(eqn.params["num_consts"], len(eqn.invars))
    return [i for i in after_constants if _is_inexact(eqn.invars[i].aval)]


def traced_rule(eqn: JaxprEqn, varied: list[int]) -> AnyJaxpr:
    """Returns the derivative of the equation in these operands: forward for a JVP rule, and otherwise backward."""
    types = [operand.aval for operand in eqn.invars]
    is_forward = eqn.primitive.name == "custom_jvp_call"

    def derivative(operands: list[Any], directions: list[Any]) -> Any:
        def call(*values: Any) -> list[Any]:
            replaced = dict(zip(varied, values, strict=True))
            results = equations.run(eqn, [replaced.get(i, operand) for i, operand in enumerate(operands)])
            return [result for result, var in zip(results, eqn.outvars, strict=True) if _is_inexact(var.aval)]

        point = [operands[i] for i in varied]
        if is_forward:
            return jax.jvp(call, point, directions)
        results, pull_back = jax.vjp(call, *point)
        return results, pull_back(directions)

    if is_forward:
        direction_types = [types[i] for i in varied]
    else:
        direction_types = [var.aval for var in eqn.outvars if _is_inexact(var.aval)]
    with eqn.ctx.manager:
        return jax.make_jaxpr(derivative)(types, direction_types)


def _is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


@guarded
def unwrapped(value: object) -> tuple[Any, Any] | None:
    """Returns the function inside one of JAX's wrappers and the fixed arguments that it is given.

    Both are None for objects that are only bookkeeping. The result is None for anything that is not JAX's.
    """
    if isinstance(value, WrappedFun):
        return value.f, (value.transforms, value.params)
    if isinstance(value, (linear_util.Store, linear_util.EqualStore, public_core.DebugInfo, Tag)):
        return None, None
    if isinstance(value, functools.partial) and value.args and isinstance(value.args[0], Tag):
        return None, None  # It notes the operands of one call.
    if type(value).__module__ == "jax._src.util" and hasattr(value, "val"):  # It makes an argument hashable.
        return None, value.val
    return None


def trace_cache_of(value: object) -> dict[Any, Any] | None:
    """Returns the cache of traces of a memoized rule, or None for any other value.

    Once the cache is emptied, JAX runs the rule again.
    """
    if not inspect.isfunction(value) or value.__code__.co_qualname != "_memoize.<locals>.memoized":
        return None
    return closure_of(value).get("cells") if value.__globals__["__name__"].startswith("jax.") else None

"""How an equation holds a custom derivative rule: as closures, some of which remember their first trace."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from jax.extend.core import JaxprEqn

from jaxloupe._compat.private import guarded, private_module
from jaxloupe._compat.stacks import Tag
from jaxloupe.core.functions import closure_of

core = private_module("jax._src.core")
linear_util = private_module("jax._src.linear_util")


def holders_of(eqn: JaxprEqn) -> list[Any]:
    return [eqn.params[key] for key in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd") if key in eqn.params]


@guarded
def unwrapped(value: object) -> tuple[Any, Any] | None:
    """For JAX's wrappers: the function, and the fixed arguments that it is given. Bookkeeping has neither."""
    if isinstance(value, linear_util.WrappedFun):
        return value.f, (value.transforms, value.params)
    if isinstance(value, (linear_util.Store, linear_util.EqualStore, core.DebugInfo, Tag)):
        return None, None
    if isinstance(value, functools.partial) and value.args and isinstance(value.args[0], Tag):
        return None, None  # It notes the operands of one call.
    if type(value).__module__ == "jax._src.util" and hasattr(value, "val"):  # It makes an argument hashable.
        return None, value.val
    return None


def memory_of(value: object) -> dict[Any, Any] | None:
    """The traces that a holder has kept. Once that is emptied, it runs the rule again."""
    if not inspect.isfunction(value) or value.__code__.co_qualname != "_memoize.<locals>.memoized":
        return None
    return closure_of(value).get("cells") if value.__globals__["__name__"].startswith("jax.") else None

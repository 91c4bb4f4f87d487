"""What it takes to run an equation again with another body."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import cache_misses, equations, jaxprs
from jaxloupe._compat.private import guarded
from jaxloupe._compat.shardings import is_on_mesh


@guarded
def context_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Returns a context with the mesh and the settings that the equation was traced under."""
    return eqn.ctx.manager


@guarded
def closed_over_tracers(traced: jax.stages.Traced) -> list[Any]:
    """Returns the tracers that a traced function closed over. They are the first inputs of its Jaxpr."""
    return list(traced._consts)


@guarded
def shard_mapped(eqn: JaxprEqn, body: Callable[..., Any], more_specs: Any) -> Callable[..., Any]:
    """Maps `body` over devices as this `shard_map` equation does.

    `body` returns a pair: a list of the equation's results, and further outputs whose specs are `more_specs`.
    """
    params = eqn.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), more_specs),
        axis_names=set(equations.manual_axes(eqn)),
        check_vma=params["check_vma"],
    )


@guarded
def has_shardings(jaxpr: jaxprs.AnyJaxpr) -> bool:
    """Returns whether the Jaxpr, or a `jit` that is being traced around it, places some array on a mesh."""
    for body in jaxprs.nested(jaxpr):
        inputs = (*body.jaxpr.constvars, *body.jaxpr.invars)
        if any(is_on_mesh(getattr(var.aval, "sharding", None)) for var in inputs):
            return True
        if any(_mentions_mesh(eqn.params) for eqn in body.jaxpr.eqns):
            return True
    return any(_mentions_mesh(call.options) for call in cache_misses.calls_in_progress())


def _mentions_mesh(params: Mapping[str, Any]) -> bool:
    for value in params.values():
        items = value if type(value) in (tuple, list) else [value]
        if any(map(is_on_mesh, items)):
            return True
    return False

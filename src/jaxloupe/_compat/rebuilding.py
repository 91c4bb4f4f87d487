"""What it takes to run an equation again with another body."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import cache_misses, equations, jaxprs
from jaxloupe._compat.private import guarded


@guarded
def context_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """The mesh and the settings that it was traced under."""
    return eqn.ctx.manager


@guarded
def closed_over_tracers(traced: jax.stages.Traced) -> list[Any]:
    """They are the first inputs of its Jaxpr."""
    return list(traced._consts)


@guarded
def shard_mapped(eqn: JaxprEqn, body: Callable[..., Any], more_specs: Any) -> Callable[..., Any]:
    """The same `shard_map` of a body that returns a list of its results, and something more."""
    params = eqn.params
    specs = {"in_specs": tuple(params["in_specs"]), "out_specs": (list(params["out_specs"]), more_specs)}
    return jax.shard_map(
        body, mesh=params["mesh"], axis_names=set(equations.manual_axes(eqn)), check_vma=params["check_vma"], **specs
    )


@guarded
def has_shardings(jaxpr: jaxprs.AnyJaxpr) -> bool:
    """Whether it, or a jit that is being traced around it, says that some array lies on a mesh."""
    bodies = [body.jaxpr for body in jaxprs.nested(jaxpr)]
    types = (var.aval for body in bodies for var in (*body.constvars, *body.invars))
    jits = [miss.options for miss in cache_misses.calls_in_progress()]
    settings = (
        value for own in (*jits, *(eqn.params for body in bodies for eqn in body.eqns)) for value in own.values()
    )
    given = (own for value in settings for own in (value if type(value) in (tuple, list) else [value]))
    return any(
        isinstance(own, jax.NamedSharding) and not own.mesh.empty
        for own in itertools.chain((getattr(aval, "sharding", None) for aval in types), given)
    )

"""Finds the refs that a Jaxpr writes to."""

from __future__ import annotations

from typing import Any

from jaxloupe._compat import jaxprs
from jaxloupe._compat.private import guarded, private_module

state_types = private_module("jax._src.state.types")


@guarded
def written_constants(program: jaxprs.AnyJaxpr) -> list[Any]:
    """Returns the refs that a program closes over and writes or adds to, at any depth."""
    jaxpr, writes = jaxprs.opened(program), (state_types.WriteEffect, state_types.AccumEffect)
    inputs = (*jaxpr.constvars, *jaxpr.invars)
    effects: list[Any] = [effect for effect in jaxpr.effects if isinstance(effect, writes)]
    # Before JAX 0.10, an effect gives the position of its ref.
    written = {effect.input if hasattr(effect, "input") else inputs[effect.input_index] for effect in effects}
    return [ref for var, ref in zip(jaxpr.constvars, jaxprs.constants_of(program), strict=True) if var in written]

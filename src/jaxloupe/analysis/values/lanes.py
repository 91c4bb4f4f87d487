"""Where `vmap` runs a branch or a trip for examples that then throw its result away."""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.capture.recorder import CallTag
from jaxloupe.core.cells import Cell, callers_of


def in_idle_lanes(markers: Iterable[Cell], jaxpr: jaxprs.AnyJaxpr) -> list[Cell]:
    batched = [cell for cell in markers if cell.node.params["batch_axes"]]
    eqns = list(jaxprs.equations_in(jaxpr)) if batched else []
    # What is left of a `cond` with a batched index is its branches' equations, and a `select_n` for each result.
    dissolved = {tag for eqn in eqns if eqn.primitive.name == "select_n" for tag in _cond_tags(eqn)}
    idling = {id(eqn) for eqn in eqns if _has_batched_test(eqn) or (dissolved and dissolved & _cond_tags(eqn))}
    return [cell for cell in batched if any(own.node.key in idling for own in (cell, *callers_of(cell)))]


def _cond_tags(eqn: JaxprEqn) -> set[int]:
    return {id(tag) for tag in stacks.source_of(eqn)[1] if isinstance(tag, CallTag) and tag.primitive == "cond"}


def _has_batched_test(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "while" and bool(eqn.params["cond_jaxpr"].out_avals[0].shape)

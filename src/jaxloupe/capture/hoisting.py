"""Under `grad`, JAX moves what is the same in every trip out of a scan, and forgets that it was inside."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.capture.recorder import CallTag
from jaxloupe.core import traits

NameStack = tuple[Any, ...]

_INLINED_BY_GRAD = traits.REMATS | traits.CUSTOM_DERIVATIVES | {"closed_call", "scan"}


def lost_name_stacks(jaxpr: jaxprs.AnyJaxpr) -> dict[int, NameStack]:
    """Returns, by the id of each equation that was hoisted, the start of the name stack that it should have."""
    lost = {}
    for body in jaxprs.nested(jaxpr):
        # Hoisted equations come before their scan, so a backward walk meets the scan first.
        in_next_scan: dict[Hashable, NameStack] = {}
        for eqn in reversed(body.jaxpr.eqns):
            key = _source_key(eqn, ()) if in_next_scan else None
            if key in in_next_scan:
                lost[id(eqn)] = in_next_scan[key]
            elif eqn.primitive.name == "scan":
                name_stack = stacks.source_of(eqn)[1]
                tags = [entry for entry in name_stack if isinstance(entry, CallTag)]
                if tags and tags[-1].loop_body is not None:
                    in_next_scan = dict(_hoistable(jaxprs.as_body(tags[-1].loop_body), name_stack, ()))
    return lost


def _hoistable(body: jaxprs.SubJaxpr, lost: NameStack, kept: NameStack) -> Iterator[tuple[Hashable, NameStack]]:
    """Yields the key that each equation of a scan's original body would have if hoisted, and what it would lose.

    An equation loses the name stack up to the innermost scan around it, and keeps that of the calls inside that scan.
    """
    for eqn in body.jaxpr.eqns:
        yield _source_key(eqn, kept), lost
        if eqn.primitive.name not in _INLINED_BY_GRAD:
            continue
        name_stack = kept + stacks.source_of(eqn)[1]
        for inner in jaxprs.bodies_of(eqn):
            if eqn.primitive.name == "scan":
                yield from _hoistable(inner, lost + name_stack, ())
            else:
                yield from _hoistable(inner, lost, name_stack)


def _source_key(eqn: JaxprEqn, outer: NameStack) -> Hashable:
    """Returns an equation's traceback and tags, which the copies that transformations make of it share."""
    traceback, name_stack = stacks.source_of(eqn)
    return traceback, frozenset(entry for entry in outer + name_stack if isinstance(entry, stacks.Tag))

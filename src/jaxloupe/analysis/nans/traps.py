"""The well-known ways to a NaN, and their remedies."""

from __future__ import annotations

import itertools

import numpy as np

from jaxloupe.analysis.grouping import line_text
from jaxloupe.analysis.nans.chase import Chase, Step
from jaxloupe.analysis.nans.elements import ZERO, broadcast_index
from jaxloupe.analysis.nans.levels import Spot

_MAX_STEPS = 60


def where_trap(step: Step) -> str | None:
    """If this step of a backward pass scales the zero that `where` sends to the branch it discarded."""
    if step.op not in ("mul", "div") or not step.origin.backward:
        return None
    for position in (0, 1) if step.op == "mul" else (0,):
        selections = [s for s in _behind_a_zero(step, position) if s.op == "select_n" and s.origin.backward]
        if selections:
            return (
                f"This is the `where` gradient trap. The selection at {line_text(selections[0].origin)} discards this"
                " value, but its gradient still multiplies zero by a NaN or an infinity. Make the operand safe as well,"
                " as in `jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)`."
            )
    return None


def root_at_zero(step: Step) -> str | None:
    """If this step divides by a square root of zero, or takes a negative power of zero."""
    if step.op == "div":
        is_root = any(_is_root(earlier) for earlier in _behind_a_zero(step, 1))
    else:
        is_root = step.op in ("pow", "rsqrt") and _zero_operand(step, 0) is not None
    if not is_root:
        return None
    return (
        "A `sqrt` or a `norm` is taken at zero, so neither its derivative nor a quotient by it is finite. Keep it"
        " away from zero, as in `jnp.sqrt(jnp.sum(x**2) + 1e-12)`, or use the square without the root."
    )


def _is_root(step: Step) -> bool:
    return step.op in ("pow", "sqrt")


def _zero_operand(step: Step, position: int) -> Spot | None:
    eqn, operands, _, at = step.element
    spot = Spot(step.level, eqn.invars[position], broadcast_index(operands[position], at))
    return spot if ZERO.shows(np.asarray(spot.whole), spot.at) else None


def _behind_a_zero(step: Step, position: int) -> list[Step]:
    spot = _zero_operand(step, position)
    return [] if spot is None else list(itertools.islice(Chase(spot, ZERO), _MAX_STEPS))

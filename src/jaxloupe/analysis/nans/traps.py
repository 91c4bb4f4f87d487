"""The well-known ways to a NaN, and their remedies."""

from __future__ import annotations

import itertools

import numpy as np

from jaxloupe.analysis.nans.chase import Chase, Hop
from jaxloupe.analysis.nans.elements import INFINITY, LOST, NAN, ZERO, broadcast_index, is_elementwise
from jaxloupe.analysis.nans.levels import Spot
from jaxloupe.analysis.nans.sources import regions
from jaxloupe.core import traits

_MAX_STEPS = 60
_WITH_BODIES = traits.PASS_OPERANDS_IN_ORDER | traits.CONTROL_FLOW | {"custom_linear_solve", "linear_solve"}


def where_trap(step: Hop) -> str | None:
    """If this step of a backward pass scales the zero that `where` sends to the branch it discarded."""
    if step.op not in ("div", "dot_general", "fma", "mul") or not step.origin.backward:
        return None
    pending = _factors(step)
    for _ in range(_MAX_STEPS):
        if not pending:
            return None
        spot = pending.pop()
        maker = next(iter(Chase(spot, LOST)), None) if LOST.shows(spot.whole, spot.at) else None
        if maker is None or not maker.origin.backward:
            continue
        if maker.op == "select_n" and ZERO.shows(spot.whole, spot.at):
            return (
                f"This is the `where` gradient trap. The selection at {maker.origin.line_text} discards this value,"
                " but its gradient still multiplies zero by a NaN or an infinity. Make the operand safe as well, as in"
                " `jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)`."
            )
        is_arithmetic = is_elementwise(maker.element.eqn) and maker.op != "select_n"
        pending += _factors(maker) if is_arithmetic else filter(None, [maker.operand(LOST, LOST)])
    return None


def _factors(step: Hop) -> list[Spot]:
    """The operands' elements that meet in this one. Of a product's many, the partner of one that is not finite."""
    eqn, operands, _, at, *_ = step.element
    if step.op != "dot_general":
        return [Spot(step.level, atom, broadcast_index(x, at)) for atom, x in zip(eqn.invars, operands, strict=True)]
    found = step.operand(NAN, NAN) or step.operand(NAN, INFINITY)
    if found is None:
        return []
    side = int(found.atom is not eqn.invars[0])
    contracted, batched = eqn.params["dimension_numbers"]
    shared = zip((*contracted[1 - side], *batched[1 - side]), (*contracted[side], *batched[side]), strict=True)
    device = step.element.device
    index = {axis: found.at[len(device) + other] for axis, other in shared}
    region = (regions(eqn, 0, step.element.own_index) or {})[1 - side]
    return [Spot(step.level, eqn.invars[1 - side], (*device, *(index.get(a, i) for a, i in enumerate(region))))]  # type: ignore[arg-type]


def singular_matrix(step: Hop) -> str | None:
    """If this step solves with a triangular factor that has a zero on its diagonal."""
    eqn, operands, _, at, *_ = step.element
    if step.op != "triangular_solve" or eqn.params["unit_diagonal"]:
        return None
    if np.diagonal(np.asarray(operands[0])[at[:-2]]).all():
        return None
    return "The matrix is singular. Add a small multiple of the identity to it, or use `jnp.linalg.lstsq`."


def unopened(step: Hop) -> str | None:
    """If the chase could not go on into this step's body, or into its bits."""
    if step.op == "bitcast_convert_type":
        return "It is not sure where these bits came from. They may be those of an earlier NaN or infinity."
    if step.op not in _WITH_BODIES:
        return None
    return (
        f"It is not sure which operation inside this `{step.op}` is to blame: its body cannot be run step by step, or"
        " then gives another result."
    )


def root_at_zero(step: Hop) -> str | None:
    """If this step divides by a square root of zero, or takes a negative power of zero."""
    if step.op == "div":
        is_root = any(earlier.op in ("pow", "sqrt") for earlier in _behind_a_zero(step, 1))
    else:
        is_root = step.op in ("pow", "rsqrt") and _zero_operand(step, 0) is not None
    if not is_root:
        return None
    return (
        "A `sqrt` or a `norm` is taken at zero, so neither its derivative nor a quotient by it is finite. Keep it"
        " away from zero, as in `jnp.sqrt(jnp.sum(x**2) + 1e-12)`, or use the square without the root."
    )


def _zero_operand(step: Hop, position: int) -> Spot | None:
    eqn, operands, _, at, *_ = step.element
    spot = Spot(step.level, eqn.invars[position], broadcast_index(operands[position], at))
    return spot if ZERO.shows(np.asarray(spot.whole), spot.at) else None


def _behind_a_zero(step: Hop, position: int) -> list[Hop]:
    spot = _zero_operand(step, position)
    return [] if spot is None else list(itertools.islice(Chase(spot, ZERO), _MAX_STEPS))

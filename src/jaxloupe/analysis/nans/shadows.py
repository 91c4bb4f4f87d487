"""Following marked NaNs forward through a body, in a form that can be compiled.

One NaN looks like any other, so each float array gets a shadow of the same type. The shadow has the array's NaN where
that descends from a marked one, and a harmless number elsewhere. An operation runs on the shadows as it does on the
values, with the real indices and predicates, so it needs no rule of its own. Infinities and zeros go the same way.

A mark may be lost, as when a NaN passes through a callback. That only makes the chase take the long way.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs, rebuilding
from jaxloupe.analysis.nans.elements import EXTREMES, INFINITY, NAN, Symptom, is_elementwise, is_inexact
from jaxloupe.core import traits
from jaxloupe.run.loops import is_batched, select_lanes
from jaxloupe.run.placement import under_mesh_of

HARMLESS = 0.5


class Shadowed(NamedTuple):
    value: Any
    shadow: Any = None
    """None if no element is marked."""

    def filled(self) -> Shadowed:
        """Returns it with a shadow if it is a float, so that every trip and every branch gives the same structure."""
        if self.shadow is None and is_inexact(self.value):
            return Shadowed(self.value, _harmless_like(self.value))
        return self


def run_with_shadows(body: jaxprs.SubJaxpr, inputs: Sequence[Shadowed], symptom: Symptom) -> list[Shadowed]:
    def run_equation(eqn: JaxprEqn, operands: list[Shadowed]) -> Sequence[Shadowed]:
        with rebuilding.context_of(eqn):
            return _run_equation(eqn, operands, symptom)

    body = body._replace(constants=[Shadowed(constant) for constant in body.constants])
    return jaxprs.evaluate(body, inputs, run_equation, lambda literal: Shadowed(literal.val))


def _run_equation(eqn: JaxprEqn, operands: list[Shadowed], symptom: Symptom) -> Sequence[Shadowed]:
    name = eqn.primitive.name
    has_marks = any(operand.shadow is not None for operand in operands)
    if not has_marks or not any(is_inexact(var.aval) for var in eqn.outvars):
        return _unmarked_results(eqn, operands)
    if name == "scan":
        return _scan(eqn, operands, symptom)
    if name == "while":
        return _while(eqn, operands, symptom)
    if name == "cond" and eqn.params.get("branches_platforms") is None:
        branches = [functools.partial(_run_filled, body, symptom) for body in jaxprs.bodies_of(eqn)]
        return lax.switch(operands[0].value, branches, operands[1:])
    if name == "shard_map":
        (body,) = jaxprs.bodies_of(eqn)
        mapped = rebuilding.shard_mapped(eqn, lambda *inputs: (_run_filled(body, symptom, inputs), ()), ())
        return mapped(*operands)[0]

    solver = equations.solver_of(eqn)
    bodies = [solver] if solver else jaxprs.bodies_of(eqn)
    if name != "cond" and bodies and bodies[0].feeds is not None:
        return run_with_shadows(bodies[0], [operands[position] for position in bodies[0].feeds], symptom)
    if name in traits.CALLBACKS or equations.has_effects(eqn):
        return _unmarked_results(eqn, operands)  # The user's callback is not to be handed made-up numbers.
    is_complex = any(jnp.iscomplexobj(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    if is_elementwise(eqn) and name != "select_n" and not is_complex:
        return [_elementwise(eqn, operands, symptom)]
    return _by_running_on_shadows(eqn, operands, symptom)


def _unmarked_results(eqn: JaxprEqn, operands: list[Shadowed]) -> list[Shadowed]:
    return [Shadowed(result) for result in equations.run(eqn, [operand.value for operand in operands])]


def _elementwise(eqn: JaxprEqn, operands: list[Shadowed], symptom: Symptom) -> Shadowed:
    (result,) = equations.run(eqn, [operand.value for operand in operands])
    shadows = [operand.shadow for operand in operands if operand.shadow is not None]
    if symptom == INFINITY and eqn.primitive.name in EXTREMES:
        marks = [shadow == result for shadow in shadows]  # An infinity of the other sign has lost the comparison.
    else:
        marks = [symptom.test(shadow) for shadow in shadows]
    is_marked = functools.reduce(operator.or_, marks) & symptom.test(result)
    return Shadowed(result, jnp.where(is_marked, result, HARMLESS))


def _by_running_on_shadows(eqn: JaxprEqn, operands: list[Shadowed], symptom: Symptom) -> list[Shadowed]:
    def run_on(stand_ins: Sequence[Shadowed]) -> list[Any]:
        shadows = [operand.filled().shadow if is_inexact(operand.value) else operand.value for operand in stand_ins]
        if eqn.primitive.name in traits.FACTORIZATIONS:
            shadows = [_well_conditioned(shadow) for shadow in shadows]
        return equations.run(eqn, shadows)

    def shadow_of(value: Any, with_marks: Any, without_marks: Any) -> Any:
        if jnp.iscomplexobj(value):
            real = shadow_of(value.real, with_marks.real, without_marks.real)
            return lax.complex(real, shadow_of(value.imag, with_marks.imag, without_marks.imag))
        # Marked infinities of both signs may meet in a NaN.
        is_reached = symptom.test(with_marks) | NAN.test(with_marks)
        # Some operations make a NaN of their own, as a gather does out of bounds.
        is_new = symptom.test(without_marks) | NAN.test(without_marks)
        return jnp.where(is_reached & ~is_new & symptom.test(value), value, HARMLESS)

    values = equations.run(eqn, [operand.value for operand in operands])
    runs = zip(values, run_on(operands), run_on([Shadowed(operand.value) for operand in operands]), strict=True)
    return [Shadowed(value, shadow_of(value, *others) if is_inexact(value) else None) for value, *others in runs]


def _harmless_like(value: Any) -> Any:
    with under_mesh_of(value):
        return jnp.full_like(value, complex(HARMLESS, HARMLESS) if jnp.iscomplexobj(value) else HARMLESS)


def _well_conditioned(matrices: Any) -> Any:
    """Adds to the diagonal, since a matrix of equal numbers is singular."""
    if not is_inexact(matrices) or jnp.ndim(matrices) < 2:
        return matrices
    rows, columns = matrices.shape[-2:]
    return matrices + lax.broadcast_to_rank(rows * jnp.eye(rows, columns, dtype=matrices.dtype), matrices.ndim)


def _run_filled(body: jaxprs.SubJaxpr, symptom: Symptom, inputs: Sequence[Shadowed]) -> list[Shadowed]:
    return [result.filled() for result in run_with_shadows(body, inputs, symptom)]


def _scan(eqn: JaxprEqn, operands: list[Shadowed], symptom: Symptom) -> list[Shadowed]:
    (body,) = jaxprs.bodies_of(eqn)
    num_consts, num_carry = jaxprs.loop_operand_counts(eqn)
    consts, scanned = operands[:num_consts], operands[num_consts + num_carry :]

    def trip(carry: list[Shadowed], slices: list[Shadowed]) -> tuple[list[Shadowed], list[Shadowed]]:
        results = _run_filled(body, symptom, [*consts, *carry, *slices])
        return results[:num_carry], results[num_carry:]

    initial = [operand.filled() for operand in operands[num_consts : num_consts + num_carry]]
    carry, stacked = lax.scan(trip, initial, scanned, length=eqn.params["length"], reverse=eqn.params["reverse"])
    return [*carry, *stacked]


def _while(eqn: JaxprEqn, operands: list[Shadowed], symptom: Symptom) -> list[Shadowed]:
    condition, body = jaxprs.bodies_of(eqn)
    num_condition_consts, num_consts = eqn.params["cond_nconsts"], jaxprs.loop_operand_counts(eqn)[0]

    def is_running(carry: list[Shadowed]) -> Any:
        inputs = [operand.value for operand in (*operands[:num_condition_consts], *carry)]
        return jnp.asarray(equations.run_body(condition, inputs)[0])

    def trip(carry: list[Shadowed]) -> list[Shadowed]:
        results = _run_filled(body, symptom, [*operands[num_condition_consts:num_consts], *carry])
        return select_lanes(is_running(carry), results, carry) if is_batched(condition) else results

    initial = [operand.filled() for operand in operands[num_consts:]]
    return lax.while_loop(lambda carry: is_running(carry).any(), trip, initial)

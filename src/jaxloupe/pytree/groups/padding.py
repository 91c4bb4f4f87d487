"""Decides whether a function may run on a padded member, by comparing its program with that for the true lengths.

It may if every array of the padded program is the true array with its edges repeated. That holds when the two have
the same operations, wiring and constants, and each operation treats independently the axes whose lengths differ.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs, rules
from jaxloupe.core import traits
from jaxloupe.core.origin import Shape
from jaxloupe.pytree.groups.classes import value_key
from jaxloupe.pytree.groups.programs import NON_MIXING, literal_key
from jaxloupe.pytree.leaves import same

# Derivative rules call functions that have rules, without end, so the check stops at the order of a Hessian.
_DERIVATIVE_ORDERS_CHECKED = 2
_HAVE_BODIES = traits.PLAIN_CALLS | traits.CONTROL_FLOW
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


class _Dataflow(NamedTuple):
    """A body with numbers for its variables, so that two can be compared."""

    body: jaxprs.SubJaxpr
    """Kept alive because the dataflow is cached by its id."""
    steps: list[JaxprEqn]
    wiring: list[Sequence[Hashable]]
    """The operands of each step, and last the body's results."""


class PaddedProgram:
    """A program that was traced at the longest lengths, to be compared with those for the true lengths."""

    def __init__(self, program: jaxprs.AnyJaxpr, input_names: Sequence[str]) -> None:
        self._program = program
        # The padded side meets each true length in turn, so what is worked out for it is kept.
        self._dataflows = {id(jaxprs.opened(program)): _dataflow_of(jaxprs.as_body(program), input_names)}
        self._rules: dict[int, jaxprs.AnyJaxpr | None] = {}

    def serves_for(self, exact: jaxprs.AnyJaxpr, input_names: Sequence[str]) -> bool:
        """Returns whether it gives the values and derivatives of `exact`, with their edges repeated."""
        if exact is self._program:
            return True
        return self._bodies_agree(
            jaxprs.as_body(self._program), jaxprs.as_body(exact), _DERIVATIVE_ORDERS_CHECKED, input_names
        )

    def _bodies_agree(
        self, padded: jaxprs.SubJaxpr, exact: jaxprs.SubJaxpr, orders_left: int, input_names: Sequence[str] = ()
    ) -> bool:
        if padded.jaxpr is exact.jaxpr and not padded.constants:
            return True
        if id(padded.jaxpr) not in self._dataflows:
            self._dataflows[id(padded.jaxpr)] = _dataflow_of(padded)
        left, right = self._dataflows[id(padded.jaxpr)], _dataflow_of(exact, input_names)
        if left.wiring != right.wiring or _padded_axes(padded.jaxpr.outvars, exact.jaxpr.outvars) is None:
            return False
        return all(self._steps_agree(a, b, orders_left) for a, b in zip(left.steps, right.steps, strict=True))

    def _steps_agree(self, padded: JaxprEqn, exact: JaxprEqn, orders_left: int) -> bool:
        if padded.primitive is not exact.primitive or not _parameters_agree(padded, exact):
            return False
        operand_axes = _padded_axes(padded.invars, exact.invars)
        result_axes = _padded_axes(padded.outvars, exact.outvars)
        if operand_axes is None or result_axes is None:
            return False
        if any((*operand_axes, *result_axes)) and not _treats_independently(padded, exact, operand_axes):
            return False
        padded_bodies, exact_bodies = jaxprs.bodies_of(padded), jaxprs.bodies_of(exact)
        if len(padded_bodies) != len(exact_bodies):
            return False
        if not all(self._bodies_agree(a, b, orders_left) for a, b in zip(padded_bodies, exact_bodies, strict=True)):
            return False
        if padded.primitive.name == "custom_jvp_call" and orders_left:
            return self._rules_agree(padded, exact, orders_left - 1)
        # A backward rule sees the cotangents of the padding apart from the edge's, and need not be linear in them.
        return padded.primitive.name != "custom_vjp_call"

    def _rules_agree(self, padded: JaxprEqn, exact: JaxprEqn, orders_left: int) -> bool:
        if id(padded) not in self._rules:
            self._rules[id(padded)] = _forward_rule(padded)
        left, right = self._rules[id(padded)], _forward_rule(exact)
        if left is None or right is None:
            return False
        return self._bodies_agree(jaxprs.as_body(left), jaxprs.as_body(right), orders_left)


def _dataflow_of(body: jaxprs.SubJaxpr, input_names: Sequence[str] = ()) -> _Dataflow:
    dataflow = _Dataflow(body, [], [])

    def apply(eqn: JaxprEqn, operands: list[Hashable]) -> list[Hashable]:
        if eqn.primitive.name == traits.PROBE or _only_stretches(eqn):
            return operands
        dataflow.steps.append(eqn)
        dataflow.wiring.append(operands)
        return [("result", len(dataflow.steps), number) for number in range(len(eqn.outvars))]

    body = body._replace(constants=list(map(value_key, body.constants)))
    dataflow.wiring.append(jaxprs.evaluate(body, input_names or range(len(body.jaxpr.invars)), apply, literal_key))
    return dataflow


def _only_stretches(eqn: JaxprEqn) -> bool:
    """Returns whether an operation only broadcasts axes of length 1.

    Only the true program has it where a member's length is 1, since the padded array is long already.
    """
    if eqn.primitive.name != "broadcast_in_dim":
        return False
    return len(eqn.invars) == 1 and len(eqn.params["broadcast_dimensions"]) == len(eqn.params["shape"])


def _forward_rule(eqn: JaxprEqn) -> jaxprs.AnyJaxpr | None:
    """Returns None if no one trace shows the whole rule."""
    if eqn.params.get("symbolic_zeros"):
        return None
    try:
        return rules.traced_rule(eqn, rules.differentiable_operands(eqn))
    except Exception:
        return None


def _parameters_agree(padded: JaxprEqn, exact: JaxprEqn) -> bool:
    if not padded.params:
        return not exact.params
    left, right = equations.computing_parameters(padded), equations.computing_parameters(exact)
    shape_parameter = _SHAPE_PARAMETERS.get(padded.primitive.name)
    names = (name for name in left if name != shape_parameter and not jaxprs.has_jaxpr(left[name]))
    return left.keys() == right.keys() and all(same(left[name], right[name]) for name in names)


def _shape(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())


def _padded_axes(padded: Sequence[Any], exact: Sequence[Any]) -> list[set[int]] | None:
    """Returns the longer axes of each padded variable, or None if one cannot be its partner with the edges repeated."""
    if len(padded) != len(exact):
        return None
    padded_axes = []
    for long, short in zip(padded, exact, strict=True):
        long_shape, short_shape = _shape(long), _shape(short)
        if len(long_shape) != len(short_shape) or getattr(long.aval, "dtype", 0) != getattr(short.aval, "dtype", 0):
            return None
        axes = {axis for axis, size in enumerate(long_shape) if size != short_shape[axis]}
        if not all(0 < short_shape[axis] < long_shape[axis] for axis in axes):
            return None
        padded_axes.append(axes)
    return padded_axes


def _treats_independently(padded: JaxprEqn, exact: JaxprEqn, axes: Sequence[set[int]]) -> bool:
    """Returns whether an operation never mixes the elements along these axes of its operands."""
    name, params = padded.primitive.name, padded.params
    if name in traits.ALONG_AXES:
        along = params[traits.ALONG_AXES[name]]
        return all(operand.isdisjoint([along] if isinstance(along, int) else along) for operand in axes)
    if name == "dot_general":
        contracted_axes, _ = params["dimension_numbers"]
        return all(map(set.isdisjoint, axes, contracted_axes))
    if name == "slice":
        return _slices_only_other_axes(padded, exact, axes[0])
    if name == "reshape":
        return params["dimensions"] is None and _only_moves_unit_axes(padded, exact)
    return name in NON_MIXING or name in _HAVE_BODIES or name == "stack"


def _slices_only_other_axes(padded: JaxprEqn, exact: JaxprEqn, axes: set[int]) -> bool:
    for axis, sizes in enumerate(zip(_shape(padded.outvars[0]), _shape(exact.outvars[0]), strict=True)):
        if axis in axes:
            is_alike = sizes == (_shape(padded.invars[0])[axis], _shape(exact.invars[0])[axis])
        else:
            is_alike = sizes[0] == sizes[1]
        if not is_alike:
            return False
    return True


def _only_moves_unit_axes(padded: JaxprEqn, exact: JaxprEqn) -> bool:
    def other_axes(long: Any, short: Any) -> list[tuple[int, int]]:
        return [sizes for sizes in zip(_shape(long), _shape(short), strict=True) if sizes != (1, 1)]

    return other_axes(padded.invars[0], exact.invars[0]) == other_axes(padded.outvars[0], exact.outvars[0])

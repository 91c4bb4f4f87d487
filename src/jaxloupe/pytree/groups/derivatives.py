"""Cheaper derivatives for members that depend on one scalar each, as most modifiers do.

Left to JAX, every direction of a Hessian goes through every operation of a member, forward and back. Here the
operations run once for each order of derivative, and the directions are only multiplied by the results.

Each `fun` takes the members' scalars `x` and then any other arrays, and closes over none. `name` is what listings and
pictures call it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxloupe._compat.linear_maps import linear_map

_Function = Callable[..., Any]
_TangentRule = Callable[[Any, Sequence[Any], dict[int, Any]], Any]
"""Takes the result, the primals, and the nonzero tangents by position. Returns the result's tangent."""
_Scalars = Float[Array, "segments width"]
_Totals = Float[Array, "segments ..."]


def with_scalar_jvp(fun: _Function, name: str) -> _Function:
    """Returns `fun` with a JVP that multiplies each result's derivative by the tangent of `x`."""

    def tangent_rule(_: Any, primals: Sequence[Any], tangents: dict[int, Any]) -> Any:
        def times_tangent(derivative: Any) -> Any:
            tangent = jnp.expand_dims(tangents[0], range(tangents[0].ndim, derivative.ndim))
            return derivative * tangent.astype(derivative.dtype)

        derivatives = with_scalar_jvp(_derivative_of(fun), name)(*primals)
        return jax.tree.map(times_tangent, derivatives)

    return _with_custom_jvp(fun, name, 1, tangent_rule)


def row_sums_with_scalar_jvp(fun: _Function, name: str) -> _Function:
    """Returns a function that sums `fun` over each segment, for an `x` with a row of members for each segment.

    In its derivatives no array has both an entry for each bin of each member, and one for each direction.
    """
    derivative = _derivative_of(fun)

    def pushforward(tangent: _Scalars, *primals: Any) -> _Totals:
        return _contract_each_segment(with_scalar_jvp(derivative, name)(*primals), [1], tangent, [1])

    def pullback(cotangent: _Totals, x: _Scalars, *others: Any) -> _Scalars:
        return _weighted_sum_of(derivative, name)(x, cotangent, *others)

    def tangent_rule(totals: _Totals, primals: Sequence[Any], tangents: dict[int, Any]) -> _Totals:
        return linear_map(pushforward, pullback, totals, tangents[0], *primals)

    def row_sums(x: _Scalars, *others: Any) -> _Totals:
        # XLA's product takes a fifth of the time of its sum over a middle axis.
        return _contract_each_segment(jnp.ones_like(x), [1], fun(x, *others), [1])

    return _with_custom_jvp(row_sums, name, 1, tangent_rule)


def _weighted_sum_of(fun: _Function, name: str) -> _Function:
    """Returns a function that sums `fun` over each member's bins, with the weights of the member's segment."""

    def weighted_sum(x: _Scalars, weights: _Totals, *others: Any) -> _Scalars:
        return _contract_each_segment(fun(x, *others), range(2, weights.ndim + 1), weights, range(1, weights.ndim))

    def tangent_rule(_: _Scalars, primals: Sequence[Any], tangents: dict[int, Any]) -> _Scalars:
        x, _, *others = primals
        terms = []
        if 0 in tangents:
            terms.append(_weighted_sum_of(_derivative_of(fun), name)(*primals) * tangents[0])
        if 1 in tangents:
            terms.append(weighted_sum(x, tangents[1], *others))
        return sum(terms[1:], terms[0])

    return _with_custom_jvp(weighted_sum, name, 2, tangent_rule)


def _contract_each_segment(a: Any, a_axes: Sequence[int], b: Any, b_axes: Sequence[int]) -> Any:
    return jax.lax.dot_general(a, b, ((tuple(a_axes), tuple(b_axes)), ((0,), (0,))), "highest")


def _derivative_of(fun: _Function) -> _Function:
    """Returns the derivative of each member's result in its own scalar. One JVP gives all, as they are independent."""

    def derivative(x: Any, *others: Any) -> Any:
        return jax.jvp(lambda x: fun(x, *others), (x,), (jnp.ones_like(x),))[1]

    return derivative


def _with_custom_jvp(fun: _Function, name: str, argument_count: int, tangent_rule: _TangentRule) -> _Function:
    """Returns `fun` with a rule for tangents of its first `argument_count` arguments. JAX handles any other case."""

    def named(*primals: Any) -> Any:
        return fun(*primals)

    named.__name__ = named.__qualname__ = name
    wrapped = jax.custom_jvp(named)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        nonzero = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero}
        if nonzero and max(nonzero) < argument_count:
            result = wrapped(*primals)
            return result, tangent_rule(result, primals, nonzero)

        def of_perturbed(perturbed: dict[int, Any]) -> Any:
            return fun(*(perturbed.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(of_perturbed, ({i: primals[i] for i in nonzero},), (nonzero,))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped

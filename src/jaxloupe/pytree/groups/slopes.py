"""Cheaper derivatives for members that depend on one number each, as most modifiers do.

Left to JAX, every direction of a Hessian goes through every operation of a member, forward and back. Here the
operations run once, for slopes and curvatures, and the directions only meet those. Each function takes the members'
numbers `x` and then any other arrays, and closes over none. `name` is what listings and pictures call it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxloupe._compat.linear_maps import linear_map

Fun = Callable[..., Any]
Table = Float[Array, "segments width"]
Totals = Float[Array, "segments ..."]


def through_slopes(fun: Fun, name: str) -> Fun:
    """`fun`, whose derivative in `x` is one product with each result's slope."""

    def tangent(_: Any, primals: Sequence[Any], moving: dict[int, Any]) -> Any:
        def step(slope: Any) -> Any:
            return slope * jnp.expand_dims(moving[0], range(moving[0].ndim, slope.ndim)).astype(slope.dtype)

        return jax.tree.map(step, through_slopes(_slope_of(fun), name)(*primals))

    return _with_rule(fun, name, 1, tangent)


def summed_through_slopes(fun: Fun, name: str) -> Fun:
    """The sums of the rows of `fun`, for a table `x`. No array has both an entry for each bin of each member and
    one for each direction."""
    slope = _slope_of(fun)

    def apply(step: Table, *primals: Any) -> Totals:
        return _contracted(through_slopes(slope, name)(*primals), [1], step, [1])

    def transposed(weights: Totals, x: Table, *others: Any) -> Table:
        return _weighed(slope, name)(x, weights, *others)

    def tangent(totals: Totals, primals: Sequence[Any], moving: dict[int, Any]) -> Totals:
        return linear_map(apply, transposed, totals, moving[0], *primals)

    def summed(x: Table, *others: Any) -> Totals:
        # XLA's product takes a fifth of the time of its sum over a middle axis.
        return _contracted(jnp.ones_like(x), [1], fun(x, *others), [1])

    return _with_rule(summed, name, 1, tangent)


def _weighed(fun: Fun, name: str) -> Fun:
    """For each member, the sum over its bins of `fun` times its segment's weights."""

    def weighed(x: Table, weights: Totals, *others: Any) -> Table:
        return _contracted(fun(x, *others), range(2, weights.ndim + 1), weights, range(1, weights.ndim))

    def tangent(_: Table, primals: Sequence[Any], moving: dict[int, Any]) -> Table:
        x, _, *others = primals
        terms = [_weighed(_slope_of(fun), name)(*primals) * moving[0]] if 0 in moving else []
        terms += [weighed(x, moving[1], *others)] if 1 in moving else []
        return sum(terms[1:], terms[0])

    return _with_rule(weighed, name, 2, tangent)


def _contracted(a: Any, a_axes: Sequence[int], b: Any, b_axes: Sequence[int]) -> Any:
    """For each segment."""
    return jax.lax.dot_general(a, b, ((tuple(a_axes), tuple(b_axes)), ((0,), (0,))), "highest")


def _slope_of(fun: Fun) -> Fun:
    return lambda x, *others: jax.jvp(lambda x: fun(x, *others), (x,), (jnp.ones_like(x),))[1]


def _with_rule(fun: Fun, name: str, count: int, tangent: Callable[[Any, Sequence[Any], dict[int, Any]], Any]) -> Fun:
    """`tangent(result, primals, tangents by position)` serves while only the first `count` arguments move."""

    def named(*primals: Any) -> Any:
        return fun(*primals)

    named.__name__ = named.__qualname__ = name
    wrapped = jax.custom_jvp(named)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: own for i, own in enumerate(tangents) if type(own) is not SymbolicZero}
        if moving and max(moving) < count:
            result = wrapped(*primals)
            return result, tangent(result, primals, moving)

        def of_moving(given: dict[int, Any]) -> Any:
            return fun(*(given.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped

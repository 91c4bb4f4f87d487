"""A call from one framework into another with concrete arrays, through which the caller's gradients flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe.backend.adapters import JAX, NUMPY
from jaxloupe.backend.adapters.base import COMPLEX_DERIVATIVE, Framework, Pullback, refusing_second_derivative
from jaxloupe.backend.conversion import converted, like
from jaxloupe.backend.gradients import pulled_back
from jaxloupe.backend.implementation import Implementation
from jaxloupe.backend.trees import Remainder, has_framework, is_inexact, take, with_named_tuples
from jaxloupe.errors import GradientError

Linearize = Callable[[Any], tuple[Any, Pullback]]
"""A function that returns a value, and the pullback from its floating leaves to those of the input."""


def cross(caller: Framework, callee: Implementation, x: Any) -> Any:
    """Calls the implementation on the caller's arrays, and returns its result in the caller's framework."""

    def linearize(x: Any) -> tuple[Any, Pullback]:
        if callee.is_given:
            return _linearize_with_given_gradient(callee, x)
        if callee.framework is NUMPY:
            return callee.value(x), lambda _: callee.gradient_alone(x)
        return _linearize_with_autodiff(callee, x)

    return _call(caller, callee, callee.value, linearize, x)


def cross_for_gradient(caller: Framework, callee: Implementation, fun: Callable[[Any], Any], x: Any) -> Any:
    """Calls `fun`, which computes a gradient. Differentiating that is refused, since a zero would be wrong."""
    return _call(caller, callee, fun, lambda x: (fun(x), refusing_second_derivative(callee.name)), x)


def _for_caller(caller: Framework, results: Any, x: Any) -> Any:
    """Converts the results to the caller's framework, on the device of its input `x`."""
    if caller is NUMPY and any(map(JAX.is_traced, jax.tree.leaves(results))):
        return results  # NumPy data that a jitted function closes over.
    first_input = next(filter(caller.owns, jax.tree.leaves(x)), None)
    arrays = jax.tree.map(lambda leaf: np.asarray(leaf) if type(leaf) is float else leaf, results)
    return like(arrays, caller, first_input)


def _call(caller: Framework, callee: Implementation, fun: Callable[[Any], Any], linearize: Linearize, x: Any) -> Any:
    """Calls `linearize` if the caller may ask for a gradient, and otherwise `fun`."""
    if not any(caller.owns(leaf) and caller.is_watched(leaf) and is_inexact(leaf) for leaf in jax.tree.leaves(x)):
        return _for_caller(caller, fun(converted(x, callee.framework)), x)
    floats, remainder = take(x, is_inexact)
    inputs = converted(floats, caller)
    result_remainders: list[Remainder] = []  # `forward` can return only floating arrays, and leaves the rest here.

    def forward(inputs: list[Any]) -> tuple[list[Any], Pullback]:
        value, pullback = linearize(converted(remainder.around(inputs), callee.framework))
        results, result_remainder = take(_for_caller(caller, value, x), is_inexact)
        result_remainders.append(result_remainder)

        def backward(cotangents: list[Any]) -> list[Any]:
            gradients = pullback(converted(cotangents, callee.framework, warn=False))
            pairs = zip(gradients, inputs, strict=True)
            return [caller.cast(like(gradient, caller, array), caller.dtype_of(array)) for gradient, array in pairs]

        return results, backward

    results = caller.with_pullback(callee.name, forward, inputs)
    return result_remainders[0].around(results)


def _linearize_with_given_gradient(callee: Implementation, x: Any) -> tuple[Any, Pullback]:
    value, gradient = callee.value_and_gradient(x)
    inputs, remainder = take(x, is_inexact)
    if not has_framework(value) and not isinstance(value, float):
        raise GradientError(f"{callee.name} has a gradient only if its result is one floating array.")

    def pullback(cotangents: list[Any]) -> list[Any]:
        _refuse_complex(callee, [*inputs, *cotangents])
        (cotangent,), gradients = converted((cotangents, remainder.taken_from(gradient)), NUMPY)
        return pulled_back(callee.name, cotangent, inputs, gradients)

    return value, pullback


def _linearize_with_autodiff(callee: Implementation, x: Any) -> tuple[Any, Pullback]:
    inputs, remainder = take(x, is_inexact)
    result_remainders: list[Remainder] = []

    def flat(inputs: list[Any]) -> tuple[list[Any], Any]:
        results, result_remainder = take(with_named_tuples(callee.value(remainder.around(inputs))), is_inexact)
        # The other leaves may be tracers, so they must leave as auxiliary outputs and not through this list.
        result_remainders.append(result_remainder._replace(others=()))
        return results, result_remainder.others

    results, pullback, others = callee.framework.vjp(flat, inputs)

    def checked(cotangents: list[Any]) -> list[Any]:
        _refuse_complex(callee, [*inputs, *cotangents])
        return pullback(cotangents)

    return result_remainders[0]._replace(others=others).around(results), checked


def _refuse_complex(callee: Implementation, arrays: list[Any]) -> None:
    if any(jnp.issubdtype(callee.framework.dtype_of(array), jnp.complexfloating) for array in arrays):
        raise GradientError(COMPLEX_DERIVATIVE.format(callee.name))

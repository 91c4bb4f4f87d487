"""A user's function in its own framework, with whichever gradient can be had."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxloupe.backend.adapters import NUMPY
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.batches import batched, name_of
from jaxloupe.backend.gradients import value_and_gradient
from jaxloupe.backend.trees import is_inexact, take
from jaxloupe.errors import GradientError

Function = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Implementation:
    """A function of a batch in one framework, with its gradient if it has one.

    Stored pins of a host call hold a digest of these fields, names included.
    """

    framework: Framework
    name: str
    value: Function
    gradient: Function | None = None
    both: Function | None = None
    """Returns the value and the gradient from one evaluation."""
    is_given: bool = False
    """Whether the gradient is the user's own, and not the framework's."""

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        if self.both is not None:
            value, gradient = self.both(x)
            return value, gradient
        return self.value(x), self.gradient_alone(x)

    def gradient_alone(self, x: Any) -> Any:
        self.check_differentiable()
        return self.value_and_gradient(x)[1] if self.gradient is None else self.gradient(x)

    def check_differentiable(self) -> None:
        if self.gradient is None and self.both is None:
            raise GradientError(
                f"{self.name} is written in NumPy and has no gradient. Give make_agnostic a grad_fn or a"
                " value_and_grad_fn."
            )


def implementation_of(
    framework: Framework, value: Function, gradient: Function | None, both: Function | None, result_ndim: int
) -> Implementation:
    """Returns the user's functions as functions of a batch, with the framework's gradient if they gave none."""
    name = name_of(value)
    is_given = gradient is not None or both is not None
    if not is_given:
        both = autodiff_of(framework, value, None if framework.takes_one_sample else result_ndim)
    if framework.takes_one_sample:
        if is_given:
            value = _with_custom_jvp(value, Implementation(framework, name, value, gradient, both))
        value = batched(value)
        gradient = None if gradient is None else batched(gradient)
        both = None if both is None else batched(both)
    return Implementation(framework, name, value, gradient, both, is_given)


def autodiff_of(framework: Framework, fun: Function, result_ndim: int | None) -> Function | None:
    """Returns a function for the value and the gradient of `fun`, or None if the framework cannot differentiate."""
    return None if framework is NUMPY else functools.partial(_differentiated, framework, fun, result_ndim)


def _differentiated(framework: Framework, fun: Function, result_ndim: int | None, x: Any) -> tuple[Any, Any]:
    value, _, gradient = value_and_gradient(framework, lambda x: (fun(x), None), x, result_ndim)
    return value, gradient


def _with_custom_jvp(fun: Function, sample: Implementation) -> Function:
    """Makes JAX use the given gradient of a function of one sample."""
    wrapped = jax.custom_jvp(fun)

    @wrapped.defjvp
    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        value, gradient = sample.value_and_gradient(*primals)
        remainder = take(primals[0], is_inexact)[1]
        return value, directional_derivative(
            value, remainder.taken_from(gradient), remainder.taken_from(tangents[0]), 0
        )

    return wrapped


def directional_derivative(value: Any, gradients: list[Any], tangents: list[Any], batch_ndim: int) -> Any:
    """Returns the tangent of `value`, given each sample's gradients and the inputs' tangents. It runs in JAX."""
    result_axes = range(batch_ndim, value.ndim)
    total = 0
    for gradient, tangent in zip(gradients, tangents, strict=True):
        sample_axes = tuple(range(value.ndim, gradient.ndim))
        total += (gradient * jax.lax.expand_dims(tangent, result_axes)).sum(sample_axes)
    return jnp.asarray(total if jnp.iscomplexobj(value) else jnp.real(total), value.dtype)

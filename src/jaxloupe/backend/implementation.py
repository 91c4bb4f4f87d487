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
    """Its functions take a batch."""

    framework: Framework
    name: str
    value: Function
    gradient: Function | None = None
    both: Function | None = None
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
    name, is_given = name_of(value), gradient is not None or both is not None
    if not is_given:
        both = automatic(framework, value, None if framework.takes_one_sample else result_ndim)
    if framework.takes_one_sample:
        value = _with_rule(value, Implementation(framework, name, value, gradient, both)) if is_given else value
        value, gradient, both = batched(value), gradient and batched(gradient), both and batched(both)
    return Implementation(framework, name, value, gradient, both, is_given)


def automatic(framework: Framework, fun: Function, result_ndim: int | None) -> Function | None:
    """The value and the gradient, if the framework can differentiate."""
    return None if framework is NUMPY else functools.partial(_differentiated, framework, fun, result_ndim)


def _differentiated(framework: Framework, fun: Function, result_ndim: int | None, x: Any) -> tuple[Any, Any]:
    value, _, gradient = value_and_gradient(framework, lambda x: (fun(x), None), x, result_ndim)
    return value, gradient


def _with_rule(fun: Function, sample: Implementation) -> Function:
    """Makes JAX use the given gradient of a function of one sample."""
    ruled = jax.custom_jvp(fun)

    @ruled.defjvp
    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        value, gradient = sample.value_and_gradient(*primals)
        frame = take(primals[0], is_inexact)[1]
        return value, directional(value, frame.taken_from(gradient), frame.taken_from(tangents[0]), 0)

    return ruled


def directional(value: Any, gradients: list[Any], tangents: list[Any], batch_ndim: int) -> Any:
    """In JAX: how the value moves when the inputs move along their tangents."""
    total, result_axes = 0, range(batch_ndim, value.ndim)
    for gradient, tangent in zip(gradients, tangents, strict=True):
        total += (gradient * jax.lax.expand_dims(tangent, result_axes)).sum(tuple(range(value.ndim, gradient.ndim)))
    return jnp.asarray(total if jnp.iscomplexobj(value) else jnp.real(total), value.dtype)

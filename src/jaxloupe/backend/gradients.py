"""Gradients for each sample, in any framework that can differentiate.

A sample's gradient has the result's axes and then the sample's, so for one scalar it has the shape of the input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxloupe.backend.adapters import TORCH
from jaxloupe.backend.adapters.base import Framework, HostArray
from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.backend.conversion import like
from jaxloupe.backend.trees import is_inexact, reshaped, take


@outside_torch_compile
def value_and_gradient(
    framework: Framework, fun: Callable[[Any], tuple[Any, Any]], x: Any, result_ndim: int | None = 0
) -> tuple[Any, Any, Any]:
    """Returns the value, what `fun` returns beside it, and the gradient, from one evaluation.

    The value's last `result_ndim` axes (all, if None) belong to one sample, and samples are taken to be independent.
    """
    inputs, remainder = take(x, is_inexact)
    if not inputs:
        raise TypeError("A gradient is taken with respect to floating-point arrays, and the input has none.")

    def flat_fun(inputs: list[Any]) -> tuple[list[Any], Any]:
        value, aux = fun(remainder.around(inputs))
        if not (framework.owns(value) and is_inexact(value)):
            raise TypeError(f"A gradient needs one floating {framework.name} array as the value, not {value!r}.")
        return [value], aux

    (value,), pullback, aux = framework.vjp(flat_fun, inputs)
    shape = tuple(value.shape)
    batch_ndim = 0 if result_ndim is None else len(shape) - result_ndim
    # One pullback for each element of a sample's result serves all the samples.
    rows = []
    for index in np.ndindex(shape[batch_ndim:]):
        cotangent = np.zeros(shape, framework.dtype_of(value))
        cotangent[(..., *index)] = 1
        rows.append(pullback([like(cotangent, framework, value)]))
    if batch_ndim == len(shape):
        return value, aux, remainder.emptied().around(rows[0])
    gradients = []
    for input_rows in zip(*rows, strict=True):
        stack = framework.module.stack(input_rows, batch_ndim)
        gradients.append(reshaped(stack, shape + tuple(stack.shape[batch_ndim + 1 :])))
    return value, aux, remainder.emptied().around(gradients)


def batch_ndim_of(name: str, value: Any, x: Any, gradient: Any) -> int:
    """Returns the number of batch axes, and raises unless the gradient has the value's axes and then a sample's."""
    value_shape, x_shape, gradient_shape = tuple(value.shape), tuple(x.shape), tuple(gradient.shape)
    count = len(value_shape) + len(x_shape) - len(gradient_shape)
    if count < 0 or value_shape[:count] != x_shape[:count] or gradient_shape != value_shape + x_shape[count:]:
        raise ValueError(
            f"The gradient of {name} has the shape {gradient_shape}, for an input of {x_shape} and a value of"
            f" {value_shape}. It must have the value's axes, and then those of one sample."
        )
    return count


def pulled_back(
    name: str, cotangent: HostArray, inputs: Sequence[Any], gradients: Sequence[HostArray]
) -> list[HostArray]:
    """Returns the cotangent of each input, given that of the value and each sample's gradients."""
    input_cotangents = []
    for x, gradient in zip(inputs, gradients, strict=True):
        batch_ndim = batch_ndim_of(name, cotangent, x, gradient)
        weights = cotangent.reshape(cotangent.shape + (1,) * (gradient.ndim - cotangent.ndim))
        input_cotangents.append(np.asarray((weights * gradient).sum(tuple(range(batch_ndim, cotangent.ndim)))))
    return input_cotangents


def create_pytorch_value_and_grad_fn(value_fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Wraps a PyTorch function of a batch so that it also returns each sample's gradient, from one evaluation.

    The gradient is that of the first output with respect to the first argument, and is returned after all that
    `value_fn` returns. It works under `torch.no_grad`. If the argument requires a gradient, the results can be
    differentiated again.
    """

    def value_and_grad(x: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def first_and_all(x: Any) -> tuple[Any, Any]:
            outputs = value_fn(x, *args, **kwargs)
            first = outputs[0] if isinstance(outputs, tuple | list) else outputs
            return first, outputs

        return value_and_gradient(TORCH, first_and_all, x)[1:]

    return value_and_grad

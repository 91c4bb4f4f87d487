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
    """The value, what `fun` returns beside it, and the gradient, from one evaluation.

    The value's last `result_ndim` axes (all, if None) belong to one sample, and samples are taken to be independent.
    """
    inputs, frame = take(x, is_inexact)
    if not inputs:
        raise TypeError("A gradient is taken with respect to floating-point arrays, and the input has none.")

    def flat(inputs: list[Any]) -> tuple[list[Any], Any]:
        value, extra = fun(frame.around(inputs))
        if not (framework.owns(value) and is_inexact(value)):
            raise TypeError(f"A gradient needs one floating {framework.name} array as the value, not {value!r}.")
        return [value], extra

    (value,), pullback, extra = framework.vjp(flat, inputs)
    shape = tuple(value.shape)
    batch_ndim = 0 if result_ndim is None else len(shape) - result_ndim
    rows = []
    for index in np.ndindex(shape[batch_ndim:]):
        weights = np.zeros(shape, framework.dtype_of(value))
        weights[(..., *index)] = 1
        rows.append(pullback([like(weights, framework, value)]))
    if batch_ndim == len(shape):
        return value, extra, frame.emptied().around(rows[0])
    stacks = (framework.module.stack(row, batch_ndim) for row in zip(*rows, strict=True))
    return (
        value,
        extra,
        frame.emptied().around([reshaped(stack, shape + tuple(stack.shape[batch_ndim + 1 :])) for stack in stacks]),
    )


def batch_ndim_of(name: str, value: Any, x: Any, gradient: Any) -> int:
    """Which the three shapes tell between them."""
    shapes = [tuple(array.shape) for array in (value, x, gradient)]
    count = len(shapes[0]) + len(shapes[1]) - len(shapes[2])
    if count < 0 or shapes[0][:count] != shapes[1][:count] or shapes[2] != shapes[0] + shapes[1][count:]:
        raise ValueError(
            f"The gradient of {name} has the shape {shapes[2]}, for an input of {shapes[1]} and a value of {shapes[0]}."
            " It must have the value's axes, and then those of one sample."
        )
    return count


def pulled_back(
    name: str, cotangent: HostArray, inputs: Sequence[Any], gradients: Sequence[HostArray]
) -> list[HostArray]:
    found = []
    for x, gradient in zip(inputs, gradients, strict=True):
        batch_ndim = batch_ndim_of(name, cotangent, x, gradient)
        weights = cotangent.reshape(cotangent.shape + (1,) * (gradient.ndim - cotangent.ndim))
        found.append(np.asarray((weights * gradient).sum(tuple(range(batch_ndim, cotangent.ndim)))))
    return found


def create_pytorch_value_and_grad_fn(value_fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """From a PyTorch function of a batch, one that also gives each sample's gradient, from one evaluation.

    The gradient is that of the first output with respect to the first argument, and is returned after all that
    `value_fn` returns. It works under `torch.no_grad`. If the argument requires a gradient, the results can be
    differentiated again.
    """

    def value_and_grad(x: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def first_and_all(x: Any) -> tuple[Any, Any]:
            outputs = value_fn(x, *args, **kwargs)
            return outputs[0] if isinstance(outputs, tuple | list) else outputs, outputs

        return value_and_gradient(TORCH, first_and_all, x)[1:]

    return value_and_grad

"""An optimizer for pytrees of any framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxloupe.backend.adapters import NUMPY, framework_of
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.backend.autograd import as_differentiable, with_floats_as_arrays
from jaxloupe.backend.conversion import converted
from jaxloupe.backend.trees import is_inexact, take

__all__ = ["adam"]


class _State(NamedTuple):
    params: PyTree
    means: list[Any]
    squares: list[Any]
    steps: Any


def adam(
    step_size: float, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> tuple[Callable[[PyTree], Any], Callable[[PyTree, Any], Any], Callable[[Any], PyTree]]:
    """Returns `init(x0)`, `update(gradient, state)` and `get_params(state)` for Adam, as Optax computes it.

    The state is a pytree in the framework of `x0`. Nothing is changed in place, and leaves that are not floating, or
    whose gradient is None, stay as they are.

    Args:
        step_size: The learning rate.
        b1: The decay of the mean gradient.
        b2: The decay of its mean square.
        eps: Added to the root of the mean square.

    Examples:
        >>> init, update, get_params = jl.backend.optimizer.adam(0.1)
        >>> round(float(get_params(update(jnp.array(5.0), init(jnp.array(1.0))))), 4)
        0.9
    """
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"b1 and b2 must be at least 0 and below 1, not {b1} and {b2}.")

    @outside_torch_compile
    def init(x0: PyTree) -> _State:
        framework, params = (NUMPY, x0) if framework_of(x0) is NUMPY else as_differentiable(x0)
        params = converted(with_floats_as_arrays(params, np.float32), framework)
        leaves, remainder = take(params, is_inexact)
        params = remainder.around([leaf * 1 for leaf in leaves])  # A copy, which a later write to x0 leaves alone.
        means = [framework.module.zeros_like(leaf) for leaf in leaves]
        squares = [framework.module.zeros_like(leaf) for leaf in leaves]
        return _State(params, means, squares, converted(np.zeros((), np.int32), framework))

    @outside_torch_compile
    def update(gradient: PyTree, state: _State) -> _State:
        framework = framework_of(state.steps) or NUMPY
        leaves, remainder = take(state.params, is_inexact)
        gradients = remainder.taken_from(converted(gradient, framework))
        params, means, squares = [], [], []
        for x, leaf_gradient, mean, square in zip(leaves, gradients, state.means, state.squares, strict=True):
            x, mean, square = step(framework, state.steps, x, leaf_gradient, mean, square)
            params.append(x)
            means.append(mean)
            squares.append(square)
        return _State(remainder.around(params), means, squares, state.steps + 1)

    def step(framework: Framework, steps: Any, x: Any, gradient: Any, mean: Any, square: Any) -> tuple[Any, Any, Any]:
        if gradient is None:
            return x, mean, square
        if tuple(getattr(gradient, "shape", ())) != tuple(x.shape):
            raise ValueError(f"A gradient has the shape {np.shape(gradient)}, and its parameter {tuple(x.shape)}.")
        dtype = framework.dtype_of(x)
        if not framework.owns(gradient):
            gradient = converted(np.asarray(gradient, dtype), framework)
        gradient = framework.cast(framework.detached(gradient), dtype)
        mean = b1 * mean + (1 - b1) * gradient
        square = b2 * square + (1 - b2) * framework.cast(abs(gradient) ** 2, dtype)

        # In half precision, 1 - b2 ** t is 0 and eps is lost.
        wide = jnp.promote_types(dtype, "float32") if dtype.itemsize < 4 else dtype
        t = framework.cast(steps + 1, wide)
        corrected_mean = framework.cast(mean, wide) / (1 - b1**t)
        corrected_square = framework.cast(square, wide) / (1 - b2**t)
        change = corrected_mean / (corrected_square**0.5 + eps)
        return x - framework.cast(step_size * change, dtype), mean, square

    def get_params(state: _State) -> PyTree:
        return state.params

    return init, update, get_params

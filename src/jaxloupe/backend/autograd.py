"""Defines `AutoGrad`, which takes gradients in the same way for JAX, PyTorch and TensorFlow."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxloupe.backend.adapters import JAX, NUMPY, framework_of
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.backend.conversion import converted
from jaxloupe.backend.gradients import value_and_gradient
from jaxloupe.frameworks import equinox

__all__ = ["AutoGrad"]

_is_differentiating = contextvars.ContextVar("is_differentiating", default=False)


class AutoGrad:
    """Takes the gradient of a scalar function with the framework that the variable belongs to.

    The variable is any pytree; leaves that are not floating get None. JAX takes NumPy arrays and Python floats.
    As with `torch.autograd.grad`, PyTorch's results carry no graph, except inside another `AutoGrad`'s function.

    Examples:
        >>> autograd = jl.backend.AutoGrad()
        >>> autograd.set_function(lambda x, scale: scale * (x**2).sum())
        >>> autograd.gradient_and_value(jnp.array([3.0]), scale=2)
        (Array([12.], dtype=float32), Array(18., dtype=float32))
    """

    def __init__(self) -> None:
        self._function: Callable[..., Any] | None = None
        self._compiled: dict[tuple[Framework, bool], Callable[..., Any]] = {}

    def set_function(self, function: Callable[..., Any]) -> None:
        """Sets the function, which is called as `function(variable, **kwargs)`.

        The functions that `get_gradient_jit_fn` and `get_gradient_and_value_jit_fn` returned earlier use it too.
        """
        if not callable(function):
            raise TypeError(f"set_function takes a function, not {function!r}.")
        self._function, self._compiled = function, {}

    def gradient(self, variable: PyTree, **kwargs: Any) -> PyTree:
        """Returns the gradient with respect to `variable`, in its structure."""
        return self._evaluate(False, False, variable, **kwargs)[0]

    def gradient_and_value(self, variable: PyTree, has_aux: bool = False, **kwargs: Any) -> tuple[PyTree, Any]:
        """Returns `(gradient, value)` or, if the function returns a pair and `has_aux`, `(gradient, (value, aux))`."""
        return self._evaluate(has_aux, False, variable, **kwargs)

    def get_gradient_jit_fn(self) -> Callable[..., PyTree]:
        """Returns `gradient`, compiled for JAX and TensorFlow. PyTorch cannot compile its own `autograd.grad`."""
        return lambda variable, **kwargs: self._evaluate(False, True, variable, **kwargs)[0]

    def get_gradient_and_value_jit_fn(
        self, has_aux: bool = False, disable_jit: bool = False
    ) -> Callable[..., tuple[PyTree, Any]]:
        """Returns `gradient_and_value`, compiled for JAX and TensorFlow unless `disable_jit` is set."""
        return functools.partial(self._evaluate, has_aux, not disable_jit)

    @outside_torch_compile
    def _evaluate(self, has_aux: bool, is_compiled: bool, /, variable: PyTree, **kwargs: Any) -> tuple[PyTree, Any]:
        """Returns `(gradient, value)`. The flags are positional, so that the user's keywords cannot clash with them."""
        function, compiled = self._function, self._compiled
        if function is None:
            raise ValueError("AutoGrad has no function yet. Call set_function first.")
        framework, variable = as_differentiable(variable, detach=not _is_differentiating.get())

        def evaluate(variable: PyTree, kwargs: dict[str, Any]) -> tuple[PyTree, Any]:
            return _gradient_and_value(framework, functools.partial(function, **kwargs), variable, has_aux)

        if not is_compiled:
            return evaluate(variable, kwargs)
        if (framework, has_aux) not in compiled:
            compiled[framework, has_aux] = framework.compiled_with_gradients(evaluate)
        return compiled[framework, has_aux](variable, kwargs)


def as_differentiable(tree: PyTree, *, detach: bool = True) -> tuple[Framework, PyTree]:
    """Returns the framework that differentiates a tree, and the tree in it. JAX does so for NumPy and for floats."""
    framework = framework_of(tree)
    if framework is None or framework is NUMPY or framework is JAX:
        return JAX, with_floats_as_arrays(converted(tree, JAX), jnp.asarray)
    tree = converted(tree, framework)
    if detach:
        tree = jax.tree.map(lambda leaf: framework.detached(leaf) if framework.owns(leaf) else leaf, tree)
    return framework, tree


def with_floats_as_arrays(tree: PyTree, as_array: Callable[[float], Any]) -> PyTree:
    """Converts the Python floats of a tree, except those inside an Equinox module, which are its settings."""
    leaves, treedef = jax.tree.flatten(tree)
    for position, is_setting in enumerate(equinox.inside_module(tree)):
        if type(leaves[position]) is float and not is_setting:
            leaves[position] = as_array(leaves[position])
    return jax.tree.unflatten(treedef, leaves)


def _gradient_and_value(
    framework: Framework, fun: Callable[[Any], Any], x: PyTree, has_aux: bool
) -> tuple[PyTree, Any]:
    def scalar_and_aux(x: PyTree) -> tuple[Any, Any]:
        output = fun(x)
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError("With has_aux=True the function must return a pair: the value, and anything else.")
        value, aux = output if has_aux else (output, None)
        shape = tuple(getattr(value, "shape", ()))
        if shape:
            raise TypeError(f"A gradient needs a scalar, and the function returned the shape {shape}.")
        if isinstance(value, tuple | list):
            raise TypeError("A gradient needs a scalar, and the function returned a sequence. Pass has_aux=True.")
        return value, aux

    token = _is_differentiating.set(True)
    try:
        value, aux, gradient = value_and_gradient(framework, scalar_and_aux, x)
    finally:
        _is_differentiating.reset(token)
    if has_aux:
        return gradient, (value, aux)
    return gradient, value

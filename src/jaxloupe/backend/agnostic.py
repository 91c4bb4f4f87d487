"""Functions that take and return the arrays of any framework."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe.backend.adapters import JAX, NUMPY, framework_named, framework_of
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.backend.batches import name_of, with_one_batch_axis
from jaxloupe.backend.conversion import converted
from jaxloupe.backend.crossing import cross, cross_for_gradient
from jaxloupe.backend.host_calls import HostCall, Samples, is_shape
from jaxloupe.backend.implementation import Function, Implementation, autodiff_of, implementation_of
from jaxloupe.backend.trees import has_framework


class FrameworkAgnosticFunction:
    """A function of a batch, written in one framework and callable from all. `make_agnostic` has the arguments.

    Calling it is `get_value`. Results are in the caller's framework, and keep their own dtype.
    """

    def __init__(
        self,
        impl_framework: str,
        value_fn: Function,
        grad_fn: Function | None = None,
        value_and_grad_fn: Function | None = None,
        *,
        sample_ndim: int | None = None,
        result_shape: Any = (),
    ) -> None:
        for given in (value_fn, grad_fn or value_fn, value_and_grad_fn or value_fn):
            if not callable(given):
                raise TypeError(f"value_fn, grad_fn and value_and_grad_fn must be functions, not {given!r}.")
        functools.update_wrapper(self, value_fn, updated=())
        self.__name__ = name_of(value_fn)
        self._samples = _samples(sample_ndim, result_shape)
        framework = framework_named(impl_framework)
        self._implementation = implementation_of(
            framework, value_fn, grad_fn, value_and_grad_fn, self._samples.result_ndim
        )
        # A call from a trace merges the batch axes on the host. Any other call needs that done here.
        self._eager = self._implementation
        if sample_ndim is not None and not framework.takes_one_sample:
            self._eager = _with_batch_axes_merged(self._implementation, sample_ndim)

    def get_value(self, x: PyTree) -> PyTree:
        """Returns the value for each sample. The caller's framework can differentiate it once."""
        eager = self._eager
        # The usual call within one framework stays short, and stays readable to `torch.compile`.
        if eager.framework.owns(x) and not (eager.is_given and eager.framework.is_watched(x)):
            return eager.value(x)
        return self._value_for_any_caller(x)

    @outside_torch_compile
    def _value_for_any_caller(self, x: PyTree) -> PyTree:
        eager = self._eager
        caller = _caller(eager.framework, x)
        if caller is None:
            return HostCall(self._implementation, self._samples, x, has_framework).value(x)
        if caller is eager.framework and not eager.is_given:
            return eager.value(x)
        return cross(caller, eager, x)

    __call__ = get_value

    @outside_torch_compile
    def get_grad(self, x: PyTree) -> PyTree:
        """Returns the gradient for each sample, in the shape of `x`. For a result that has axes, those come first."""
        caller = _caller(self._implementation.framework, x)
        if caller is None:
            return self.get_value_and_grad(x)[1]
        return self._call_for_gradient(caller, self._eager.gradient_alone, x)

    @outside_torch_compile
    def get_value_and_grad(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the value and the gradient, from one evaluation unless only `value_fn` and `grad_fn` were given."""
        caller = _caller(self._implementation.framework, x)
        if caller is None:
            return HostCall(self._implementation, self._samples, x, has_framework).value_and_gradient(x)
        return self._call_for_gradient(caller, self._eager.value_and_gradient, x)

    def _call_for_gradient(self, caller: Framework, fun: Function, x: PyTree) -> Any:
        if caller is self._implementation.framework:
            return fun(x)
        return cross_for_gradient(caller, self._eager, fun, x)

    def __repr__(self) -> str:
        return f"<{self.__name__}, written in {self._implementation.framework.name}, for any framework>"


def _caller(written_in: Framework, x: PyTree) -> Framework | None:
    """Returns the framework of a call, or None for a traced JAX program that has to call back to the host."""
    if written_in is not JAX and any(map(JAX.is_traced, jax.tree.leaves(x))):
        return None
    return framework_of(x) or NUMPY


def _samples(sample_ndim: int | None, result_shape: Any) -> Samples:
    if sample_ndim is not None and (type(sample_ndim) is not int or sample_ndim < 0):
        raise ValueError(f"sample_ndim is the number of axes of one sample, not {sample_ndim!r}.")
    result_shape = (result_shape,) if type(result_shape) is int else result_shape
    is_types = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(result_shape))
    if result_shape is None or not (is_shape(result_shape) or is_types):
        raise TypeError(f"result_shape is a shape or a pytree of jax.ShapeDtypeStructs, not {result_shape!r}.")
    return Samples(1 if sample_ndim is None else sample_ndim, result_shape)


def _with_batch_axes_merged(implementation: Implementation, sample_ndim: int) -> Implementation:
    def wrap(fun: Function | None) -> Any:
        return None if fun is None else functools.partial(with_one_batch_axis, fun, implementation.name, sample_ndim)

    return dataclasses.replace(
        implementation,
        value=wrap(implementation.value),
        gradient=wrap(implementation.gradient),
        both=wrap(implementation.both),
    )


def make_agnostic(
    *,
    implementation: str,
    grad_fn: Function | None = None,
    value_and_grad_fn: Function | None = None,
    value_fn: Function | None = None,
    sample_ndim: int | None = None,
    result_shape: Any = (),
) -> Any:
    """Makes a `FrameworkAgnosticFunction`. Without `value_fn`, this is a decorator.

    A JAX implementation is written for one sample, and is compiled and mapped over the leading axis. A NumPy or
    PyTorch one takes a batch, and works under `jax.jit`, `grad` and `vmap` as one call to the host.

    Args:
        implementation: The framework that the functions are written in.
        grad_fn: Each sample's gradient. NumPy needs this or `value_and_grad_fn` to be differentiated.
        value_and_grad_fn: The value and the gradient together.
        value_fn: The function, of one array or pytree.
        sample_ndim: For NumPy and PyTorch: the last `sample_ndim` axes are one sample, and the others become one batch
            axis. If it is left out it is 1 under JAX's transformations, and other calls pass the input as it is.
        result_shape: The shape of one sample's result, which JAX must know in advance. Its dtype is the input's, and
            at least float32; a `jax.ShapeDtypeStruct`, or a pytree of them, gives another.

    Examples:
        >>> import jax, numpy as np
        >>> @jl.backend.make_agnostic(implementation="numpy", grad_fn=lambda x: -2 * x)
        ... def log_prob(x):
        ...     return -np.sum(x**2, axis=-1)
        >>> jax.jit(jax.grad(log_prob))(jnp.array([1.0, 2.0]))
        Array([-2., -4.], dtype=float32)
    """
    framework_named(implementation)

    def decorate(value_fn: Function) -> FrameworkAgnosticFunction:
        return FrameworkAgnosticFunction(
            implementation, value_fn, grad_fn, value_and_grad_fn, sample_ndim=sample_ndim, result_shape=result_shape
        )

    return decorate if value_fn is None else decorate(value_fn)


def make_agnostic_simple(
    *, implementation: str, sample_ndim: int = 1, result_shape: Any = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that converts all arguments to `implementation`, and the results back. Nothing is mapped.

    Gradients flow through it unless it is written in NumPy. Under JAX's transformations the traced arguments are the
    batch, and `sample_ndim` and `result_shape` mean what they do in `make_agnostic`.
    """
    framework, samples = framework_named(implementation), _samples(sample_ndim, result_shape)

    def decorate(fun: Callable[..., Any]) -> Callable[..., Any]:
        def value(arguments: Any) -> Any:
            args, kwargs = arguments
            return fun(*args, **kwargs)

        both = autodiff_of(framework, value, samples.result_ndim)
        native = Implementation(framework, name_of(fun), value, both=both)

        @functools.wraps(fun, updated=())
        @outside_torch_compile
        def agnostic(*args: Any, **kwargs: Any) -> Any:
            arguments = args, kwargs
            caller = _caller(framework, arguments)
            if caller is None:
                return HostCall(native, samples, arguments, JAX.is_traced).value(arguments)
            if caller is framework:
                return value(converted(arguments, framework))
            return cross(caller, native, arguments)

        return agnostic

    return decorate

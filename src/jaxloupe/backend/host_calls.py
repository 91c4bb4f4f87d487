"""Calls a function of another framework from a traced JAX program, with one callback for the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe._compat import shardings
from jaxloupe.backend.adapters import JAX, NUMPY
from jaxloupe.backend.adapters.base import COMPLEX_DERIVATIVE, HostArray, refusing_second_derivative
from jaxloupe.backend.batches import batch_shape
from jaxloupe.backend.conversion import converted
from jaxloupe.backend.implementation import Implementation, directional_derivative
from jaxloupe.backend.trees import Remainder, is_inexact, take
from jaxloupe.errors import GradientError
from jaxloupe.pytree.leaves import LeafError, check_fits


class Samples(NamedTuple):
    """What JAX must know of one sample before it calls the function."""

    ndim: int
    result: Any
    """The shape of one sample's result, or a pytree of `ShapeDtypeStruct`s."""

    @property
    def result_ndim(self) -> int:
        shape = self.result if is_shape(self.result) else getattr(self.result, "shape", ())
        return len(shape)

    def result_types(self, arrays: list[Any]) -> Any:
        if not is_shape(self.result):
            return self.result
        floats = [array for array in arrays if is_inexact(array)]
        return jax.ShapeDtypeStruct(self.result, jnp.promote_types(jnp.result_type(float, *floats), "float32"))


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(length, int | np.integer) for length in value)


class HostCall:
    """A call for inputs of the types of `x`. It keeps no array, since its JVP may be traced after `x`'s trace ends."""

    def __init__(
        self, implementation: Implementation, samples: Samples, x: Any, is_batch: Callable[[Any], bool]
    ) -> None:
        arrays, self._remainder = take(x, is_batch)
        self._batch = batch_shape(implementation.name, arrays, samples.ndim)
        self._implementation, self._result = implementation, samples.result_types(arrays)
        self._is_differentiable = list(map(is_inexact, arrays))
        self._gradient_remainder = take(x, lambda leaf: is_batch(leaf) and is_inexact(leaf))[1].emptied()
        self._job = _Job(implementation, samples.ndim, self._remainder, self._gradient_remainder)

    def value(self, x: Any) -> Any:
        def call(*arrays: Any) -> Any:
            return self._callback("value", self._result, arrays)

        def rule(arrays: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            value, gradients = self._value_and_gradients(arrays)
            return value, directional_derivative(
                value, gradients, list(compress(tangents, self._is_differentiable)), len(self._batch)
            )

        wrapped = jax.custom_jvp(_named(call, self._implementation.name))
        wrapped.defjvp(rule)
        return wrapped(*self._remainder.taken_from(x))

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        value, gradients = self._value_and_gradients(self._remainder.taken_from(x))
        return value, self._gradient_remainder.around(gradients)

    def _value_and_gradients(self, arrays: Any) -> tuple[Any, list[Any]]:
        name, result = self._implementation.name, self._result
        self._implementation.check_differentiable()
        if not isinstance(result, jax.ShapeDtypeStruct) or not jnp.issubdtype(result.dtype, jnp.inexact):
            raise GradientError(f"{name} has a gradient only if its result is one floating array.")
        differentiable = list(compress(arrays, self._is_differentiable))
        if not differentiable:
            raise TypeError(f"A gradient is taken with respect to floating-point arrays, and {name} was given none.")
        if any(jnp.issubdtype(array.dtype, jnp.complexfloating) for array in (result, *differentiable)):
            raise GradientError(COMPLEX_DERIVATIVE.format(name))
        types = [
            jax.ShapeDtypeStruct(result.shape + array.shape[len(self._batch) :], array.dtype)
            for array in differentiable
        ]
        guarded = jax.custom_jvp(_named(lambda *arrays: self._callback("both", (result, types), arrays), name))
        guarded.defjvp(refusing_second_derivative(name))
        return guarded(*arrays)

    def _callback(self, method: str, types: Any, arrays: Any) -> Any:
        job = self._job
        callback = _named(lambda *arrays: job.run(method, types, arrays), self._implementation.name)
        batch_types = jax.tree.map(lambda sample: jax.ShapeDtypeStruct(self._batch + sample.shape, sample.dtype), types)
        results = jax.pure_callback(callback, batch_types, *arrays, vmap_method="broadcast_all")
        # Inside `shard_map`, JAX takes a callback's result to be the same on every device.
        axes: set[Any] = set()
        for array in arrays:
            axes.update(shardings.varying_axes(jax.typeof(array)))
        return jax.tree.map(lambda result: shardings.varying(result, sorted(axes, key=str)), results)


def _named(fun: Callable[..., Any], name: str) -> Callable[..., Any]:
    fun.__name__ = fun.__qualname__ = name
    return fun


class _Job(NamedTuple):
    """The part that runs on the host. It must start no JAX computation, which could wait for the one that called it."""

    implementation: Implementation
    sample_ndim: int
    remainder: Remainder
    gradient_remainder: Remainder

    def run(self, method: str, types: Any, arrays: Any) -> Any:
        implementation = self.implementation
        batch = batch_shape(implementation.name, arrays, self.sample_ndim)
        count = math.prod(batch)
        merged = [JAX.to_host(array).reshape(count, *array.shape[len(batch) :]).copy() for array in arrays]
        x = converted(self.remainder.around(merged), implementation.framework)
        if method == "value":
            results = implementation.value(x)
        else:
            value, gradient = implementation.value_and_gradient(x)
            results = value, self.gradient_remainder.taken_from(gradient)
        return jax.tree.map(lambda expected, result: self._checked(result, expected, batch), types, results)

    def _checked(self, result: Any, expected: jax.ShapeDtypeStruct, batch: tuple[int, ...]) -> HostArray:
        """Returns a result with the type that JAX was promised, and raises if the cast would lose data."""
        name, count = self.implementation.name, math.prod(batch)
        array = np.asarray(converted(result, NUMPY))
        loses_fraction = jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.issubdtype(expected.dtype, jnp.inexact)
        loses_imaginary_part = np.iscomplexobj(array) and expected.dtype.kind != "c"
        if array.shape != (count, *expected.shape) or loses_fraction or loses_imaginary_part:
            raise ValueError(
                f"For a batch of {count}, {name} or its gradient returned {array.dtype}{list(array.shape)} in"
                f" place of {expected.dtype}{[count, *expected.shape]}. Check sample_ndim and result_shape."
            )
        try:
            check_fits(array, expected.dtype)
        except LeafError as error:
            raise ValueError(f"The result of {name} is too large: {error.message}") from None
        return array.astype(expected.dtype, copy=False).reshape(batch + expected.shape)

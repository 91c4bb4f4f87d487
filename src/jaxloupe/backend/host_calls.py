"""A function of another framework inside a traced JAX program, as one callback for the whole batch."""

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
from jaxloupe.backend.implementation import Implementation, directional
from jaxloupe.backend.trees import Remainder, is_inexact, take
from jaxloupe.errors import GradientError
from jaxloupe.pytree.leaves import LeafError, check_fits


class Samples(NamedTuple):
    ndim: int
    result: Any
    """For one sample: a shape, or a pytree of `ShapeDtypeStruct`s."""

    @property
    def result_ndim(self) -> int:
        return len(self.result if is_shape(self.result) else getattr(self.result, "shape", ()))

    def result_types(self, arrays: list[Any]) -> Any:
        if not is_shape(self.result):
            return self.result
        floats = [array for array in arrays if is_inexact(array)]
        return jax.ShapeDtypeStruct(self.result, jnp.promote_types(jnp.result_type(float, *floats), "float32"))


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(length, int | np.integer) for length in value)


class HostCall:
    """Made for an input like `x`. It keeps only types, since its rule may be traced after `x`'s trace has ended."""

    def __init__(
        self, implementation: Implementation, samples: Samples, x: Any, is_batch: Callable[[Any], bool]
    ) -> None:
        arrays, self._frame = take(x, is_batch)
        self._batch = batch_shape(implementation.name, arrays, samples.ndim)
        self._implementation, self._result = implementation, samples.result_types(arrays)
        self._is_varied = list(map(is_inexact, arrays))
        self._gradient_frame = take(x, lambda leaf: is_batch(leaf) and is_inexact(leaf))[1].emptied()
        self._job = _Job(implementation, samples.ndim, self._frame, self._gradient_frame)

    def value(self, x: Any) -> Any:
        def call(*arrays: Any) -> Any:
            return self._callback("value", self._result, arrays)

        def rule(arrays: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            value, gradients = self._both(arrays)
            return value, directional(value, gradients, list(compress(tangents, self._is_varied)), len(self._batch))

        ruled = jax.custom_jvp(_named(call, self._implementation.name))
        ruled.defjvp(rule)
        return ruled(*self._frame.taken_from(x))

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        value, gradients = self._both(self._frame.taken_from(x))
        return value, self._gradient_frame.around(gradients)

    def _both(self, arrays: Any) -> tuple[Any, list[Any]]:
        name, result = self._implementation.name, self._result
        self._implementation.check_differentiable()
        if not isinstance(result, jax.ShapeDtypeStruct) or not jnp.issubdtype(result.dtype, jnp.inexact):
            raise GradientError(f"{name} has a gradient only if its result is one floating array.")
        varied = list(compress(arrays, self._is_varied))
        if not varied:
            raise TypeError(f"A gradient is taken with respect to floating-point arrays, and {name} was given none.")
        if any(jnp.issubdtype(array.dtype, jnp.complexfloating) for array in (result, *varied)):
            raise GradientError(COMPLEX_DERIVATIVE.format(name))
        types = [jax.ShapeDtypeStruct(result.shape + array.shape[len(self._batch) :], array.dtype) for array in varied]
        guarded = jax.custom_jvp(_named(lambda *arrays: self._callback("both", (result, types), arrays), name))
        guarded.defjvp(refusing_second_derivative(name))
        return guarded(*arrays)

    def _callback(self, method: str, types: Any, arrays: Any) -> Any:
        job = self._job
        callback = _named(lambda *arrays: job.run(method, types, arrays), self._implementation.name)
        whole = jax.tree.map(lambda one: jax.ShapeDtypeStruct(self._batch + one.shape, one.dtype), types)
        results = jax.pure_callback(callback, whole, *arrays, vmap_method="broadcast_all")
        # Inside `shard_map`, JAX takes a callback's result to be the same on every device.
        axes = sorted({axis for array in arrays for axis in shardings.varying_axes(jax.typeof(array))}, key=str)
        return jax.tree.map(lambda result: shardings.varying(result, axes), results)


def _named(fun: Callable[..., Any], name: str) -> Callable[..., Any]:
    fun.__name__ = fun.__qualname__ = name
    return fun


class _Job(NamedTuple):
    """What runs on the host. It may not start any JAX computation, which could wait for the one that called it."""

    implementation: Implementation
    sample_ndim: int
    frame: Remainder
    gradient_frame: Remainder

    def run(self, method: str, types: Any, arrays: Any) -> Any:
        own = self.implementation
        batch = batch_shape(own.name, arrays, self.sample_ndim)
        count = math.prod(batch)
        merged = [JAX.to_host(array).reshape(count, *array.shape[len(batch) :]).copy() for array in arrays]
        x = converted(self.frame.around(merged), own.framework)
        if method == "value":
            results = own.value(x)
        else:
            value, gradient = own.value_and_gradient(x)
            results = value, self.gradient_frame.taken_from(gradient)

        def fitted(expected: jax.ShapeDtypeStruct, result: Any) -> HostArray:
            array = np.asarray(converted(result, NUMPY))
            loses = jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.issubdtype(expected.dtype, jnp.inexact)
            if (
                array.shape != (count, *expected.shape)
                or loses
                or np.iscomplexobj(array) > (expected.dtype.kind == "c")
            ):
                raise ValueError(
                    f"For a batch of {count}, {own.name} or its gradient returned {array.dtype}{list(array.shape)} in"
                    f" place of {expected.dtype}{[count, *expected.shape]}. Check sample_ndim and result_shape."
                )
            try:
                check_fits(array, expected.dtype)
            except LeafError as error:
                raise ValueError(f"The result of {own.name} is too large: {error.message}") from None
            return array.astype(expected.dtype, copy=False).reshape(batch + expected.shape)

        return jax.tree.map(fitted, types, results)

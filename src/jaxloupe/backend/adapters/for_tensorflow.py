"""The adapter for TensorFlow."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from jaxloupe._compat import runtimes
from jaxloupe.backend.adapters.base import (
    Flat,
    Framework,
    HostArray,
    Pullback,
    refusing_second_derivative,
    writable_view,
)
from jaxloupe.backend.device_names import DeviceName
from jaxloupe.pytree.host import ALIGNMENT

_OPTIONS = ("autograph", "input_signature", "jit_compile", "reduce_retracing")


class TensorFlow(Framework):
    name = package = "tensorflow"
    without_preallocation: ClassVar[Mapping[str, str]] = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}

    def owns(self, leaf: object) -> bool:
        tf = sys.modules.get("tensorflow")
        return isinstance(leaf, (getattr(tf, "Tensor", ()), getattr(tf, "Variable", ())))

    def dtype_of(self, array: Any) -> np.dtype:
        return np.dtype(array.dtype.as_numpy_dtype)

    def cast(self, array: Any, dtype: np.dtype) -> Any:
        return self.module.cast(array, dtype)

    def to_host(self, array: Any) -> HostArray:
        if not self.module.executing_eagerly():
            raise TypeError("it is inside a tf.function, and has no value yet.")
        tensor = self.module.convert_to_tensor(array)
        if "CPU" not in tensor.device or self.dtype_of(tensor).isbuiltin != 1 or not tensor.dtype.is_numeric:
            return np.asarray(tensor.numpy())
        return np.from_dlpack(tensor)

    def from_host(self, array: HostArray) -> Any:
        # Its kernels stop the process if they are given memory that is not aligned.
        is_plain = array.dtype.isbuiltin == 1 and array.size and array.flags.c_contiguous
        if is_plain and array.ctypes.data % ALIGNMENT == 0:
            return self.module.experimental.dlpack.from_dlpack(writable_view(array).__dlpack__())
        return self.module.constant(array.copy())

    def has_started(self) -> bool:
        return runtimes.has_tensorflow_started()

    def find_device(self, name: DeviceName) -> Any | None:
        devices = self.module.config.list_logical_devices(name.kind.upper())[name.number or 0 :]
        return devices[0].name if devices else None

    def device_of(self, array: Any) -> Any:
        return array.device or None

    def placing(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        return self.module.device(device)

    def moved(self, array: Any, device: Any) -> Any:
        if array.device.endswith(device):
            return array  # A variable stays a variable.
        with self.placing(device):
            return self.module.identity(array)

    def takes_option(self, name: str, value: object) -> bool:
        return name in _OPTIONS or name.startswith("experimental_")

    def compiled(self, fun: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return self.module.function(fun, **{"jit_compile": True, **options})

    def compiled_with_gradients(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        return self.module.function(fun)

    def is_watched(self, array: Any) -> bool:
        return True  # It does not tell whether a tape is recording.

    def vjp(self, fun: Flat, inputs: list[Any]) -> tuple[list[Any], Pullback, Any]:
        watched = [self.module.identity(array) for array in inputs]
        with self.module.GradientTape(persistent=True) as tape:
            tape.watch(watched)
            results, aux = fun(watched)

        def pullback(cotangents: list[Any]) -> list[Any]:
            gradients = self._fill_missing_gradients(watched, tape.gradient(results, watched, cotangents))
            return list(map(self.module.convert_to_tensor, gradients))

        return results, pullback, aux

    def with_pullback(
        self, name: str, forward: Callable[[list[Any]], tuple[list[Any], Pullback]], inputs: list[Any]
    ) -> list[Any]:
        refuse = refusing_second_derivative(name)

        def foreign(*primals: Any) -> tuple[list[Any], Callable[..., Any]]:
            results, pullback = forward(list(primals))

            def gradients(*cotangents: Any) -> list[Any]:
                # Tied to the inputs, so that a second derivative meets the refusal instead of a constant.
                return self.with_pullback(name, lambda _: (pullback(list(cotangents)), refuse), [*cotangents, *primals])

            return results, gradients

        return list(self.module.custom_gradient(foreign)(*map(self.module.identity, inputs)))

"""The adapter for JAX. Traced arrays reach other frameworks through `host_calls`, not through here."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe._compat import arrays, runtimes
from jaxloupe.backend.adapters.base import Flat, Framework, HostArray, Pullback
from jaxloupe.backend.device_names import DeviceName

PLATFORMS = ("cpu", "cuda", "gpu", "rocm", "tpu")


class Jax(Framework):
    name = package = "jax"
    takes_one_sample = True
    without_preallocation: ClassVar[Mapping[str, str]] = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    @property
    def module(self) -> Any:
        return jnp

    def owns(self, leaf: object) -> bool:
        return isinstance(leaf, jax.Array)

    def dtype_of(self, array: Any) -> np.dtype:
        return array.dtype

    def cast(self, array: Any, dtype: np.dtype) -> Any:
        return array.astype(dtype)

    def to_host(self, array: Any) -> HostArray:
        if self.is_traced(array):
            raise TypeError(
                "it is being traced, and has no value yet. `make_agnostic` calls other frameworks from there."
            )
        if not isinstance(array.dtype, np.dtype):
            raise TypeError("no other framework has typed PRNG keys. Convert its `jax.random.key_data`.")
        return np.asarray(array)

    def from_host(self, array: HostArray) -> Any:
        return arrays.from_host([array], False, None, copy=False)[0]

    def address(self, array: Any) -> int | None:
        return array.unsafe_buffer_pointer() if array.sharding.num_devices == 1 else None

    def stored_dtype(self, dtype: np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(dtype)

    def is_on_accelerator(self, array: Any) -> bool:
        is_plain = not self.is_traced(array) and isinstance(array.dtype, np.dtype)
        return is_plain and [device.platform for device in array.sharding.device_set] == ["gpu"]

    def exported(self, array: Any, *, copy: bool) -> Any:
        with arrays.outside_any_trace():
            return array.copy() if copy else array

    def from_accelerator(self, exported: Any) -> Any | None:
        return jax.dlpack.from_dlpack(exported) if self.find_device(DeviceName("gpu", 0)) else None

    def has_started(self) -> bool:
        return runtimes.has_jax_started()

    def find_device(self, name: DeviceName) -> Any | None:
        try:
            return jax.local_devices(backend=name.kind)[name.number or 0]
        except (IndexError, RuntimeError):
            return None

    def device_of(self, array: Any) -> Any:
        is_placed = not self.is_traced(array) and array.committed and len(array.devices()) == 1
        return array.device if is_placed else None

    def placing(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        return jax.default_device(device)

    def moved(self, array: Any, device: Any) -> Any:
        return jax.device_put(array, device)

    def takes_option(self, name: str, value: object) -> bool:
        return value in PLATFORMS if name == "backend" else name in inspect.signature(jax.jit).parameters

    def compiled(self, fun: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.jit(fun, **options)

    def compiled_with_gradients(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        return eqx.filter_jit(fun)

    def is_traced(self, array: Any) -> bool:
        return isinstance(array, jax.core.Tracer)

    def vjp(self, fun: Flat, inputs: list[Any]) -> tuple[list[Any], Pullback, Any]:
        results, pullback, aux = eqx.filter_vjp(fun, inputs, has_aux=True)
        return results, lambda cotangents: pullback(cotangents)[0], aux

"""PyTorch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe.backend.adapters.base import (
    Flat,
    Framework,
    HostArray,
    Pullback,
    refusing_second_derivative,
    writable_view,
)
from jaxloupe.backend.adapters.for_jax import PLATFORMS
from jaxloupe.backend.device_names import DeviceName

F = TypeVar("F", bound=Callable[..., Any])


def outside_torch_compile(fun: F) -> F:
    """`torch.compile` reads Python code, and fails on JAX's pytrees. This makes it call `fun` as it is."""

    @functools.wraps(fun)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        return (compiler.disable(fun) if compiler and compiler.is_compiling() else fun)(*args, **kwargs)

    return cast(F, guarded)


class Torch(Framework):
    name, package = "pytorch", "torch"
    has_only_writable_arrays = True

    def owns(self, leaf: object) -> bool:
        return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))

    def dtype_of(self, array: Any) -> np.dtype:
        return _numpy_dtype(array.dtype)

    def cast(self, array: Any, dtype: np.dtype) -> Any:
        return array.to(_torch_dtype(self.module, dtype))

    def _plain(self, array: Any) -> Any:
        """DLPack knows nothing of a conjugation or a negation that is still to be done."""
        if array.layout != self.module.strided or array.is_meta or array.is_nested:
            raise TypeError("it is not a dense tensor that holds data.")
        is_plain = not (array.requires_grad or array.is_conj() or array.is_neg())
        return array if is_plain else array.detach().resolve_conj().resolve_neg()

    def to_host(self, array: Any) -> HostArray:
        dtype, tensor = self.dtype_of(array), self._plain(array).cpu()
        if _carrier(dtype) is dtype:
            return np.from_dlpack(tensor)
        return np.from_dlpack(tensor.view(_torch_dtype(self.module, _carrier(dtype)))).view(dtype)

    def from_host(self, array: HostArray) -> Any:
        dtype = _torch_dtype(torch := self.module, array.dtype)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device="cpu")
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        tensor = torch.from_dlpack(writable_view(array.view(_carrier(array.dtype))).__dlpack__())
        return tensor if tensor.dtype is dtype else tensor.view(dtype)

    def address(self, array: Any) -> int | None:
        return array.data_ptr()

    def is_on_accelerator(self, array: Any) -> bool:
        return array.is_cuda

    def exported(self, array: Any, *, copy: bool) -> Any:
        dense = self._plain(array).contiguous()
        return dense.clone() if copy else dense

    def from_accelerator(self, exported: Any) -> Any | None:
        return self.module.from_dlpack(exported) if self.module.cuda.is_available() else None

    def has_started(self) -> bool:
        return self.is_imported and self.module.cuda.is_initialized()

    def find_device(self, name: DeviceName) -> Any | None:
        torch, number = self.module, name.number or 0
        if name.kind == "gpu" and number < torch.cuda.device_count():
            return torch.device("cuda", number)
        return torch.device("cpu") if (name.kind, number) == ("cpu", 0) else None

    def device_of(self, array: Any) -> Any:
        return array.device

    def placing(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        return device

    def moved(self, array: Any, device: Any) -> Any:
        return array.to(device)

    def takes_option(self, name: str, value: object) -> bool:
        return (
            value not in PLATFORMS
            if name == "backend"
            else name in ("disable", "dynamic", "fullgraph", "mode", "options")
        )

    def compiled(self, fun: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return self.module.compile(fun, **options)

    def is_watched(self, array: Any) -> bool:
        return self._is_recorded(array) or self.module.autograd.forward_ad.unpack_dual(array).tangent is not None

    def _is_recorded(self, array: Any) -> bool:
        return array.requires_grad and self.module.is_grad_enabled()

    def detached(self, array: Any) -> Any:
        return array.detach()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        with self.module.inference_mode(False), self.module.enable_grad():
            yield

    def vjp(self, fun: Flat, inputs: list[Any]) -> tuple[list[Any], Pullback, Any]:
        """Where an input is watched, the results and the gradients can be differentiated again."""
        torch, watched = self.module, list(map(self._is_recorded, inputs))
        with self._recording():
            own = [
                x.clone() if kept else x.detach().clone().requires_grad_()
                for x, kept in zip(inputs, watched, strict=True)
            ]
            results, extra = fun(own)

        def pullback(cotangents: list[Any]) -> list[Any]:
            pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
            found = [None] * len(own)
            if pairs:
                outputs, weights = zip(*pairs, strict=True)
                with self._recording():
                    found = torch.autograd.grad(
                        outputs, own, weights, retain_graph=True, create_graph=any(watched), allow_unused=True
                    )
            return self._connected(own, found)

        if any(watched):
            return results, pullback, extra
        return (
            list(map(self.detached, results)),
            pullback,
            jax.tree.map(lambda x: x.detach() if self.owns(x) else x, extra),
        )

    def with_pullback(
        self, name: str, forward: Callable[[list[Any]], tuple[list[Any], Pullback]], inputs: list[Any]
    ) -> list[Any]:
        return list(_function_class(self.module).apply(name, forward, *inputs))


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise TypeError(f"only PyTorch has the dtype {name}.")
    return np.dtype(getattr(jnp, name))


@functools.cache
def _torch_dtype(torch: Any, dtype: np.dtype) -> Any:
    if not hasattr(torch, dtype.name) or dtype.name in ("int2", "int4", "uint2", "uint4"):
        raise TypeError(f"PyTorch has no dtype {dtype.name}.")
    return getattr(torch, dtype.name)


def _carrier(dtype: np.dtype) -> np.dtype:
    """NumPy's DLPack does not know bfloat16 and its kin, so they cross as integers."""
    return dtype if dtype.kind in "biufc" and dtype.isbuiltin == 1 else np.dtype(f"int{8 * dtype.itemsize}")


@functools.cache
def _function_class(torch: Any) -> Any:
    class Foreign(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, name: str, forward: Any, *inputs: Any) -> tuple[Any, ...]:
            results, context.pullback = forward([x.detach() for x in inputs])
            context.function_name = name
            context.save_for_backward(*inputs)
            return tuple(results)

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
            name = context.function_name

            def gradients(given: list[Any]) -> tuple[list[Any], Pullback]:
                return context.pullback(given[: len(cotangents)]), refusing_second_derivative(name)

            # Tied to the inputs, so that a second derivative meets the refusal instead of a constant.
            return None, None, *Foreign.apply(name, gradients, *cotangents, *context.saved_tensors)

    return Foreign

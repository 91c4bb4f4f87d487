"""Compiling with whichever framework the arguments belong to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import jax

from jaxloupe.backend.adapters import FRAMEWORKS, JAX, TENSORFLOW, TORCH, framework_of
from jaxloupe.backend.adapters.base import Framework

F = TypeVar("F", bound=Callable[..., Any])


def jit(
    func: Callable[..., Any] | None = None, jax: bool = True, tensorflow: bool = True, torch: bool = True, **kwargs: Any
) -> Callable[..., Any]:
    """Compiles with `jax.jit`, `torch.compile` or `tf.function`, whichever suits the arguments of each call.

    With only NumPy arrays the function runs as it is, and with no arrays at all JAX compiles it. Without `func`, this
    is a decorator.

    Args:
        func: The function.
        jax: Whether to compile for JAX.
        tensorflow: Whether to compile for TensorFlow, where `jit_compile` is on unless you turn it off.
        torch: Whether to compile for PyTorch.
        **kwargs: Each goes to the compiler that knows it. `backend` is JAX's if it names a platform, and otherwise
            PyTorch's.

    Examples:
        >>> jl.backend.jit(lambda x, n: x[:n], static_argnums=1)(jnp.arange(5), 2)
        Array([0, 1], dtype=int32)
    """
    for name, value in kwargs.items():
        if not any(framework.takes_option(name, value) for framework in FRAMEWORKS):
            raise TypeError(f"None of jax.jit, torch.compile and tf.function takes the option {name!r}.")
    enabled = [framework for framework, is_on in ((JAX, jax), (TENSORFLOW, tensorflow), (TORCH, torch)) if is_on]
    decorate = functools.partial(_compiled_for, enabled=enabled, options=kwargs)
    return decorate if func is None else decorate(func)


def tf_function(func: Callable[..., Any] | None = None, jit_compile: bool = False, **kwargs: Any) -> Callable[..., Any]:
    """Applies `tf.function` for calls with TensorFlow's tensors. Other calls run the function as it is."""
    return jit(func, jax=False, torch=False, jit_compile=jit_compile, **kwargs)


def _compiled_for(
    func: Callable[..., Any], enabled: Collection[Framework], options: Mapping[str, Any]
) -> Callable[..., Any]:
    if not callable(func):
        raise TypeError(f"jit takes a function, not {func!r}.")

    @functools.cache
    def compiled(framework: Framework) -> Callable[..., Any]:
        known = {name: value for name, value in options.items() if framework.takes_option(name, value)}
        return framework.compiled(func, **known) if framework in enabled else func

    @functools.wraps(func, updated=())
    def dispatched(*args: Any, **kwargs: Any) -> Any:
        return compiled(framework_of((args, kwargs)) or JAX)(*args, **kwargs)

    return dispatched


def try_jit_jax(f: F) -> F:
    """Returns a function that runs `jax.jit(f)` if that works, and otherwise `f`.

    Whether it works shows only in a call. After a call that fails under `jit` and succeeds without, `f` runs as it is.
    If it fails both ways, the error is that of the plain call.

    Examples:
        >>> jl.backend.try_jit_jax(lambda x: x if x > 0 else -x)(jnp.array(-2))
        Array(2, dtype=int32, weak_type=True)
    """
    return cast(F, with_fallback(jax.jit(f), f))


def with_fallback(preferred: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    has_failed = False

    @functools.wraps(fallback, updated=())
    def attempt(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        if not has_failed:
            try:
                return preferred(*args, **kwargs)
            except Exception:
                pass  # Code that needs concrete values can fail in any way at all.
        result = fallback(*args, **kwargs)
        has_failed = True
        return result

    return attempt

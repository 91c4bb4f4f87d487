"""`create_dispatch`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jaxloupe.backend.adapters import JAX, NUMPY, TORCH, framework_of
from jaxloupe.backend.batches import over_leading_axis
from jaxloupe.backend.compiling import try_jit_jax


def create_dispatch(
    impl_np: Callable[..., Any] | None = None,
    impl_torch: Callable[..., Any] | None = None,
    impl_jax: Callable[..., Any] | None = None,
    vmap_jax: bool = False,
    use_jit: bool = False,
) -> Callable[..., Any]:
    """Returns a function that calls the implementation for its arguments' framework. Nothing is converted.

    A call without arrays goes to the first implementation that was given.

    Args:
        impl_np: For NumPy.
        impl_torch: For PyTorch.
        impl_jax: For JAX.
        vmap_jax: Whether `impl_jax` is written for one sample, and is to be mapped over its arrays' leading axis.
        use_jit: Whether to compile `impl_jax`, as `try_jit_jax` does.

    Examples:
        >>> import numpy as np
        >>> jl.backend.create_dispatch(impl_np=np.sum, impl_jax=jnp.sum)(a=jnp.ones(3))
        Array(3., dtype=float32)
    """
    if impl_jax is not None:
        if vmap_jax:
            impl_jax = over_leading_axis(impl_jax)
        if use_jit:
            impl_jax = try_jit_jax(impl_jax)
    arguments = {NUMPY: impl_np, TORCH: impl_torch, JAX: impl_jax}
    implementations = {framework: fun for framework, fun in arguments.items() if fun is not None}
    if not implementations:
        raise ValueError("create_dispatch needs at least one of impl_np, impl_torch and impl_jax.")
    default = next(iter(implementations))

    @functools.wraps(implementations[default], updated=())
    def dispatched(*args: Any, **kwargs: Any) -> Any:
        framework = framework_of((args, kwargs)) or default
        if framework not in implementations:
            names = " and ".join(other.name for other in implementations)
            raise TypeError(
                f"The arguments are {framework.name} arrays, and there are implementations only for {names}."
            )
        return implementations[framework](*args, **kwargs)

    return dispatched

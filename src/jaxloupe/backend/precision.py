"""`full_precision`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxloupe.backend.adapters import owner_of
from jaxloupe.backend.trees import map_arrays

P = ParamSpec("P")
T = TypeVar("T")

_SINGLE = np.dtype("float32")
_HALVES = (np.dtype(jnp.bfloat16), np.dtype("float16"))


def full_precision(fun: Callable[P, T]) -> Callable[P, T]:
    """Runs `fun` with its float16 and bfloat16 arguments raised to float32, and casts float32 results back.

    If `fun` is a pytree, such as an Equinox model, its own arrays are raised too; a `torch.nn.Module`'s are not.
    Without half-precision arrays
    nothing is cast, and with both kinds the results stay float32. Gradients flow through the casts.

    Examples:
        >>> x = jnp.full(2, 300, "float16")
        >>> jl.backend.full_precision(lambda x: jnp.sqrt((x * x).mean()))(x)
        Array(300., dtype=float16)
    """

    @functools.wraps(fun, updated=())
    def bridged(*args: P.args, **kwargs: P.kwargs) -> T:
        halves: set[np.dtype] = set()

        def raised(leaf: Any) -> Any:
            owner = owner_of(leaf)
            if owner is None or owner.dtype_of(leaf) not in _HALVES:
                return leaf
            halves.add(owner.dtype_of(leaf))
            return owner.cast(leaf, _SINGLE)

        def lowered(leaf: Any) -> Any:
            owner = owner_of(leaf)
            return owner.cast(leaf, next(iter(halves))) if owner and owner.dtype_of(leaf) == _SINGLE else leaf

        wide_fun, *wide_args = map_arrays(raised, (fun, *args))
        result = wide_fun(*wide_args, **dict(zip(kwargs, map_arrays(raised, kwargs.values()), strict=True)))
        return map_arrays(lowered, [result])[0] if len(halves) == 1 else result

    return bridged

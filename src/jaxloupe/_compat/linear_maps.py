"""A primitive for a linear map that brings its own transpose.

`jax.custom_derivatives.linear_call` does the same, but has no rule for `vmap` or for a second derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_linear_map = Primitive("linear_map")


def linear_map(apply: Callable[..., Any], transposed: Callable[..., Any], like: Any, x: Any, *others: Any) -> Any:
    """Returns `apply(x, *others)`, which must have the type of `like`.

    Its transpose in `x` is `transposed(cotangent, *others)`. Neither function may close over a tracer. Every
    transformation but transposition replaces the primitive by a plain call of `apply`.
    """
    return _linear_map.bind(x, *others, apply=apply, transposed=transposed, aval=jax.typeof(like))


def _applied(*operands: Any, apply: Callable[..., Any], **_: Any) -> Any:
    return apply(*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, apply: Callable[..., Any], **_: Any) -> Any:
    return jax.jvp(apply, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangent: Any, x: Any, *others: Any, transposed: Callable[..., Any], **_: Any) -> list[Any]:
    x_cotangent = None if type(cotangent) is ad.Zero else transposed(cotangent, *others)
    return [x_cotangent] + [None] * len(others)


def _batched(operands: Sequence[Any], axes: Sequence[int | None], *, apply: Callable[..., Any], **_: Any) -> Any:
    return jax.vmap(apply, tuple(axes))(*operands), 0


_linear_map.def_impl(_applied)
_linear_map.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_linear_map, mlir.lower_fun(_applied, multiple_results=False))
ad.primitive_jvps[_linear_map] = _jvp
ad.primitive_transposes[_linear_map] = _transpose
batching.primitive_batchers[_linear_map] = _batched

"""Turns a function of one sample into a function of a batch, and many batch axes into one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.backend.compiling import with_fallback
from jaxloupe.backend.trees import has_framework, reshaped, take


def over_leading_axis(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `fun` as `jax.vmap` does, but over keywords too. Scalars and other leaves go to every sample."""

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        batches, sample = _split_batches(fun, args, kwargs)
        return jax.vmap(sample)(*batches)

    return mapped


def batched(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fun` for a batch: compiled and vectorised if JAX can trace it, and otherwise as a loop."""

    @functools.wraps(fun, updated=())
    def looped(*args: Any) -> Any:
        batches, sample = _split_batches(fun, args, {})
        results = [sample(*row) for row in zip(*batches, strict=True)]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)

    return with_fallback(jax.jit(over_leading_axis(fun)), looped)


def _split_batches(fun: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Returns the arguments that have a batch axis, and `fun` as a function of one row of each."""
    batches, remainder = take((args, kwargs), lambda leaf: has_framework(leaf) and leaf.ndim > 0)
    if not batches:
        raise ValueError(
            f"{name_of(fun)} is written for one sample, so it needs an array with a batch axis to map over."
        )

    def sample(*leaves: Any) -> Any:
        args, kwargs = remainder.around(leaves)
        return fun(*args, **kwargs)

    return batches, sample


def name_of(fun: object) -> str:
    return getattr(fun, "__name__", None) or getattr(getattr(fun, "func", None), "__name__", type(fun).__name__)


def batch_shape(name: str, arrays: Sequence[Any], sample_ndim: int) -> tuple[int, ...]:
    """Returns the leading axes that all the arrays must share."""
    shapes = [tuple(array.shape) for array in arrays]
    batches = {shape[: len(shape) - sample_ndim] for shape in shapes}
    if len(batches) != 1 or min(map(len, shapes)) < sample_ndim:
        raise ValueError(
            f"{name} takes arrays whose last {sample_ndim} axes are a sample (sample_ndim) and whose other axes agree,"
            f" not {' and '.join(map(str, shapes)) or 'none'}."
        )
    return batches.pop()


@outside_torch_compile
def with_one_batch_axis(fun: Callable[[Any], Any], name: str, sample_ndim: int, x: Any) -> Any:
    """Calls `fun` with the batch axes of `x` merged into one, and splits that axis of the results again."""
    arrays, remainder = take(x, has_framework)
    batch = batch_shape(name, arrays, sample_ndim)
    count = math.prod(batch)

    def split_batch_axis(result: Any) -> Any:
        shape = tuple(getattr(result, "shape", ()))
        if shape[:1] != (count,):
            raise ValueError(f"{name} was given a batch of {count}, and returned the shape {shape}.")
        return reshaped(result, batch + shape[1:])

    merged = [reshaped(array, (count, *array.shape[len(batch) :])) for array in arrays]
    return jax.tree.map(split_batch_axis, fun(remainder.around(merged)))

"""The parts of JAX's arrays that stacking needs and the public API hides or makes slow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.api_util import shaped_abstractify
from jax.extend.backend import get_default_device
from jaxtyping import Array, Shaped

from jaxloupe._compat.private import guarded, private_module

config = private_module("jax._src.config")
core = private_module("jax._src.core")
lax = private_module("jax._src.lax.lax")
sharding_impls = private_module("jax._src.sharding_impls")
xla_client = private_module("jaxlib.xla_client")

_aval = operator.attrgetter("aval")
_committed = operator.attrgetter("_committed")
_sharding = operator.attrgetter("_sharding")


@functools.cache
def concrete_type() -> Any:
    """Comparing with it is much faster than `isinstance(x, jax.Array)`, and leaves out tracers and keys."""
    return private_module("jax._src.array").ArrayImpl


@guarded
def all_alike(arrays: Sequence[Any]) -> bool:
    """Whether concrete arrays agree in type and placement. No Python runs for each array."""
    if len(set(map(_aval, arrays))) > 1 or len(set(map(_committed, arrays))) > 1:
        return False
    if not arrays[0].committed and is_on_one_local_cpu(arrays[0]) and jax.default_backend() == "cpu":
        return True  # Comparing shardings is slow, and which CPU device these are on makes no difference.
    first = arrays[0].sharding
    return operator.countOf(map(_sharding, arrays), first) == len(arrays)


@guarded
def common_free_type(leaves: Sequence[Any]) -> Any:
    """The type of these, if all are concrete arrays of one type that are committed to no device. Otherwise None."""
    if operator.countOf(map(type, leaves), concrete_type()) < len(leaves) or any(map(_committed, leaves)):
        return None
    aval = leaves[0].aval
    return aval if operator.countOf(map(_aval, leaves), aval) == len(leaves) else None


def outside_any_trace() -> AbstractContextManager[Any]:
    """Inside it, operations on concrete arrays run at once, even under jit."""
    return jax.core.eval_context()


def is_tracing() -> bool:
    return not core.trace_state_clean()


def converted(array: Any, dtype: Any, weak_type: bool) -> Shaped[Array, "..."]:
    """`lax.convert_element_type`, which can also give a weak type."""
    return lax._convert_element_type(array, dtype, weak_type, warn_on_complex_to_real_cast=False)


def without_keys(array: Any) -> Any:
    """An array of random keys as its words, which NumPy can hold. Anything else as it is."""
    is_key = jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def abstract(shape: tuple[int, ...], dtype: Any, weak_type: bool, like: Any = None) -> Any:
    """A type that `jax.make_jaxpr` takes. Inside `shard_map`, it varies over the devices as the vector `like` does."""
    base = jax.core.ShapedArray((), dtype) if like is None else abstract_row(like)
    return base.update(shape=shape, dtype=dtype, weak_type=weak_type)


def abstract_row(array: Any) -> Any:
    """The type that `vmap` gives a row."""
    return core.mapped_aval(array.shape[0], 0, shaped_abstractify(array))


def is_one_device(sharding: Any) -> bool:
    return type(sharding) is sharding_impls.SingleDeviceSharding


def is_on_one_local_cpu(array: Any) -> bool:
    sharding = array.sharding
    return is_one_device(sharding) and _is_local_cpu(*sharding.device_set)


@functools.cache
def _is_local_cpu(device: Any) -> bool:
    return device.platform == "cpu" and device.process_index == device.client.process_index()


@functools.lru_cache(maxsize=1024)
def _shaped_array(shape: tuple[int, ...], dtype: Any, weak_type: bool) -> Any:
    return jax.core.ShapedArray(shape, dtype, weak_type)


def from_host(
    values: Sequence[np.ndarray], weak_type: bool, committed_to: Any, *, copy: bool
) -> list[Shaped[Array, "..."]]:
    """`jax.device_put` of equally shaped arrays to one device. It can give weak types, at a quarter the cost.

    `committed_to` is a single-device sharding, or None to leave them uncommitted.
    """
    sharding = committed_to or sharding_impls.SingleDeviceSharding(get_default_device())
    devices, committed = list(sharding.device_set), committed_to is not None
    put, aval = xla_client.batched_device_put, _shaped_array(values[0].shape, values[0].dtype, weak_type)
    with config.explicit_device_put_scope():
        return [put(aval, sharding, [value], devices, committed, copy) for value in values]

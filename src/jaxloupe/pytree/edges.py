"""Padding that repeats the last real element of each axis, and so stays in the domain of any function of it."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, Shaped

from jaxloupe._compat import arrays
from jaxloupe.pytree import device, host
from jaxloupe.pytree.placement import jit_with_placement, placement_of

Lengths = Int[np.ndarray, "members axes"]
"""Each member's shape before padding."""


def clamped_indices(lengths: Lengths, axis: int, size: int) -> Int[np.ndarray, "..."]:
    """Returns `arange(size)` for each member, clamped to its last real index and shaped to broadcast along `axis`."""
    shape = [len(lengths), *[1] * lengths.shape[1]]
    shape[axis + 1] = size
    last_real = lengths[:, axis, None] - 1
    return np.minimum(np.arange(size, dtype=np.int32), last_real).astype(np.int32).reshape(shape)


def pad_with_edges(stacked: Any, lengths: Lengths) -> Shaped[Array, "members ..."]:
    """Returns the stack with each member's edges repeated over whatever lies past its lengths."""
    indices = {
        axis + 1: clamped_indices(lengths, axis, size)
        for axis, size in enumerate(stacked.shape[1:])
        if (lengths[:, axis] < size).any()
    }
    if not indices or isinstance(stacked, jax.ShapeDtypeStruct) or stacked.dtype == jax.dtypes.float0:
        return stacked
    if isinstance(stacked, jax.core.Tracer):
        return _take_along_axes(stacked, indices)
    if host.suits_host(stacked, len(lengths)):
        values = np.asarray(stacked)
        for axis, index in indices.items():
            values = np.take_along_axis(values, index, axis)
        return arrays.from_host([values], getattr(stacked, "weak_type", False), placement_of(stacked), copy=False)[0]
    with arrays.outside_any_trace(), jax.transfer_guard_host_to_device("allow"):
        return jit_with_placement(_take_along_axes, placement_of(stacked))(stacked, indices)


def _take_along_axes(stacked: Any, indices: dict[int, Any]) -> Shaped[Array, "members ..."]:
    for axis, index in indices.items():
        stacked = device.replicate_axis(device.replicate_axis(stacked, 0), axis)
        take_for_each_member = jax.vmap(functools.partial(device.index_along, axis=axis - 1))
        stacked = take_for_each_member(stacked, index.reshape(len(index), -1))
    return stacked

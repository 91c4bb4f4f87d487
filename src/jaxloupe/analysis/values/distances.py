"""How far two arrays are apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxloupe._compat.arrays import without_keys

_LARGEST_EXACT_INTEGER = 2**53
"""In float64."""


class Distance(NamedTuple):
    error: float
    """The norm of the difference, over the norm of the first array."""
    largest: float
    """The largest difference of one element."""


class _Norms(NamedTuple):
    difference: float
    size: float
    largest: float


def distance(ours: Sequence[Any], theirs: Sequence[Any], is_per_device: bool = False) -> Distance | None:
    """Returns the distance of two lists of arrays, each taken as one vector. It is None if their shapes differ."""
    if len(ours) != len(theirs):
        return None
    parts = []
    for a, b in zip(ours, theirs, strict=True):
        nearest = min(_candidates(_on_host(a), _on_host(b), is_per_device), default=None)
        if nearest is None:
            return None
        parts.append(nearest)
    difference = math.hypot(*(part.difference for part in parts))
    size = math.hypot(*(part.size for part in parts))
    largest = max((part.largest for part in parts), default=0.0)
    if not difference:
        return Distance(0.0, largest)
    return Distance(difference / size if size else math.inf, largest)


def _on_host(value: Any) -> np.ndarray:
    """Returns it in double precision, or as Python's integers if that would round it."""
    array = np.asarray(without_keys(value))
    if array.dtype.kind in "iuO" and array.size and max(int(array.max()), -int(array.min())) > _LARGEST_EXACT_INTEGER:
        return array.astype(object)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _candidates(a: np.ndarray, b: np.ndarray, is_per_device: bool) -> Iterator[_Norms]:
    if a.shape == b.shape:
        yield _norms(a, b)
    elif is_per_device:
        yield from (_norms(whole, b) for whole in _wholes(a, b.shape))
        yield from (_norms(a, whole) for whole in _wholes(b, a.shape))


def _wholes(shards: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Nothing says how the devices' parts of a value inside `shard_map` make a whole, so this yields each way."""
    device_axes = shards.ndim - len(shape)
    if shards.shape[device_axes:] == shape:  # Each device may have a copy.
        yield shards
    for device_axis in range(device_axes):
        parts = np.moveaxis(shards, device_axis, 0)
        for axis in range(device_axes - 1, parts.ndim - 1):
            yield from _wholes(np.concatenate(parts, axis), shape)
        yield from _wholes(parts.sum(0), shape)


def _norms(a: np.ndarray, b: np.ndarray) -> _Norms:
    """Equal infinities and NaNs are no difference."""
    a, b = (array.ravel() for array in np.broadcast_arrays(a, b))
    if object in (a.dtype, b.dtype):
        # Integers are subtracted before they are rounded.
        gaps, sizes = (np.abs(array).astype(np.float64) for array in (a.astype(object) - b.astype(object), a))
    else:
        is_finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
            return _Norms(math.inf, 1.0, math.inf)
        gaps, sizes = np.abs(a[is_finite] - b[is_finite]), np.abs(a[is_finite])
    if not np.isfinite(gaps).all():
        return _Norms(math.inf, 1.0, math.inf)
    return _Norms(_norm(gaps), _norm(sizes), float(gaps.max(initial=0)))


def _norm(magnitudes: np.ndarray) -> float:
    """Scales them first, so that no square overflows."""
    largest = float(magnitudes.max(initial=0))
    return largest * float(np.linalg.norm(magnitudes / largest)) if largest else 0.0

"""A column is the leaves that the members hold at one path. This finds the type and placement of their stack."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxloupe._compat import arrays
from jaxloupe.pytree.leaves import LeafError, LeafType, check_fits, is_data, shortened, type_of
from jaxloupe.pytree.members import GROUP_HINT, Mismatch, unequal_leaves
from jaxloupe.pytree.placement import placement_of


class Bucket(NamedTuple):
    """The leaves of a column that have one class, shape, dtype and placement."""

    members: Sequence[int]
    leaves: Sequence[Any]
    type: LeafType
    placement: Sharding | None


class Column:
    """The members' leaves at one path, checked to have a common dtype and common devices."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.leaves = leaves
        self.buckets = _bucket_leaves(leaves)
        self.is_abstract = any(isinstance(bucket.leaves[0], jax.ShapeDtypeStruct) for bucket in self.buckets)
        self.is_traced = any(isinstance(bucket.leaves[0], jax.core.Tracer) for bucket in self.buckets)
        self.dtype, self.weak = self._result_dtype()
        self._check_integers()
        self.placed_bucket = self._choose_placed_bucket()

    @property
    def placement(self) -> Sharding | None:
        return None if self.placed_bucket is None else self.placed_bucket.placement

    def _result_dtype(self) -> tuple[Any, bool]:
        """Returns the dtype that `jnp.stack` would give, and whether it is weak."""
        first = self.buckets[0]
        dtypes = [(first.type.dtype, first.type.weak)]
        result = dtypes[0]
        for bucket in self.buckets[1:]:
            dtype = bucket.type.dtype, bucket.type.weak
            if dtype in dtypes:
                continue
            dtypes.append(dtype)
            try:
                result = _promote(tuple(dtypes), _promotion_settings())
            except (TypeError, ValueError):
                hint = f" JAX does not promote one to the other.{GROUP_HINT}"
                clashing = next((other for other in self.buckets if other.type.dtype != bucket.type.dtype), first)
                raise Mismatch((clashing.members[0], bucket.members[0]), "dtype", hint) from None
        return result

    def _check_integers(self) -> None:
        for bucket in self.buckets:
            bucket_dtype = bucket.type.dtype
            is_kept = bucket_dtype is getattr(bucket.leaves[0], "dtype", None) and bucket_dtype is self.dtype
            if is_kept or not jnp.issubdtype(bucket_dtype, jnp.integer):
                continue
            for dtype in dict.fromkeys((bucket_dtype, self.dtype)):
                try:
                    for extreme in _extremes(bucket):
                        check_fits(extreme, dtype)
                except LeafError:  # Go through the leaves one by one, to name the member.
                    for member, leaf in zip(bucket.members, bucket.leaves, strict=True):
                        check_fits(leaf, dtype, member)

    def _choose_placed_bucket(self) -> Bucket | None:
        """Returns the bucket whose placement the result takes: the first sharded one, or else the first committed."""
        placed = [(bucket, bucket.placement) for bucket in self.buckets if bucket.placement is not None]
        if not placed:
            return None
        first, first_placement = placed[0]
        for bucket, placement in placed[1:]:
            if not self.is_abstract and placement.device_set != first_placement.device_set:
                raise LeafError(
                    f"{{0}} is on {_device_names(first_placement)} and {{1}} on {_device_names(placement)}."
                    " Move them together with `jax.device_put`.",
                    first.members[0],
                    bucket.members[0],
                )
        return next((bucket for bucket, placement in placed if not placement.is_fully_replicated), first)


def _device_names(placement: Any) -> str:
    devices = sorted(placement.device_set, key=lambda device: device.id)
    return shortened(", ".join(map(str, devices)), 60)


def _extremes(bucket: Bucket) -> Sequence[Any]:
    """Returns as few leaves as it cheaply can that hold the bucket's least and greatest value."""
    first = bucket.leaves[0]
    if isinstance(first, int):
        return min(bucket.leaves), max(bucket.leaves)
    if isinstance(first, np.generic | np.ndarray) and first.size < 1000:
        return [np.array(bucket.leaves)]
    return bucket.leaves


def _bucket_leaves(leaves: Sequence[Any]) -> list[Bucket]:
    if _are_plainly_alike(leaves):
        return [Bucket(range(len(leaves)), leaves, type_of(leaves[0]), placement_of(leaves[0]))]

    members_by_key: dict[Hashable, list[int]] = {}
    for member, leaf in enumerate(leaves):
        key: Any = type(leaf)
        if type(leaf) is np.ndarray:  # These are checked below, once for each bucket, which is faster.
            key = leaf.dtype, leaf.shape
        elif not is_data(leaf):
            raise unequal_leaves(member)
        elif hasattr(leaf, "dtype"):
            key = type(leaf), leaf.dtype, type_of(leaf), placement_of(leaf)
        members_by_key.setdefault(key, []).append(member)

    buckets = []
    for members in members_by_key.values():
        first = leaves[members[0]]
        if not is_data(first):
            raise unequal_leaves(members[0])
        buckets.append(Bucket(members, [leaves[i] for i in members], type_of(first), placement_of(first)))
    return buckets


def _are_plainly_alike(leaves: Sequence[Any]) -> bool:
    """Tests quickly for the usual case: Python numbers of one class, or JAX arrays of one type and placement."""
    if len(set(map(type, leaves))) != 1:
        return False
    leaf_class = type(leaves[0])
    if leaf_class in (bool, int, float, complex):
        return True
    return leaf_class is arrays.concrete_type() and arrays.all_alike(leaves)


def _promotion_settings() -> Hashable:
    return jax.config.jax_enable_x64, jax.config.jax_numpy_dtype_promotion  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _promote(dtypes: tuple[tuple[Any, bool], ...], settings: Hashable) -> tuple[Any, bool]:
    """Asks JAX for the common type of these `(dtype, weak)` pairs. `settings` is there only to key the cache."""
    result = jax.eval_shape(jnp.stack, [jax.ShapeDtypeStruct((), dtype, weak_type=weak) for dtype, weak in dtypes])
    return result.dtype, result.weak_type

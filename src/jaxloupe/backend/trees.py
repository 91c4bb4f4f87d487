"""Takes the arrays of any framework out of pytrees, and puts them back."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxloupe.backend.adapters import owner_of


def with_named_tuples(tree: Any) -> Any:
    """Replaces the results of `torch.sort` and its kin, which JAX takes for leaves, by named tuples."""

    def as_named_tuple(leaf: Any) -> Any:
        is_struct = isinstance(leaf, tuple) and hasattr(leaf, "n_fields") and any(map(has_framework, leaf))
        return _named_tuple_like(type(leaf))(*leaf) if is_struct else leaf  # type: ignore[arg-type]

    return jax.tree.map(as_named_tuple, tree)


@functools.cache
def _named_tuple_like(struct: Any) -> Any:
    return collections.namedtuple(struct.__name__, struct.__match_args__)


def has_framework(leaf: object) -> bool:
    return owner_of(leaf) is not None


def is_inexact(leaf: object) -> bool:
    owner = owner_of(leaf)
    return owner is not None and jnp.issubdtype(owner.dtype_of(leaf), jnp.inexact)


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    owner = owner_of(array)
    assert owner is not None
    return owner.module.reshape(array, shape)


class Remainder(NamedTuple):
    """A pytree from which some leaves were taken out. It does not hold them, since they may be tracers."""

    treedef: Any
    is_taken: tuple[bool, ...]
    others: tuple[Any, ...]

    def around(self, taken: Sequence[Any]) -> Any:
        """Returns the tree with these leaves in the places of those that were taken out."""
        remaining = iter(taken)
        leaves = [
            next(remaining) if is_taken else leaf for leaf, is_taken in zip(self.others, self.is_taken, strict=True)
        ]
        return jax.tree.unflatten(self.treedef, leaves)

    def emptied(self) -> Remainder:
        """Returns a copy with None for the other leaves, as a gradient has."""
        return self._replace(others=(None,) * len(self.others))

    def taken_from(self, tree: Any) -> list[Any]:
        """Returns the corresponding leaves of another tree, which may have None for the others."""
        return list(itertools.compress(self.treedef.flatten_up_to(tree), self.is_taken))


def take(tree: Any, is_wanted: Callable[[Any], bool]) -> tuple[list[Any], Remainder]:
    """Splits a tree into the leaves that are wanted, and the remainder."""
    leaves, treedef = jax.tree.flatten(tree)
    is_taken = tuple(map(is_wanted, leaves))
    others = tuple(None if taken else leaf for leaf, taken in zip(leaves, is_taken, strict=True))
    return list(itertools.compress(leaves, is_taken)), Remainder(treedef, is_taken, others)

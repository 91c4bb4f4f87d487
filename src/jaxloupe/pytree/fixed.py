"""Hides the leaves that are not arrays from JAX's transformations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.pytree.leaves import is_array, same


@jax.tree_util.register_static
class Fixed:
    """A pytree with no leaves, which holds any value, hashable or not."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and same(self.value, other.value)

    def __hash__(self) -> int:
        return digest(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def digest(value: Any, depth: int = 12) -> int:
    """Returns a hash of any value, hashable or not. Values that are `same` have equal digests."""
    if isinstance(value, str | int):
        return hash(value)
    if not depth or isinstance(value, jax.core.Tracer):
        return 0
    if isinstance(value, float | complex):
        return hash(value) if value == value else 0  # Python hashes a NaN by its identity.
    parts: Iterable[Any]
    if isinstance(value, jax.tree_util.PyTreeDef):  # Its own hash leaves out the static fields.
        return hash((digest(value.node_data(), depth), *(digest(child, depth) for child in value.children())))
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, Mapping):  # A sum, so that the order of the keys does not count.
        return sum(hash((digest(key, depth - 1), digest(item, depth - 1))) for key, item in value.items())
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        is_readable = isinstance(value.dtype, np.dtype) and getattr(value, "is_fully_addressable", True)
        return digest(np.asarray(value).tolist(), depth - 1) if is_readable and value.size <= 1000 else value.size
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, set):
        return hash(frozenset(value))
    else:
        try:
            return hash(value)
        except TypeError:
            parts = (frameworks.attributes(value),)
    return hash(tuple(digest(part, depth - 1) for part in parts))


def fixed(tree: PyTree, stays: Callable[[Any], bool] = is_array) -> PyTree:
    """Wraps each leaf in `Fixed`, except those for which `stays` is true."""
    return jax.tree.map(lambda leaf: leaf if stays(leaf) else Fixed(leaf), tree)


def unfixed(tree: PyTree) -> PyTree:
    """Undoes `fixed`."""
    return jax.tree.map(
        lambda leaf: leaf.value if type(leaf) is Fixed else leaf, tree, is_leaf=lambda node: type(node) is Fixed
    )

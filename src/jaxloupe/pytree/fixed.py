"""Hiding the leaves that are not arrays from JAX's transformations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe.pytree.leaves import is_array, same


@jax.tree_util.register_static
class Fixed:
    """A pytree with no leaves, which holds any value, hashable or not."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and same(self.value, other.value)

    def __hash__(self) -> int:
        return hash(self.value) if type(self.value) in (str, int, bool) else 0

    def __repr__(self) -> str:
        return repr(self.value)


def fixed(tree: PyTree, stays: Callable[[Any], bool] = is_array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if stays(leaf) else Fixed(leaf), tree)


def unfixed(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: leaf.value if type(leaf) is Fixed else leaf, tree, is_leaf=lambda node: type(node) is Fixed
    )

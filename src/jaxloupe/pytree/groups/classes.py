"""Sorts things into equivalence classes, in linear time however many classes there are."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxloupe.pytree.diff import differences
from jaxloupe.pytree.fixed import Fixed, digest

Rows = Int[np.ndarray, " n"]

_MAX_HASH_COLLISIONS = 4


class Structures:
    """Numbers the structures of trees. Static fields count, even if they are arrays."""

    def __init__(self) -> None:
        self.examples: list[PyTree] = []
        """The first tree of each structure."""
        self._treedefs: list[Any] = []
        self._by_hash: dict[int, list[int]] = {}
        self._by_digest: dict[int, list[int]] = {}

    def number(self, tree: PyTree, treedef: Any) -> int:
        # JAX's hash is fast but leaves out the static fields, so it serves only while few structures share it.
        candidates = self._by_hash.setdefault(hash(treedef), [])
        number = self._find_among(candidates, tree, treedef)
        if number is None and len(candidates) >= _MAX_HASH_COLLISIONS:
            candidates = self._by_digest.setdefault(digest(treedef), [])
            number = self._find_among(candidates, tree, treedef)
        if number is None:
            number = len(self.examples)
            candidates.append(number)
            self.examples.append(tree)
            self._treedefs.append(treedef)
        return number

    def _find_among(self, candidates: Sequence[int], tree: PyTree, treedef: Any) -> int | None:
        for number in candidates:
            try:
                is_equal = treedef == self._treedefs[number]
            except (ValueError, TypeError):  # Static arrays make JAX's == raise.
                is_equal = not any(differences(self.examples[number], tree, ("structure", "static")))
            if is_equal:
                return number
        return None


def value_key(value: Any) -> Hashable:
    """Returns a dict key that is equal for interchangeable values, hashable or not."""
    if isinstance(value, jax.core.Tracer):
        return "tracer", id(value)
    is_array = isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype)
    if is_array and getattr(value, "is_fully_addressable", True):
        return id(type(value)), value.dtype, value.shape, np.asarray(value).tobytes()
    return id(type(value)), Fixed(value)


def partition_rows(rows: Rows, keys: Int[np.ndarray, "all keys"]) -> list[Rows]:
    """Splits `rows` into parts that agree in their row of `keys`. The parts are in the order of their first rows."""
    keys = keys[rows]
    if (keys == keys[0]).all():
        return [rows]
    part_numbers = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(part_numbers, kind="stable")
    boundaries = np.flatnonzero(np.diff(part_numbers[order])) + 1
    return sorted(np.split(rows[order], boundaries), key=lambda part: part[0])

"""Numbering things so that equal ones get one number, in time that is linear however many differ."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxloupe.pytree.diff import differences
from jaxloupe.pytree.fixed import Fixed, digest

Rows = Int[np.ndarray, " n"]

_COMPARED_ONE_BY_ONE = 4


class Structures:
    """The structures of trees, static fields included, even if those are arrays."""

    def __init__(self) -> None:
        self.examples: list[PyTree] = []
        self._treedefs: list[Any] = []
        self._first: dict[int, list[int]] = {}
        self._later: dict[int, list[int]] = {}

    def number(self, tree: PyTree, treedef: Any) -> int:
        # JAX's hash is fast but leaves out the static fields, so it serves only while few structures share it.
        known = self._first.setdefault(hash(treedef), [])
        found = self._among(known, tree, treedef)
        if found is None and len(known) >= _COMPARED_ONE_BY_ONE:
            known = self._later.setdefault(digest(treedef), [])
            found = self._among(known, tree, treedef)
        if found is None:
            found = len(self.examples)
            known.append(found)
            self.examples.append(tree)
            self._treedefs.append(treedef)
        return found

    def _among(self, numbers: Sequence[int], tree: PyTree, treedef: Any) -> int | None:
        for number in numbers:
            try:
                is_equal = treedef == self._treedefs[number]
            except (ValueError, TypeError):
                is_equal = not any(differences(self.examples[number], tree, ("structure", "static")))
            if is_equal:
                return number
        return None


def value_key(value: Any) -> Hashable:
    """Equal for values that can stand for each other."""
    if isinstance(value, jax.core.Tracer):
        return "tracer", id(value)
    is_array = isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype)
    if is_array and getattr(value, "is_fully_addressable", True):
        return id(type(value)), value.dtype, value.shape, np.asarray(value).tobytes()
    return id(type(value)), Fixed(value)


def parted(rows: Rows, keys: Int[np.ndarray, "all keys"]) -> list[Rows]:
    """`rows` in sets that agree in their row of `keys`, in the order of their first rows."""
    keys = keys[rows]
    if (keys == keys[0]).all():
        return [rows]
    labels = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(labels, kind="stable")
    return sorted(np.split(rows[order], np.flatnonzero(np.diff(labels[order])) + 1), key=lambda part: part[0])

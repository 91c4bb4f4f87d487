"""The parameter objects that a `Groups` hands out, which users may go on to change."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax

from jaxloupe.frameworks import nnx
from jaxloupe.pytree.leaves import same


class LiveParameters:
    """Holds parameter objects with a snapshot of them, to notice what the user changes."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.nodes = tuple(nodes)
        self._leaves = jax.tree.leaves(self.nodes)
        self._variables = {number: node for number, node in enumerate(nodes) if nnx.is_variable(node)}
        self._metadata = [variable.get_metadata() for variable in self._variables.values()]
        self._values = {number: variable.get_raw_value() for number, variable in self._variables.items()}
        self._others = [node for number, node in enumerate(nodes) if number not in self._variables]
        self._structure = jax.tree.structure(self._others)

    def changed_metadata(self) -> dict[int, dict[str, Any]]:
        """Returns the metadata of the Variables whose metadata was changed since the last call, by their numbers."""
        # This runs whenever the groups pass into a jitted function, so the usual case copies nothing.
        if _equal(self._metadata, nnx.metadata_views(self._variables.values())):
            return {}
        before, self._metadata = self._metadata, [variable.get_metadata() for variable in self._variables.values()]
        triples = zip(self._variables, before, self._metadata, strict=True)
        return {number: new for number, old, new in triples if not same(old, new)}

    def has_new_value(self, number: int) -> bool:
        return self._variables[number].get_raw_value() is not self._values[number]

    def are_current(self) -> bool:
        """Returns whether the nodes still have their values and, unless they are Variables, their static fields."""
        leaves = jax.tree.leaves(self.nodes)
        has_same_leaves = len(leaves) == len(self._leaves) and all(map(operator.is_, leaves, self._leaves))
        return has_same_leaves and _equal(jax.tree.structure(self._others), self._structure)


def _equal(left: object, right: object) -> bool:
    try:
        return bool(left == right)
    except (TypeError, ValueError):  # Two different arrays met.
        return False

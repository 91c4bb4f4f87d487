"""Calling a function on arrays that were cast or moved, without losing what it does to its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxloupe.call.copies import Copies
from jaxloupe.call.leaves import FlatTrees
from jaxloupe.call.outcome import Substitution, write
from jaxloupe.call.reach import Part
from jaxloupe.call.snapshot import Mutation


class ConvertedArguments:
    """Arguments whose arrays were cast or moved. What a call does to them can then be done to the originals.

    Attributes:
        values: What to call the function with. An argument in which nothing was converted is the user's own.
    """

    def __init__(self, arguments: Sequence[Any], convert: Callable[[Any], Any]) -> None:
        self.values = list(arguments)
        self._refs: list[tuple[Any, Any]] = []
        flat = FlatTrees([((f"argument {i}",), value) for i, value in enumerate(arguments)], split_nnx=True)
        converted = [self._converted(leaf.value, convert) for leaf in flat.leaves]
        changed = {leaf.tree for leaf, value in zip(flat.leaves, converted, strict=True) if value is not leaf.value}
        if changed:
            changed |= flat.trees_with_nnx  # One of those may share a layer with one that has changed.
            copies = flat.rebuild(converted).trees
            self.values = [copies[i] if i in changed else value for i, value in enumerate(arguments)]
        self._copies = Copies([Part((), value) for value in arguments], self.values)

    def _converted(self, leaf: Any, convert: Callable[[Any], Any]) -> Any:
        if not isinstance(leaf, jax.Ref):
            return convert(leaf)
        contents = leaf[...]
        converted = convert(contents)
        if converted is contents:
            return leaf
        self._refs.append((leaf, jax.new_ref(converted)))
        return self._refs[-1][1]

    def commit(self, convert_back: Callable[[Any, Any], Any]) -> None:
        """`convert_back` takes each leaf that the call has stored, and the one that it replaces or else None."""
        for original, copy in self._refs:
            original[...] = convert_back(copy[...], original[...])
        substitute = Substitution(self._copies.originals)
        write([_converted_back(change, substitute, convert_back) for change in self._copies.changes()])


def _converted_back(change: Mutation, substitute: Substitution, convert_back: Callable[[Any, Any], Any]) -> Mutation:
    contents = dict(change.contents)
    for key in change.keys:
        if key not in contents:
            continue
        leaves, treedef = jax.tree.flatten(substitute(contents[key]))
        old_leaves, old_treedef = jax.tree.flatten(change.watched.contents.get(key))
        replaced = old_leaves if old_treedef == treedef else [None] * len(leaves)  # type: ignore[operator]
        converted = list(map(convert_back, leaves, replaced))
        is_same = all(new is leaf for new, leaf in zip(converted, leaves, strict=True))
        contents[key] = substitute(contents[key]) if is_same else jax.tree.unflatten(treedef, converted)
    return change._replace(contents=contents)

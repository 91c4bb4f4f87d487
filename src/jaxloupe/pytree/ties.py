"""NNX layers that are shared within a model. Flattening copies them apart, so they are tied again after."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe._compat import frameworks


def tying_like(template: PyTree, rows: Sequence[Sequence[Any]]) -> Callable[[PyTree], PyTree]:
    """A function that gives a tree of `template`'s structure its ties, if all these rows of leaves have them."""
    nnx_types = frameworks.nnx_types()
    if not nnx_types or len(set(map(id, rows[0]))) == len(rows[0]):
        return lambda tree: tree

    def tied(tree: PyTree) -> PyTree:
        first_met: dict[int, tuple[Any, slice]] = {}

        def visit(old: Any, new: Any, start: int) -> Any:
            span = slice(start, start + len(jax.tree.leaves(old)))
            if id(old) in first_met:
                kept, kept_span = first_met[id(old)]
                if all(a is b for row in rows for a, b in zip(row[span], row[kept_span], strict=True)):
                    return kept
            if not isinstance(old, frameworks.nnx().Variable):
                old_children, _ = jax.tree.flatten(old, lambda n: n is not old and isinstance(n, nnx_types))
                children, treedef = jax.tree.flatten(new, lambda n: n is not new and isinstance(n, nnx_types))
                for i, child in enumerate(old_children):
                    if child is not old and isinstance(child, nnx_types):
                        children[i] = visit(child, children[i], start)
                    start += len(jax.tree.leaves(child))
                new = jax.tree.unflatten(treedef, children)
            first_met.setdefault(id(old), (new, span))
            return new

        return visit(template, tree, 0)

    found = jax.tree.leaves(template, lambda node: isinstance(node, nnx_types))
    return tied if any(isinstance(node, nnx_types) for node in found) else lambda tree: tree

"""Turns a stack that the user gives to `Groups.replace` back into the form in which it is stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxloupe.pytree.diff import differences
from jaxloupe.pytree.groups.inputs import Inputs
from jaxloupe.pytree.groups.integers import with_integers_of
from jaxloupe.pytree.leaves import leaf_paths
from jaxloupe.pytree.members import place
from jaxloupe.pytree.skeleton import Skeleton
from jaxloupe.pytree.unstack import Stacked


@dataclasses.dataclass
class _StoredLeaf:
    """Marks where a leaf of the stored stack is in the full one. All other leaves there must stay as they are."""

    position: int


def stored_form(stack: PyTree, inputs: Inputs, number: int, our_tracers: Container[tuple[int, ...]]) -> PyTree:
    """Returns stack `number` without its parameters and ignored fields, and raises if those were changed.

    `our_tracers` has the stack, position and id of each tracer that `Groups.stacks` returned.
    """
    count = len(inputs.rows)
    length = Stacked(stack, 0, f"Groups.replace, in stack {number},").length
    if length not in (None, count):
        raise ValueError(f"Stack {number} must have {count} members, but its arrays have {length}.")
    if inputs.kind.is_plain:
        return with_integers_of(inputs.stack, Skeleton(stack).tree)

    leaves, treedef = jax.tree.flatten(inputs.stack)
    expected = inputs.full_stack(jax.tree.unflatten(treedef, map(_StoredLeaf, range(len(leaves)))))
    difference = next(differences(expected, stack, ("structure", "static")), None)
    if difference is not None:
        raise ValueError(
            f"Stack {number} has shared parameters, padding or ignored fields, so it must keep its structure, but"
            f" {place(difference.path)} is now {difference.right}."
        )
    triples = zip(leaf_paths(expected), jax.tree.leaves(expected), jax.tree.leaves(stack), strict=True)
    for position, (path, old, new) in enumerate(triples):
        if isinstance(old, _StoredLeaf):
            if old.position in inputs.kind.lengths and np.shape(new) != leaves[old.position].shape:
                raise ValueError(f"In stack {number}, {place(path)} is padded, so it must keep its shape.")
            leaves[old.position] = new
        elif not _is_unchanged(old, new, (number, position, id(new)) in our_tracers):
            raise ValueError(
                f"In stack {number}, {place(path)} is a shared parameter or an ignored field, which `replace`"
                " cannot change. Use `with_vector` for parameters."
            )
    return with_integers_of(inputs.stack, jax.tree.unflatten(treedef, leaves))


def _is_unchanged(old: Any, new: Any, is_our_tracer: bool) -> bool:
    if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
        return is_our_tracer
    return not any(differences(old, new, ("shape", "value")))

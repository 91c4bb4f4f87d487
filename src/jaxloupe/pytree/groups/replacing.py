"""From a stack that the user gives to `Groups.replace`, back to the form in which it is stored."""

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
class _Stored:
    position: int


def stored_form(stack: PyTree, inputs: Inputs, number: int, lent: Container[tuple[int, ...]]) -> PyTree:
    """`lent` has the stack, position and id of each tracer that stands for an unchanged parameter."""
    count = len(inputs.rows)
    length = Stacked(stack, 0, f"Groups.replace, in stack {number},").length
    if length not in (None, count):
        raise ValueError(f"Stack {number} must have {count} members, but its arrays have {length}.")
    if inputs.kind.is_plain:
        return with_integers_of(inputs.stack, Skeleton(stack).tree)

    leaves, treedef = jax.tree.flatten(inputs.stack)
    old = inputs.whole(jax.tree.unflatten(treedef, map(_Stored, range(len(leaves)))))
    for found in differences(old, stack, ("structure", "static")):
        raise ValueError(
            f"Stack {number} has shared parameters, padding or ignored fields, so it must keep its structure, but"
            f" {place(found.path)} is now {found.right}."
        )
    triples = zip(leaf_paths(old), jax.tree.leaves(old), jax.tree.leaves(stack), strict=True)
    for position, (path, was, now) in enumerate(triples):
        if not isinstance(was, _Stored):
            if not _is_kept(was, now, (number, position, id(now)) in lent):
                raise ValueError(
                    f"In stack {number}, {place(path)} is a shared parameter or an ignored field, which `replace`"
                    " cannot change. Use `with_vector` for parameters."
                )
        elif was.position in inputs.kind.lengths and np.shape(now) != leaves[was.position].shape:
            raise ValueError(f"In stack {number}, {place(path)} is padded, so it must keep its shape.")
        else:
            leaves[was.position] = now
    return with_integers_of(inputs.stack, jax.tree.unflatten(treedef, leaves))


def _is_kept(was: Any, now: Any, is_lent: bool) -> bool:
    if isinstance(now, jax.core.Tracer) or isinstance(was, jax.core.Tracer):
        return is_lent
    return not any(differences(was, now, ("shape", "value")))

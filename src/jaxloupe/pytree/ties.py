"""NNX objects that are held in several places. Flattening copies them apart, so they are tied again, or reported."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe._compat import arrays
from jaxloupe.errors import UntiedWarning
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.fields import outermost
from jaxloupe.pytree.leaves import is_array


def tying_like(template: PyTree, rows: Sequence[Sequence[Any]]) -> Callable[[PyTree], PyTree]:
    """A function that gives a tree of `template`'s structure its ties, if all these rows of leaves have them."""
    nnx_types = nnx.node_types()
    if not nnx_types or len(set(map(id, rows[0]))) == len(rows[0]) or not outermost(template, nnx_types):
        return lambda tree: tree
    held_values = _held_values(template, rows)

    def tied(tree: PyTree) -> PyTree:
        first_met: dict[int, tuple[Any, slice]] = {}

        def visit(old: Any, new: Any, start: int) -> Any:
            span = slice(start, start + len(jax.tree.leaves(old)))
            if id(old) in first_met:
                kept, kept_span = first_met[id(old)]
                if all(a is b for row in rows for a, b in zip(row[span], row[kept_span], strict=True)):
                    return kept
            if not nnx.is_variable(old):
                old_children, _ = jax.tree.flatten(old, lambda n: n is not old and isinstance(n, nnx_types))
                children, treedef = jax.tree.flatten(new, lambda n: n is not new and isinstance(n, nnx_types))
                for i, child in enumerate(old_children):
                    if child is not old and isinstance(child, nnx_types):
                        children[i] = visit(child, children[i], start)
                    start += len(jax.tree.leaves(child))
                new = jax.tree.unflatten(treedef, children)
            first_met.setdefault(id(old), (new, span))
            return new

        return visit(template, _with_values_tied(tree, held_values), 0)

    return tied


def _held_values(template: PyTree, rows: Sequence[Sequence[Any]]) -> dict[int, int]:
    """Finds the bare arrays that are a Variable's value in every row, as in a module that holds a parameter and an
    evermore modifier made from it. Returns the position of that value among the leaves, by the bare array's."""
    in_variable: list[bool] = []
    for node in jax.tree.leaves(template, nnx.is_variable):
        in_variable += [nnx.is_variable(node)] * len(jax.tree.leaves(node))
    values: dict[int, int] = {}
    for position, leaf in enumerate(rows[0]):
        if in_variable[position] and is_array(leaf):
            values.setdefault(id(leaf), position)
    found = {}
    for position, leaf in enumerate(rows[0]):
        source = None if in_variable[position] else values.get(id(leaf))
        if source is not None and all(row[position] is row[source] for row in rows):
            found[position] = source
    return found


def _with_values_tied(tree: PyTree, held_values: Mapping[int, int]) -> PyTree:
    if not held_values:
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, [leaves[held_values.get(position, position)] for position in range(len(leaves))])


def variables_of(trees: Sequence[PyTree]) -> list[list[Any]]:
    """For trees of one structure. Empty if they hold no Variables."""
    types = nnx.variable_types()
    return [outermost(tree, types) for tree in trees] if outermost(trees[0], types) else []


def warn_if_untied(trees: Sequence[PyTree], variables: Sequence[Sequence[Any]], function: str) -> None:
    """`variables` has those of each member. Under a trace the tie is kept by whatever made the members."""
    if not variables or arrays.is_tracing():
        return
    problem = _held_by_two(trees, variables)
    if problem is None and function != "tree_group":
        problem = _tied_in_only_some(trees, variables)
    if problem is not None:
        remedy = "`jl.tree_group(members, shared=lambda node: isinstance(node, nnx.Variable))`"
        warnings.warn(
            f"{function} makes separate values of one Variable, which a fit would move apart: {problem}."
            f" To keep the tie, use {remedy}, or a narrower predicate.",
            UntiedWarning,
            stacklevel=3,
        )


def _held_by_two(trees: Sequence[PyTree], variables: Sequence[Sequence[Any]]) -> str | None:
    owners: dict[int, int] = {}
    for member, own in enumerate(variables):
        for variable in own:
            owner = owners.setdefault(id(variable), member)
            if trees[owner] is not trees[member] and _is_concrete(variable):
                first, second = (_paths(trees[i], variable)[0] for i in (owner, member))
                return f"{first} of member {owner} is also {second} of member {member}"
    return None


def _tied_in_only_some(trees: Sequence[PyTree], variables: Sequence[Sequence[Any]]) -> str | None:
    for member, own in enumerate(variables):
        first_at: dict[int, int] = {}
        for place, variable in enumerate(own):
            first = first_at.setdefault(id(variable), place)
            # Members that repeat the first one's ties need no comparing with the rest.
            if first == place or (member and variables[0][first] is variables[0][place]):
                continue
            other = next((i for i, row in enumerate(variables) if row[first] is not row[place]), None)
            if other is not None and _is_concrete(variable):
                return (
                    f"{' is '.join(_paths(trees[member], variable)[:2])} in member {member}, but not in member {other}"
                )
    return None


def _is_concrete(variable: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(variable))


def _paths(tree: PyTree, variable: Any) -> list[str]:
    found = jax.tree.leaves_with_path(tree, lambda node: node is variable)
    return [f"`{jax.tree_util.keystr(keys)}`" if keys else "the root" for keys, node in found if node is variable]

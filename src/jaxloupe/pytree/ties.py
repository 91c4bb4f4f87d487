"""Restores or reports ties: NNX objects that are held in several places, which flattening copies apart."""

from __future__ import annotations

import operator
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


def tie_restorer(template: PyTree, rows: Sequence[Sequence[Any]]) -> Callable[[PyTree], PyTree]:
    """Returns a function that gives a tree of `template`'s structure those of its ties that every row of leaves has."""
    nnx_types = nnx.node_types()
    if not nnx_types or len(set(map(id, rows[0]))) == len(rows[0]) or not outermost(template, nnx_types):
        return lambda tree: tree
    value_sources = _bare_variable_values(template, rows)

    def flatten_to_nnx_objects(node: Any) -> tuple[list[Any], Any]:
        return jax.tree.flatten(node, lambda inner: inner is not node and isinstance(inner, nnx_types))

    def is_tied_in_every_row(first: slice, second: slice) -> bool:
        return all(all(map(operator.is_, row[first], row[second])) for row in rows)

    def restore_ties(tree: PyTree) -> PyTree:
        # By the id of an object of the template: its counterpart in the result, and the span of its leaves.
        first_visits: dict[int, tuple[Any, slice]] = {}

        def visit(old: Any, new: Any, start: int) -> Any:
            span = slice(start, start + len(jax.tree.leaves(old)))
            if id(old) in first_visits:
                first_copy, first_span = first_visits[id(old)]
                if is_tied_in_every_row(first_span, span):
                    return first_copy
            if not nnx.is_variable(old):
                old_children, _ = flatten_to_nnx_objects(old)
                children, treedef = flatten_to_nnx_objects(new)
                for i, child in enumerate(old_children):
                    if child is not old and isinstance(child, nnx_types):
                        children[i] = visit(child, children[i], start)
                    start += len(jax.tree.leaves(child))
                new = jax.tree.unflatten(treedef, children)
            first_visits.setdefault(id(old), (new, span))
            return new

        return visit(template, _with_values_tied(tree, value_sources), 0)

    return restore_ties


def _bare_variable_values(template: PyTree, rows: Sequence[Sequence[Any]]) -> dict[int, int]:
    """Finds the bare arrays that are a Variable's value in every row, as an evermore modifier's is.

    Returns the position of the Variable's value among the leaves, by the position of the bare array.
    """
    in_variable: list[bool] = []
    for node in jax.tree.leaves(template, nnx.is_variable):
        in_variable += [nnx.is_variable(node)] * len(jax.tree.leaves(node))
    value_positions: dict[int, int] = {}
    for position, leaf in enumerate(rows[0]):
        if in_variable[position] and is_array(leaf):
            value_positions.setdefault(id(leaf), position)
    sources = {}
    for position, leaf in enumerate(rows[0]):
        source = None if in_variable[position] else value_positions.get(id(leaf))
        if source is not None and all(row[position] is row[source] for row in rows):
            sources[position] = source
    return sources


def _with_values_tied(tree: PyTree, value_sources: Mapping[int, int]) -> PyTree:
    if not value_sources:
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    for position, source in value_sources.items():
        leaves[position] = leaves[source]
    return jax.tree.unflatten(treedef, leaves)


def variables_of(trees: Sequence[PyTree]) -> list[list[Any]]:
    """Returns the NNX Variables of each of some trees of one structure, or `[]` if they hold none."""
    types = nnx.variable_types()
    return [outermost(tree, types) for tree in trees] if outermost(trees[0], types) else []


def warn_if_untied(trees: Sequence[PyTree], variables: Sequence[Sequence[Any]], function: str) -> None:
    """Warns if stacking loses a tie among the members' `variables`. Under a trace, whatever made them keeps it."""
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
    for member, member_variables in enumerate(variables):
        for variable in member_variables:
            owner = owners.setdefault(id(variable), member)
            if trees[owner] is not trees[member] and _is_concrete(variable):
                first, second = (_paths(trees[i], variable)[0] for i in (owner, member))
                return f"{first} of member {owner} is also {second} of member {member}"
    return None


def _tied_in_only_some(trees: Sequence[PyTree], variables: Sequence[Sequence[Any]]) -> str | None:
    for member, member_variables in enumerate(variables):
        first_positions: dict[int, int] = {}
        for position, variable in enumerate(member_variables):
            first = first_positions.setdefault(id(variable), position)
            if first == position:
                continue
            if member > 0 and variables[0][first] is variables[0][position]:
                continue  # This tie was checked with the first member.
            untied = next((i for i, row in enumerate(variables) if row[first] is not row[position]), None)
            if untied is not None and _is_concrete(variable):
                tie = " is ".join(_paths(trees[member], variable)[:2])
                return f"{tie} in member {member}, but not in member {untied}"
    return None


def _is_concrete(variable: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(variable))


def _paths(tree: PyTree, variable: Any) -> list[str]:
    nodes = jax.tree.leaves_with_path(tree, lambda node: node is variable)
    return [f"`{jax.tree_util.keystr(keys)}`" if keys else "the root" for keys, node in nodes if node is variable]

"""Reads and replaces the named fields of one pytree node, static or not."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from jaxloupe import frameworks
from jaxloupe.frameworks import nnx

KeyPath = tuple[Any, ...]


def outermost(tree: object, types: tuple[type, ...]) -> list[Any]:
    """Returns the nodes of these types that are not inside another such node."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, types)) if types else ()
    return [node for node in nodes if isinstance(node, types)]


def name_of(key: object) -> str | None:
    """Returns the attribute name or the string dict key that a step of a key path stands for."""
    if isinstance(key, GetAttrKey):
        return key.name
    if isinstance(key, DictKey) and isinstance(key.key, str):
        return key.key
    return None


def one_level(node: object) -> tuple[list[tuple[Any, Any]], Any]:
    """Returns a node's `(key, child)` pairs, and its static data."""
    keyed, treedef = jax.tree.flatten_with_path(node, lambda inner: inner is not node)
    return [(key, child) for (key,), child in keyed], treedef.node_data()[1]  # type: ignore[attr-defined]


def fields(node: object) -> dict[str, Any]:
    """Returns a node's named children and its static attributes, by name."""
    named_children = {}
    for key, child in one_level(node)[0]:
        name = name_of(key)
        if name is not None:
            named_children[name] = child
    if isinstance(node, Mapping):
        return named_children
    return frameworks.attributes(node) | named_children


def with_fields(node: Any, values: Mapping[str, Any]) -> Any:
    """Returns a copy of a node in which these fields have other values."""
    keyed, treedef = jax.tree.flatten_with_path(node, lambda inner: inner is not node)
    static_values = dict(values)  # What is left once the children have taken theirs.
    children = [static_values.pop(name_of(key), child) for (key,), child in keyed]  # type: ignore[arg-type]
    result = jax.tree.unflatten(treedef, children)
    if nnx.is_variable(result):
        return nnx.with_metadata(result, result.get_metadata() | static_values)
    if result is node:  # A node that is all static unflattens to itself.
        result = copy.copy(node)
    for name, value in static_values.items():
        object.__setattr__(result, name, value)
    return result

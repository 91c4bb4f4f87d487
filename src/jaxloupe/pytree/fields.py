"""The named fields of one pytree node, static or not: reading them, and making a copy with others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from jaxloupe import frameworks
from jaxloupe.frameworks import nnx

KeyPath = tuple[Any, ...]


def is_leaf(node: object) -> bool:
    return jax.tree_util.all_leaves([node])


def outermost(tree: object, types: tuple[type, ...]) -> list[Any]:
    """The nodes of these types that lie in no other of them."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, types)) if types else ()
    return [node for node in nodes if isinstance(node, types)]


def name_of(key: object) -> str | None:
    name = key.name if isinstance(key, GetAttrKey) else key.key if isinstance(key, DictKey) else None
    return name if isinstance(name, str) else None


def one_level(node: object) -> tuple[list[tuple[Any, Any]], Any]:
    """Its children with their keys, and its static data."""
    keyed, treedef = jax.tree.flatten_with_path(node, lambda inner: inner is not node)
    return [(key, child) for (key,), child in keyed], treedef.node_data()[1]  # type: ignore[attr-defined]


def fields(node: object) -> dict[str, Any]:
    children, _ = one_level(node)
    named = {name: child for key, child in children if (name := name_of(key)) is not None}
    return named if isinstance(node, Mapping) else frameworks.attributes(node) | named


def with_fields(node: Any, values: Mapping[str, Any]) -> Any:
    keyed, treedef = jax.tree.flatten_with_path(node, lambda inner: inner is not node)
    others = dict(values)
    made = jax.tree.unflatten(treedef, [others.pop(name_of(key), child) for (key,), child in keyed])  # type: ignore[arg-type]
    if nnx.is_variable(made):
        return nnx.with_metadata(made, made.get_metadata() | others)
    if made is node:  # A node that is all static unflattens to itself.
        made = copy.copy(node)
    for name, value in others.items():
        object.__setattr__(made, name, value)
    return made


def with_children(node: Any, visit: Callable[[Any], Any]) -> Any:
    """`node` itself if `visit` changes none."""
    children, treedef = jax.tree.flatten(node, lambda inner: inner is not node)
    new = [visit(child) for child in children]
    return node if all(a is b for a, b in zip(new, children, strict=True)) else jax.tree.unflatten(treedef, new)

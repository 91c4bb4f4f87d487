"""`how=` of `Groups.reduce`: whether each array of the result is added or multiplied."""

from __future__ import annotations

from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe.frameworks import is_leaf
from jaxloupe.pytree.fields import name_of, one_level
from jaxloupe.pytree.fixed import unfixed

IDENTITY = {"sum": 0, "prod": 1}


def reductions_by_leaf(how: PyTree, result: PyTree) -> list[str]:
    """Returns `"sum"` or `"prod"` for each leaf of `result`."""
    for reduction in jax.tree.leaves(how, lambda node: node is None):
        if not isinstance(reduction, str) or reduction not in IDENTITY:
            raise ValueError(f'how must be "sum", "prod" or a tree of them, but it holds {reduction!r}.')
    return _reductions(how, result, "result")


def _reductions(how: Any, result: Any, path: str) -> list[str]:
    if isinstance(how, str):
        return [how] * len(jax.tree.leaves(result))
    children = [] if is_leaf(result) else one_level(result)[0]
    parts = [part for _, part in one_level(how)[0]]
    if isinstance(how, dict) and children and all(name_of(key) for key, _ in children):
        parts = _by_name(how, children, path)
    elif len(parts) != len(children) or not _is_same_container(how, result):
        raise ValueError(
            f"how must name the fields of the function's result, or be a prefix of it, but it is"
            f" {jax.tree.structure(how)} where `{path}` is {jax.tree.structure(unfixed(result))}."
        )
    reductions = []
    for part, (key, child) in zip(parts, children, strict=True):
        reductions += _reductions(part, child, f"{path}{key}")
    return reductions


def _is_same_container(how: Any, result: Any) -> bool:
    if isinstance(how, dict):
        return isinstance(result, dict) and how.keys() == result.keys()
    return type(how) is type(result) or (type(how) in (tuple, list) and isinstance(result, tuple | list))


def _by_name(how: dict[Any, Any], children: list[tuple[Any, Any]], path: str) -> list[Any]:
    """Returns the entry of `how` for each child. A field that holds no array needs none."""
    names = [name_of(key) for key, _ in children]
    wanted = [name for name, (_, child) in zip(names, children, strict=True) if jax.tree.leaves(child)]
    for name in how:
        if name not in names:
            raise ValueError(f"how names {name!r}, but the fields of `{path}` are {', '.join(map(repr, wanted))}.")
    for name in wanted:
        if name not in how:
            raise ValueError(f"how does not say whether to add or multiply the field {name!r} of `{path}`.")
    return [how.get(name, "sum") for name in names]

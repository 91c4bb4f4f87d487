"""Flattening arguments and results into named leaves, with NNX's shared objects kept shared."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey

from jaxloupe.core.origin import Path
from jaxloupe.core.text import without_addresses
from jaxloupe.frameworks import equinox, nnx

KeyPath = tuple[Any, ...]

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref)


@dataclasses.dataclass(slots=True)
class Leaf:
    tree: int
    """Which of the flattened trees it is in."""
    keys: KeyPath
    """JAX's path within that tree. For NNX state it ends at the NNX object."""
    path: Path
    value: Any
    inside: frozenset[str] = frozenset()
    """What is around it: an `"equinox"` module, a `"layer"` if no wrapper, `"nnx"` or its `"state"`, `"optax"`."""
    nnx_entry: tuple[tuple[Any, ...], Any] | None = None
    """For NNX state: its path within the NNX object, and its Variable."""

    @property
    def name(self) -> str:
        return "".join(self.path)

    @property
    def is_parameter(self) -> bool:
        """NNX's `Param`s and the floats in Equinox's layers are, outside Optax's state."""
        is_held = isinstance(self.nnx_entry[1], nnx.api().Param) if self.nnx_entry else "layer" in self.inside
        is_array = is_held and "optax" not in self.inside and isinstance(self.value, _ARRAYS)
        return is_array and jax.dtypes.issubdtype(self.value.dtype, np.inexact)

    @property
    def is_state(self) -> bool:
        """Whether it is what a model or an optimizer holds besides parameters."""
        if self.nnx_entry is not None:
            return not isinstance(self.nnx_entry[1], nnx.api().Param)
        dtype = getattr(self.value, "dtype", float)
        return "optax" in self.inside or ("equinox" in self.inside and not jax.dtypes.issubdtype(dtype, np.inexact))


def nnx_path_of(parts: Iterable[Any]) -> Path:
    return tuple(f".{part}" if isinstance(part, str) and part.isidentifier() else f"[{part!r}]" for part in parts)


def _roles(cls: type) -> set[str]:
    if issubclass(cls, equinox.Module):
        return {"equinox"} if equinox.is_wrapper(cls) else {"equinox", "layer"}
    if nnx.is_state_type(cls):
        return {"state"}
    return {"nnx"} if issubclass(cls, nnx.node_types()) else {"optax"} if cls.__module__.startswith("optax.") else set()


def walk(root: Leaf, stop_at: tuple[type, ...]) -> tuple[list[Leaf], list[Leaf], Any]:
    """Every node of `root.value` with outer ones first, the leaves among them, and its treedef."""
    nodes: list[Leaf] = []
    around = [(root.path, root.inside)]
    roles_of: Callable[[type], set[str]] = functools.cache(_roles)

    def visit(keys: KeyPath, value: object) -> bool:
        path, inside = around[len(keys)]
        # Inside an `nnx.State`, steps read as they do in the module that it was split from.
        if keys and "state" in inside and isinstance(keys[-1], DictKey):
            path += nnx_path_of([keys[-1].key])
        elif keys:
            path += (without_addresses(str(keys[-1])),)
        nodes.append(Leaf(root.tree, keys, path, value, inside))
        around[len(keys) + 1 :] = [(path, inside | roles if (roles := roles_of(type(value))) else inside)]
        return isinstance(value, stop_at)

    pairs, treedef = jax.tree_util.tree_flatten_with_path(root.value, visit, is_leaf_takes_path=True)
    leaves = {id(value) for _, value in pairs}
    return nodes, [node for node in nodes if id(node.value) in leaves], treedef


class FlatTrees:
    """Several pytrees, each with the path of its root, as one list of leaves."""

    def __init__(self, trees: Sequence[tuple[Path, Any]], *, split_nnx: bool) -> None:
        nnx_types = nnx.node_types() if split_nnx else ()
        walks = [walk(Leaf(index, (), root, tree), nnx_types) for index, (root, tree) in enumerate(trees)]
        self._treedefs = [treedef for _, _, treedef in walks]
        self._outer = [leaf for _, leaves, _ in walks for leaf in leaves]
        self._nnx_nodes = [leaf for leaf in self._outer if isinstance(leaf.value, nnx_types)]
        self._state = self._split_nnx() if self._nnx_nodes else []

        state_of: dict[int, list[Leaf]] = {id(node): [] for node in self._nnx_nodes}
        for node, leaf in self._state:
            state_of[id(node)].append(leaf)
        self.leaves = [leaf for outer in self._outer for leaf in state_of.get(id(outer), [outer])]

    def _split_nnx(self) -> list[tuple[Leaf, Leaf]]:
        """One split for all NNX objects, so that a layer shared between two arguments stays shared."""
        self._graphdef, state = nnx.split([node.value for node in self._nnx_nodes])
        entries, self._entries_treedef = jax.tree_util.tree_flatten_with_path(
            state, lambda entry: isinstance(entry, nnx.api().Variable)
        )
        self._values_treedef = jax.tree.structure([entry for _, entry in entries])
        found = []
        for (node_key, *entry_keys), entry in entries:
            node = self._nnx_nodes[node_key.key]
            parts = tuple(key.key for key in entry_keys)
            for keys, value in jax.tree.leaves_with_path(entry):
                # keys[0] is the `.value` of a Variable, which says nothing.
                path = node.path + nnx_path_of(parts) + tuple(without_addresses(str(key)) for key in keys[1:])
                found.append((node, Leaf(node.tree, node.keys, path, value, node.inside, (parts, entry))))
        return found

    def rebuild(self, values: Sequence[Any]) -> tuple[list[Any], list[tuple[Path, Any]]]:
        """New trees with these values as leaves, and the NNX objects in them with their paths."""
        value_of = {id(leaf): value for leaf, value in zip(self.leaves, values, strict=True)}
        merged = []
        if self._nnx_nodes:
            entries = jax.tree.unflatten(self._values_treedef, [value_of[id(leaf)] for _, leaf in self._state])
            nodes = nnx.api().merge(self._graphdef, jax.tree.unflatten(self._entries_treedef, entries), copy=True)
            for old, new in zip(self._nnx_nodes, nodes, strict=True):
                value_of[id(old)] = new
                merged.append((old.path, new))
        outer = (value_of[id(leaf)] for leaf in self._outer)
        trees = [treedef.unflatten([next(outer) for _ in range(treedef.num_leaves)]) for treedef in self._treedefs]
        return trees, merged

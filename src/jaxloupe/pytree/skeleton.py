"""Takes out of a member what stacking must not copy or compare, and puts it back afterwards.

What is left is the member's skeleton. It has a placeholder, a node without leaves, for each thing that was taken out.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.frameworks import is_leaf, nnx, with_children
from jaxloupe.pytree.fields import fields, outermost, with_fields


@dataclasses.dataclass(frozen=True, repr=False)
class Placeholder:
    number: int


@jax.tree_util.register_static
class Slot(Placeholder):
    """Stands for a shared parameter. A member's slots are numbered in the order of its leaves."""

    def __repr__(self) -> str:
        return "a shared parameter"


@jax.tree_util.register_static
class Alias(Placeholder):
    """Stands for an NNX object that occurs earlier in the member. Objects are numbered in order of first occurrence."""

    def __repr__(self) -> str:
        return f"a tie to object {self.number}"


@jax.tree_util.register_static
class Ignored(Placeholder):
    """Stands for the value of a field that `ignore=` names."""

    def __repr__(self) -> str:
        return "an ignored field"


def ignored_names(ignore: str | Iterable[str]) -> frozenset[str]:
    names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'ignore takes names of fields, such as ("name",), not {ignore!r}.')
    return frozenset(names)  # type: ignore[arg-type]


def check_ignored_names_exist(ignore: Collection[str], existing: Collection[str]) -> None:
    missing = set(ignore) - set(existing)
    if missing:
        raise ValueError(
            f"ignore names {min(missing)!r}, but no member has a field, attribute or dict key of that name."
        )


class Skeleton:
    """A tree without the nodes that `shared` picks and the fields that `ignore` names.

    With `aliases`, each NNX object occurs only once, so that JAX cannot copy it apart. Without, ties stay as they are.
    """

    def __init__(
        self,
        tree: PyTree,
        shared: Callable[[Any], bool] | None = None,
        ignore: Collection[str] = (),
        *,
        aliases: bool = True,
    ) -> None:
        self.parameters: list[Any] = []
        """What each `Slot` stands for."""
        self.ignored_values: list[Any] = []
        """What each `Ignored` stands for."""
        self.ignored_names: list[str] = []
        self.variables: list[Any] = []
        """The NNX Variables that are still inside, as the user holds them."""
        self._shared, self._ignore, self._aliases = shared, ignore, aliases
        # By the id of an NNX object: the object, which keeps that id in use, and what replaces its later occurrences.
        self._visited: dict[int, tuple[Any, Any]] = {}
        self._object_count = 0
        self._nnx_types = nnx.node_types()
        self.tree = tree
        if ignore or not self._try_in_one_flatten():
            self.tree = self._visit(tree)

    def _try_in_one_flatten(self) -> bool:
        """Takes the parameters out much faster than `_visit` does. Returns False if an NNX object occurs twice."""
        picked: list[Any] = []
        nnx_objects: list[Any] = []

        def is_parameter(node: Any) -> bool:
            if self._shared is not None and self._shared(node):
                picked.append(node)
                return True
            if issubclass(type(node), self._nnx_types):
                nnx_objects.append(node)
            return False

        leaves, treedef = jax.tree.flatten(self.tree, is_parameter)
        if len(set(map(id, nnx_objects))) < len(nnx_objects):
            return False
        self.parameters, variable_types = picked, nnx.variable_types()
        self.variables = [node for node in nnx_objects if issubclass(type(node), variable_types)]
        if picked:
            picked_ids, slot_numbers = set(map(id, picked)), itertools.count()
            leaves = [Slot(next(slot_numbers)) if id(leaf) in picked_ids else leaf for leaf in leaves]
            self.tree = jax.tree.unflatten(treedef, leaves)
        return True

    def _visit(self, node: Any) -> Any:
        if self._shared is not None and self._shared(node):
            self.parameters.append(node)
            return Slot(len(self.parameters) - 1)
        if node is None or is_leaf(node) or isinstance(node, Placeholder):
            return node
        if not isinstance(node, self._nnx_types):
            return self._visit_fields(node)
        if nnx.is_variable(node):
            self.variables.append(node)
        if id(node) in self._visited:
            return self._visited[id(node)][1]
        alias = Alias(self._object_count)
        self._object_count += 1
        skeleton = self._visit_fields(node)
        self._visited[id(node)] = node, alias if self._aliases else skeleton
        return skeleton

    def _visit_fields(self, node: Any) -> Any:
        node_fields = fields(node) if self._ignore else {}
        placeholders = {}
        for name in sorted(node_fields):
            if name in self._ignore:
                placeholders[name] = Ignored(len(self.ignored_values))
                self.ignored_values.append(node_fields[name])
                self.ignored_names.append(name)
        if placeholders:
            node = with_fields(node, placeholders)
        return with_children(node, self._visit)


def fill_skeleton(
    skeleton: PyTree,
    parameters: Sequence[Any] = (),
    ignored_values: Sequence[Any] = (),
    as_child: Callable[[Any], Any] = lambda value: value,
) -> PyTree:
    """Returns the tree that a skeleton stands for. `as_child` is applied to each ignored value that is not static."""
    nnx_types = nnx.node_types()
    nnx_objects: list[Any] = []
    visited: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        match node:
            case Slot(number):
                return parameters[number]
            case Alias(number):
                return nnx_objects[number]
            case Ignored(number):
                return as_child(ignored_values[number])
        if node is None or is_leaf(node):
            return node
        if not isinstance(node, nnx_types):
            return visit_fields(node)
        if id(node) not in visited:
            number = len(nnx_objects)
            nnx_objects.append(None)  # An object is numbered before those inside it.
            nnx_objects[number] = visit_fields(node)
            visited[id(node)] = node, nnx_objects[number]
        return visited[id(node)][1]

    def visit_fields(node: Any) -> Any:
        node = with_children(node, visit)
        attributes = frameworks.attributes(node).items() if ignored_values else ()
        static = {name: ignored_values[value.number] for name, value in attributes if isinstance(value, Ignored)}
        return with_fields(node, static) if static else node

    return visit(skeleton) if parameters or ignored_values or outermost(skeleton, nnx_types) else skeleton

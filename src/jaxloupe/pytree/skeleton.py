"""Taking out of a member what stacking must not copy or compare, and putting it back.

Each thing leaves a placeholder that has no leaves.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.fields import fields, is_leaf, outermost, with_children, with_fields


@dataclasses.dataclass(frozen=True, repr=False)
class Placeholder:
    number: int


@jax.tree_util.register_static
class Slot(Placeholder):
    def __repr__(self) -> str:
        return "a shared parameter"


@jax.tree_util.register_static
class Alias(Placeholder):
    """Stands for an NNX object that the member has held before. They are numbered as they are first met."""

    def __repr__(self) -> str:
        return f"a tie to object {self.number}"


@jax.tree_util.register_static
class Label(Placeholder):
    def __repr__(self) -> str:
        return "an ignored field"


def ignored_names(ignore: str | Iterable[str]) -> frozenset[str]:
    names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'ignore takes names of fields, such as ("name",), not {ignore!r}.')
    return frozenset(names)  # type: ignore[arg-type]


def check_names_were_met(ignore: Collection[str], met: Collection[str]) -> None:
    for name in sorted(set(ignore) - set(met)):
        raise ValueError(f"ignore names {name!r}, but no member has a field, attribute or dict key of that name.")


class Skeleton:
    """`tree` without the nodes that `shared` picks and the fields that `ignore` names.

    With `aliases`, an NNX object is there once, so that JAX cannot copy it apart. Without, ties stay as they are.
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
        self.labels: list[Any] = []
        self.label_names: list[str] = []
        self.variables: list[Any] = []
        """The NNX Variables that are still inside, as the user holds them."""
        self._shared, self._ignore, self._aliases = shared, ignore, aliases
        self._met: dict[int, tuple[Any, Any]] = {}
        self._count = 0
        self._nnx_types = nnx.node_types()
        self.tree = tree
        if ignore or not self._took_out_parameters():
            self.tree = self._visit(tree)

    def _took_out_parameters(self) -> bool:
        """Does the whole job in one pass of JAX's, which is much faster, unless an NNX object is there twice."""
        picked: list[Any] = []
        objects: list[Any] = []

        def is_parameter(node: Any) -> bool:
            if self._shared is not None and self._shared(node):
                picked.append(node)
                return True
            if issubclass(type(node), self._nnx_types):
                objects.append(node)
            return False

        leaves, treedef = jax.tree.flatten(self.tree, is_parameter)
        if len(set(map(id, objects))) < len(objects):
            return False
        self.parameters, variable_types = picked, nnx.variable_types()
        self.variables = [node for node in objects if issubclass(type(node), variable_types)]
        if picked:
            ids, numbers = set(map(id, picked)), itertools.count()
            self.tree = jax.tree.unflatten(treedef, [Slot(next(numbers)) if id(x) in ids else x for x in leaves])
        return True

    def _visit(self, node: Any) -> Any:
        if self._shared is not None and self._shared(node):
            self.parameters.append(node)
            return Slot(len(self.parameters) - 1)
        if node is None or is_leaf(node) or isinstance(node, Placeholder):
            return node
        if not isinstance(node, self._nnx_types):
            return self._inside(node)
        if nnx.is_variable(node):
            self.variables.append(node)
        if id(node) in self._met:
            return self._met[id(node)][1]
        alias, self._count = Alias(self._count), self._count + 1
        made = self._inside(node)
        self._met[id(node)] = node, alias if self._aliases else made
        return made

    def _inside(self, node: Any) -> Any:
        labels = {}
        for name, value in sorted(fields(node).items(), key=lambda item: item[0]) if self._ignore else ():
            if name in self._ignore:
                labels[name] = Label(len(self.labels))
                self.labels.append(value)
                self.label_names.append(name)
        return with_children(with_fields(node, labels) if labels else node, self._visit)


def fleshed_out(
    skeleton: PyTree,
    parameters: Sequence[Any] = (),
    labels: Sequence[Any] = (),
    as_child: Callable[[Any], Any] = lambda label: label,
) -> PyTree:
    """The inverse of `Skeleton`. `as_child` changes a label that is among the leaves, and not static."""
    nnx_types = nnx.node_types()
    objects: list[Any] = []
    met: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        match node:
            case Slot(number):
                return parameters[number]
            case Alias(number):
                return objects[number]
            case Label(number):
                return as_child(labels[number])
        if node is None or is_leaf(node):
            return node
        if not isinstance(node, nnx_types):
            return inside(node)
        if id(node) not in met:
            number = len(objects)
            objects.append(None)
            objects[number] = inside(node)
            met[id(node)] = node, objects[number]
        return met[id(node)][1]

    def inside(node: Any) -> Any:
        node = with_children(node, visit)
        attributes = frameworks.attributes(node).items() if labels else ()
        static = {name: labels[value.number] for name, value in attributes if isinstance(value, Label)}
        return with_fields(node, static) if static else node

    return visit(skeleton) if parameters or labels or outermost(skeleton, nnx_types) else skeleton

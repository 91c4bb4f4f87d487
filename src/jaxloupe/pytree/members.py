"""A list of pytrees with one structure, read leaf by leaf, and the errors for when they disagree."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.frameworks import equinox, linen, nnx
from jaxloupe.pytree.diff import Difference, Kind, differences
from jaxloupe.pytree.fields import outermost
from jaxloupe.pytree.fixed import Fixed
from jaxloupe.pytree.leaves import LeafError, is_data, is_number, leaf_paths, refuse_foreign_array, same, shortened
from jaxloupe.pytree.ties import tying_like

GROUP_HINT = " `tree_group` stacks each kind of a mixed list."

KeptNumbers = Literal["all", "settings", "none"]
"""Which Python numbers stay as they are if the members agree on them."""


def ignore_names(paths: Iterable[str]) -> tuple[str, ...]:
    """The first few names that `ignore=` would need for these paths."""
    found = (re.search(r"\.(\w+)$|\['([^']*)'\]$", path) for path in paths)
    return tuple(dict.fromkeys(match[1] or match[2] for match in found if match))[:6]


def pytree_hint(leaf: object) -> str:
    """For an object that has data inside, where JAX does not look."""
    name = type(leaf).__name__
    if isinstance(leaf, Mapping):
        inside, remedy = list(leaf.values()), "Pass `dict(member)` for each"
    elif isinstance(leaf, list | tuple):
        inside, remedy = list(leaf), "Pass `list(member)` for each"
    elif callable(leaf) or isinstance(leaf, enum.Enum) or hasattr(leaf, "shape"):
        return ""
    else:
        inside = list(frameworks.attributes(leaf).values())
        register = "register_dataclass" if dataclasses.is_dataclass(leaf) else "register_pytree_node"
        remedy = f"Put its fields in a dict, or register it with `jax.tree_util.{register}`"
    return (
        f" {name} is not a pytree, so what it holds cannot be stacked. {remedy}." if any(map(is_data, inside)) else ""
    )


class Mismatch(LeafError):
    """The leaves of two members cannot be joined."""

    def __init__(self, members: tuple[int, int], kind: Kind, hint: str = "") -> None:
        super().__init__(hint, *members)
        self.kind = kind


def listed(trees: Iterable[PyTree], function: str) -> list[PyTree]:
    # Iterating a dict or a string would quietly stack its keys or letters.
    if isinstance(trees, Mapping | str | bytes) or not isinstance(trees, Iterable):
        raise TypeError(f"{function} takes a list or other iterable of pytrees, not one {type(trees).__name__}.")
    members = list(trees)
    if not members:
        raise ValueError(f"{function} got an empty list of trees. It needs at least one to know the structure.")
    return nnx.with_traced_attributes_as_data(members)


def place(path: str) -> str:
    return f"`{shortened(path, 100)}`" if path else "the root"


def located(error: LeafError, tree: PyTree, position: int, function: str, numbers: Sequence[int] = ()) -> ValueError:
    """Paths are slow to make, so they wait until something has gone wrong."""
    return ValueError(f"{function} failed at {place(leaf_paths(tree)[position])}: {error.text(numbers)}")


class Members:
    def __init__(
        self, trees: Iterable[PyTree], function: str, numbers: Sequence[int] = (), rows: list[list[Any]] | None = None
    ) -> None:
        """`numbers` are what errors call the members, if not their positions. `rows` are their leaves, if the caller
        has found already that they have one structure."""
        self.trees = listed(trees, function)
        self._numbers = numbers or range(len(self.trees))
        self._function = function
        self.treedef: Any
        leaves, self.treedef = jax.tree.flatten(self.trees[0])
        if rows is not None:
            self.rows = rows
            return
        if equinox.has_placeholder(leaves):
            self.trees = equinox.with_ties_alike(self.trees, same)
        try:
            self.rows = list(map(self.treedef.flatten_up_to, self.trees))
        except (ValueError, TypeError):
            self._check_structure()
            self.rows = list(map(jax.tree.leaves, self.trees))  # Static arrays made JAX's == raise.

    def _check_structure(self) -> None:
        for index, tree in enumerate(self.trees):
            with contextlib.suppress(ValueError, TypeError):
                if jax.tree.structure(tree) == self.treedef:
                    continue
            for found in differences(self.trees[0], tree, ("structure", "static")):
                hint = self._ignore_hint(index) if found.kind == "static" else ""
                what = "the static field " if found.kind == "static" and found.path else ""
                raise ValueError(
                    f"All static trees must have the same structure, but {what}{place(found.path)} is"
                    f" {self._contrast(found, 0, index)}.{hint}{GROUP_HINT}"
                ) from None

    def _ignore_hint(self, member: int) -> str:
        """Names all the fields at once, so that the next try works."""
        # What a `Groups` keeps fixed is no field of the user's.
        if self._function != "tree_stack" or outermost(self.trees[0], (Fixed,)):
            return ""
        static: list[Kind] = ["static"]
        found = [row.path for row in differences(self.trees[0], self.trees[member], static)]
        leaves = [jax.tree.leaves_with_path(self.trees[i]) for i in (0, member)]
        for (keys, a), (_, b) in zip(*leaves, strict=False):
            if not is_data(a) and not is_data(b) and not same(a, b):
                found.append(jax.tree_util.keystr(keys))
        names = ignore_names(found)
        return f" To keep the first member's, pass `ignore={names}`." if names else ""

    @functools.cached_property
    def _in_module(self) -> list[bool]:
        return list(equinox.inside_module(self.trees[0]))

    @functools.cached_property
    def has_boxes(self) -> bool:
        """Whether Flax wraps any array. One node of each class is asked, since its `isinstance` is slow."""
        samples: dict[type, object] = {}
        jax.tree.leaves(self.trees[0], lambda node: bool(samples.update({type(node): node})))
        return any(isinstance(node, (*nnx.variable_types(), *linen.box_types())) for node in samples.values())

    @functools.cached_property
    def columns(self) -> list[Sequence[Any]]:
        return list(zip(*self.rows, strict=True))

    def combine(
        self,
        join: Callable[[Sequence[Any]], Any],
        *,
        keep_numbers: KeptNumbers = "settings",
        joined: Mapping[int, Any] | None = None,
    ) -> list[Any]:
        """For each path that `joined` lacks, `join` of the members' data there, or the one value that they share."""
        leaves = []
        for position, column in enumerate(self.columns):
            if joined and position in joined:
                leaves.append(joined[position])
                continue
            try:
                is_shared = self._is_shared(position, column, keep_numbers)
                leaves.append(column[0] if is_shared else join(column))
            except Mismatch as mismatch:
                # `flatten_up_to` takes a whole subtree where the first member has a leaf.
                self._check_structure()
                raise self._mismatch_error(position, column, mismatch) from None
            except LeafError as error:
                raise located(error, self.trees[0], position, self._function, self._numbers) from None
        return leaves

    def tied(self, tree: PyTree) -> PyTree:
        return tying_like(self.trees[0], self.rows)(tree)

    def _is_shared(self, position: int, column: Sequence[Any], keep_numbers: KeptNumbers) -> bool:
        first = column[0]
        if is_number(first):
            is_setting = keep_numbers == "all" or (keep_numbers == "settings" and self._in_module[position])
            return is_setting and all(same(first, leaf) for leaf in column)
        if is_data(first):
            return False
        refuse_foreign_array(first)
        for index, leaf in enumerate(column):
            if leaf is not first and (is_data(leaf) or not same(first, leaf)):
                raise not_data(index)
        return True

    def _mismatch_error(self, position: int, column: Sequence[Any], mismatch: Mismatch) -> ValueError:
        first, second = mismatch.members
        path = leaf_paths(self.trees[0])[position]
        hint = mismatch.message
        if mismatch.kind == "value":
            try:
                refuse_foreign_array(column[second])
            except LeafError as error:
                return located(error, self.trees[0], position, f"{self._function}, in member {self._numbers[second]},")
            hint = pytree_hint(column[first]) or hint.removesuffix(GROUP_HINT) + self._ignore_hint(second) + GROUP_HINT
        found = next(differences(column[first], column[second], (mismatch.kind,), path))
        subject = place(path) if found.kind == "value" else f"the {found.kind} of {place(path)}"
        return ValueError(f"{self._function} failed: {subject} is {self._contrast(found, first, second)}.{hint}")

    def _contrast(self, found: Difference, first: int, second: int) -> str:
        return f"{found.left} in member {self._numbers[first]} and {found.right} in member {self._numbers[second]}"


def not_data(index: int) -> Mismatch:
    return Mismatch((0, index), "value", f" Leaves that are not arrays or numbers must be equal.{GROUP_HINT}")

"""Reads a list of pytrees with one structure leaf by leaf, and words the errors for when they disagree."""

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
from jaxloupe.pytree.diff import Difference, DifferenceKind, differences
from jaxloupe.pytree.fields import outermost
from jaxloupe.pytree.fixed import Fixed
from jaxloupe.pytree.leaves import LeafError, is_data, is_number, leaf_paths, refuse_foreign_array, same, shortened
from jaxloupe.pytree.ties import tie_restorer

GROUP_HINT = " `tree_group` stacks each kind of a mixed list."
_MAX_NAMES_SUGGESTED = 6

KeptNumbers = Literal["all", "settings", "none"]
"""Which Python numbers stay as they are if the members agree on them."""


def ignore_names(paths: Iterable[str]) -> tuple[str, ...]:
    """Returns the first few names that `ignore=` would need for these paths."""
    names: dict[str, None] = {}
    for path in paths:
        match = re.search(r"\.(\w+)$|\['([^']*)'\]$", path)
        if match:
            names[match[1] or match[2]] = None
    return tuple(names)[:_MAX_NAMES_SUGGESTED]


def pytree_hint(leaf: object) -> str:
    """Returns advice for a leaf that holds data where JAX does not look, and "" for any other leaf."""
    name = type(leaf).__name__
    if isinstance(leaf, Mapping):
        contents, remedy = list(leaf.values()), "Pass `dict(member)` for each"
    elif isinstance(leaf, list | tuple):
        contents, remedy = list(leaf), "Pass `list(member)` for each"
    elif callable(leaf) or isinstance(leaf, enum.Enum) or hasattr(leaf, "shape"):
        return ""
    else:
        contents = list(frameworks.attributes(leaf).values())
        register = "register_dataclass" if dataclasses.is_dataclass(leaf) else "register_pytree_node"
        remedy = f"Put its fields in a dict, or register it with `jax.tree_util.{register}`"
    if not any(map(is_data, contents)):
        return ""
    return f" {name} is not a pytree, so what it holds cannot be stacked. {remedy}."


class Mismatch(LeafError):
    """The leaves of two members cannot be joined."""

    def __init__(self, members: tuple[int, int], kind: DifferenceKind, hint: str = "") -> None:
        super().__init__(hint, *members)
        self.kind = kind


def member_list(trees: Iterable[PyTree], function: str) -> list[PyTree]:
    """Returns the `trees` argument of the public `function` as a list that is not empty."""
    # Iterating a dict or a string would quietly stack its keys or letters.
    if isinstance(trees, Mapping | str | bytes) or not isinstance(trees, Iterable):
        raise TypeError(f"{function} takes a list or other iterable of pytrees, not one {type(trees).__name__}.")
    members = list(trees)
    if not members:
        raise ValueError(f"{function} got an empty list of trees. It needs at least one to know the structure.")
    return nnx.with_traced_attributes_as_data(members)


def place(path: str) -> str:
    """Returns a key path as error messages quote it."""
    return f"`{shortened(path, 100)}`" if path else "the root"


def error_at_leaf(
    error: LeafError, tree: PyTree, position: int, function: str, numbers: Sequence[int] = ()
) -> ValueError:
    """Returns `error` with the path of the leaf at `position`. Paths are slow to make, so only errors make them."""
    return ValueError(f"{function} failed at {place(leaf_paths(tree)[position])}: {error.text(numbers)}")


class Members:
    """Pytrees of one structure, as a table of leaves: a row for each member, and a column for each path."""

    def __init__(
        self, trees: Iterable[PyTree], function: str, numbers: Sequence[int] = (), rows: list[list[Any]] | None = None
    ) -> None:
        """Flattens the trees, and raises if their structures differ.

        Args:
            trees: The members.
            function: The public function that errors name.
            numbers: What errors call the members, if not their positions.
            rows: The members' leaves, if the caller knows already that they have one structure.
        """
        self.trees = member_list(trees, function)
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
            difference = next(differences(self.trees[0], tree, ("structure", "static")), None)
            if difference is None:
                continue
            subject, hint = place(difference.path), ""
            if difference.kind == "static":
                hint = self._ignore_hint(index)
                if difference.path:
                    subject = f"the static field {subject}"
            raise ValueError(
                f"All static trees must have the same structure, but {subject} is"
                f" {self._contrast(difference, 0, index)}.{hint}{GROUP_HINT}"
            ) from None

    def _ignore_hint(self, member: int) -> str:
        """Suggests `ignore=` with all the fields that differ, so that the user's next try works."""
        # A `Fixed` node is a part of a `Groups`, and no field of the user's.
        if self._function != "tree_stack" or outermost(self.trees[0], (Fixed,)):
            return ""
        first, other = self.trees[0], self.trees[member]
        static: list[DifferenceKind] = ["static"]
        paths = [difference.path for difference in differences(first, other, static)]
        for (keys, left), right in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(other), strict=False):
            if not is_data(left) and not is_data(right) and not same(left, right):
                paths.append(jax.tree_util.keystr(keys))
        names = ignore_names(paths)
        return f" To keep the first member's, pass `ignore={names}`." if names else ""

    @functools.cached_property
    def _in_module(self) -> list[bool]:
        return list(equinox.inside_module(self.trees[0]))

    @functools.cached_property
    def has_boxes(self) -> bool:
        """Whether Flax wraps any array, in an NNX Variable or a Linen box."""
        # Flax's `isinstance` is slow, so only one node of each class is tested.
        examples: dict[type, object] = {}

        def remember(node: object) -> bool:
            examples[type(node)] = node
            return False

        jax.tree.leaves(self.trees[0], is_leaf=remember)
        box_types = (*nnx.variable_types(), *linen.box_types())
        return any(isinstance(node, box_types) for node in examples.values())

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
        """Returns one leaf for each path: `join` of the members' data there, or else the value that they share.

        `joined` has the results that are known already, by the position of their column.
        """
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
                raise error_at_leaf(error, self.trees[0], position, self._function, self._numbers) from None
        return leaves

    def with_ties(self, tree: PyTree) -> PyTree:
        """Returns a tree of the members' structure with the NNX ties that all of them have."""
        return tie_restorer(self.trees[0], self.rows)(tree)

    def _is_shared(self, position: int, column: Sequence[Any], keep_numbers: KeptNumbers) -> bool:
        """Returns whether a column is kept as one value, and raises if it can be neither kept nor stacked."""
        first = column[0]
        if is_number(first):
            is_setting = keep_numbers == "all" or (keep_numbers == "settings" and self._in_module[position])
            return is_setting and all(same(first, leaf) for leaf in column)
        if is_data(first):
            return False
        refuse_foreign_array(first)
        for index, leaf in enumerate(column):
            if leaf is not first and (is_data(leaf) or not same(first, leaf)):
                raise unequal_leaves(index)
        return True

    def _mismatch_error(self, position: int, column: Sequence[Any], mismatch: Mismatch) -> ValueError:
        first, second = mismatch.members
        path = leaf_paths(self.trees[0])[position]
        hint = mismatch.message
        if mismatch.kind == "value":
            try:
                refuse_foreign_array(column[second])
            except LeafError as error:
                return error_at_leaf(
                    error, self.trees[0], position, f"{self._function}, in member {self._numbers[second]},"
                )
            hint = pytree_hint(column[first])
            if not hint:
                hint = mismatch.message.removesuffix(GROUP_HINT) + self._ignore_hint(second) + GROUP_HINT
        difference = next(differences(column[first], column[second], (mismatch.kind,), path))
        subject = place(path) if difference.kind == "value" else f"the {difference.kind} of {place(path)}"
        return ValueError(f"{self._function} failed: {subject} is {self._contrast(difference, first, second)}.{hint}")

    def _contrast(self, difference: Difference, first: int, second: int) -> str:
        first, second = self._numbers[first], self._numbers[second]
        return f"{difference.left} in member {first} and {difference.right} in member {second}"


def unequal_leaves(index: int) -> Mismatch:
    """Returns the error for a member whose leaf can be neither stacked with the first member's nor replaced by it."""
    return Mismatch((0, index), "value", f" Leaves that are not arrays or numbers must be equal.{GROUP_HINT}")

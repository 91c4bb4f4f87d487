"""Gives each kind a short name, such as `Modifier(Linear)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.core.grouping import grouped
from jaxloupe.frameworks import is_leaf
from jaxloupe.pytree.groups.kinds import Grouping
from jaxloupe.pytree.leaves import shortened
from jaxloupe.pytree.skeleton import Placeholder, Slot

_MAX_FEATURES, _MAX_TEXT = 3, 24


def class_names(grouping: Grouping, stacks: Sequence[PyTree]) -> list[str]:
    names = []
    for kind, stack in zip(grouping.kinds, stacks, strict=True):
        if isinstance(stack, Slot):  # The members are the parameters themselves.
            names.append(grouping.parameters.slot_entries[kind.parameters[0, 0]].type_name)
        else:
            names.append(type(stack).__name__)
    return names


def titles_of(grouping: Grouping, stacks: Sequence[PyTree]) -> list[str]:
    """Returns each kind's class, with what it holds that others of that class do not, or else with its number."""
    titles = class_names(grouping, stacks)
    for numbers in grouped(range(len(titles)), titles.__getitem__).values():
        if len(numbers) == 1:
            continue
        features = {n: dict.fromkeys([*_features(stacks[n]), *_parameter_features(grouping, n)]) for n in numbers}
        common = set.intersection(*map(set, features.values()))
        for number in numbers:
            distinctive = [feature for feature in features[number] if feature not in common]
            if distinctive:
                titles[number] += f"({', '.join(distinctive[:_MAX_FEATURES])})"
    counts = Counter(titles)
    return [title if counts[title] == 1 else f"{title} #{number}" for number, title in enumerate(titles)]


def _features(node: Any) -> Iterator[str]:
    """Yields the names of the classes, strings and functions in a stack, static or not."""
    if node is None or isinstance(node, Placeholder):
        return
    if is_leaf(node):
        yield from _leaf_features(node)
        return
    if type(node).__module__ != "builtins" and not type(node).__module__.startswith("flax.nnx.helpers"):
        yield type(node).__name__
    for child in jax.tree.leaves(node, lambda inner: inner is not node):
        yield from _features(child)
    for value in frameworks.attributes(node).values():
        yield from _leaf_features(value)


def _parameter_features(grouping: Grouping, kind: int) -> Iterator[str]:
    for number in grouping.kinds[kind].parameters[0]:
        if any(value.shape for value in grouping.parameters.slot_entries[number].types):
            yield "array parameter"


def _leaf_features(leaf: Any) -> Iterator[str]:
    if isinstance(leaf, str):
        yield shortened(leaf, _MAX_TEXT)
    elif callable(leaf) and is_leaf(leaf) and getattr(leaf, "__name__", "").isidentifier():
        yield leaf.__name__

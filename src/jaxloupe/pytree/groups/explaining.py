"""`Groups.explain`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe.core.table import Table
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.diff import Difference, differences
from jaxloupe.pytree.fields import is_leaf, one_level, with_children
from jaxloupe.pytree.fixed import digest
from jaxloupe.pytree.groups.integers import Integers
from jaxloupe.pytree.groups.kinds import Grouping, Kind
from jaxloupe.pytree.leaves import is_data, type_of
from jaxloupe.pytree.members import ignore_names, place, pytree_hint
from jaxloupe.pytree.skeleton import Placeholder, Slot

# Each kind is compared with this many of the first, and of those that sort beside it. So all pairs, if there are few.
_CANDIDATES = 24
_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Distinction:
    kind: int
    members: int
    differs: str


def explained(grouping: Grouping, stacks: Sequence[PyTree]) -> Table[Distinction]:
    typical = [_typical(grouping, kind, stack) for kind, stack in zip(grouping.kinds, stacks, strict=True)]
    rows, labels, has_settings = [], [], False
    for number, nearest in enumerate(_nearest([frozenset(_features(member, "")) for member in typical])):
        found = list(differences(typical[number], typical[nearest], ("structure", "static", "shape", "dtype", "value")))
        texts = [_in_words(row, grouping.pad) for row in found[:_SHOWN]]
        texts += [f"and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)
        differs = f"from kind {nearest}: {'; '.join(texts) or 'a static field'}" if nearest != number else ""
        rows.append(Distinction(number, len(grouping.kinds[number].positions), differs))
        paths = {row.path for row in found if row.kind in ("static", "value", "structure")}
        settings = {*_settings(typical[number], ""), *_settings(typical[nearest], "")} if paths else set()
        has_settings = has_settings or not paths.isdisjoint(settings)
        labels += [row.path for row in found if row.kind in ("static", "value") and row.path not in settings]
    names = ignore_names(labels)
    opaque = next(filter(None, map(pytree_hint, jax.tree.leaves(stacks))), "") if len(rows) > 1 else ""
    hint = f"If these are only labels, pass `ignore={names}`." if names else ""
    if has_settings:  # With `ignore=`, every member would get the first one's bounds.
        hint = "If these are the bounds or flags of parameters, pass those as `shared=`. Each then keeps its own."
    return Table(Distinction, rows, note=(hint + opaque).strip())


def _settings(node: Any, path: str) -> Iterator[str]:
    """Yields the paths of the fields that are no labels: numbers, bools and None, and a Variable's objects."""
    if node is None or is_leaf(node) or isinstance(node, Placeholder):
        return
    children = one_level(node)[0]
    static = {f".{name}": value for name, value in frameworks.attributes(node).items()}
    for step, value in (static | {str(key): child for key, child in children}).items():
        is_setting = value is None or is_data(value) or (nnx.is_variable(node) and not isinstance(value, str))
        if is_setting and step not in (".name", "['name']"):
            yield path + step
    for key, child in children:
        yield from _settings(child, f"{path}{key}")


def _typical(grouping: Grouping, kind: Kind, stack: PyTree) -> PyTree:
    """A member, without whatever may differ within a kind."""

    def abstract(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1,) * len(shape) if grouping.pad and 0 not in shape else shape, dtype)

    def visit(node: Any) -> Any:
        if isinstance(node, Slot):
            parameter = grouping.parameters.held[kind.parameters[0, node.number]]
            return parameter.blank(abstract(own.shape, own.dtype) for own in parameter.types)
        if node is None or not is_leaf(node):
            return with_children(node, visit)
        if type(node) is Integers:
            return Integers(())
        if not is_data(node) or type(node) is bool:
            return node
        return abstract(type_of(node).shape[1:], type_of(node).dtype)

    return visit(stack)


def _features(node: Any, path: str) -> Iterator[int]:
    if is_leaf(node):
        yield from (
            hash((path, digest(own))) for own in ((node.shape, node.dtype) if hasattr(node, "dtype") else [node])
        )
        return
    children, static = one_level(node)
    yield from (hash((path, type(node), copy)) for copy in range(4))  # Another class is far away.
    for number, part in enumerate(_parts(static)):
        yield hash((path, number, digest(part)))
    for key, child in children:
        yield from _features(child, f"{path}{key}")


def _parts(static: Any) -> Iterator[Any]:
    """So that each static field counts by itself."""
    yield from itertools.chain.from_iterable(map(_parts, static)) if type(static) is tuple else [static]


def _nearest(features: Sequence[frozenset[int]]) -> list[int]:
    counts = Counter(itertools.chain.from_iterable(features))
    order = sorted(range(len(features)), key=lambda i: sorted((-counts[own], own) for own in features[i]))
    nearest = [0] * len(features)
    for rank, number in enumerate(order):
        others = {*range(min(_CANDIDATES, len(order))), *order[max(0, rank - _CANDIDATES) : rank + _CANDIDATES]} - {
            number
        }
        nearest[number] = min(others, key=lambda i, own=features[number]: (len(own ^ features[i]), i), default=number)  # type: ignore[misc]
    return nearest


def _in_words(row: Difference, pad: bool) -> str:
    if row.kind == "shape" and pad and "0" not in row.left + row.right:
        return f"the number of axes of {place(row.path)} is {row.left.count('1')}, not {row.right.count('1')}"
    subject = f"the {row.kind} of {place(row.path)}" if row.kind in ("shape", "dtype") else place(row.path)
    return f"{subject if row.path or row.kind in ('shape', 'dtype') else 'it'} is {row.left}, not {row.right}"

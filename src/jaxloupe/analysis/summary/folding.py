"""From a tree of layers to a few rows: equal layers as one, and the lightest left shut."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from jaxloupe.analysis.summary.tree import Branch
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.units import runs_text

# Linen numbers its modules with a suffix.
_NUMBERED = re.compile(r"(.*(?:\[|_))(\d+)(\](?!.*\[\d+\]).*|$)")
_MAX_LISTED = 4
_WEIGHTS = ("seconds", "flops", "backward_flops", "parameters", "saved_bytes")


@dataclasses.dataclass(eq=False)
class Layer:
    name: str
    kind: str
    output: str
    figures: Counter[str]
    """With all that is inside it, and over all its repeats."""
    children: list[Layer] = dataclasses.field(default_factory=list)
    repeats: int = 1
    likeness: Hashable = None


def folded(branch: Branch, stacked: Callable[[Branch], int], parent: str = "", outer_stack: int = 1) -> Layer:
    stack = max(stacked(branch), outer_stack)
    inside = (folded(child, stacked, branch.name if branch.kind else "", stack) for child in branch.in_call_order())
    children = _equals_as_one([child for child in inside if child.kind or any(child.figures.values())])
    figures = _added([branch.figures, *(child.figures for child in children)])
    is_inside = parent and branch.name.startswith((f"{parent}.", f"{parent}["))
    name, repeats = branch.name.removeprefix(parent).lstrip(".") if is_inside else branch.name, stack // outer_stack
    output = " | ".join(
        dict.fromkeys(_text(own) for ref, _ in branch.calls.values() for own in ref.seen.returned if own)
    )
    # The first of several equal layers needs no gradient for its input, so the backward pass is left out.
    parts = tuple((child.name, child.likeness) for child in children)
    likeness = branch.kind, output, repeats, figures["parameters"], figures["primal_flops"], parts
    return Layer(
        f"{name}[0..{repeats - 1}]" if repeats > 1 else name, branch.kind, output, figures, children, repeats, likeness
    )


def _text(types: Sequence[ArrayType]) -> str:
    return f"({', '.join(map(str, types))})" if len(types) > 1 else "".join(map(str, types))


def _added(figures: Sequence[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for own in figures:
        total.update(own)
    return total


def _equals_as_one(layers: list[Layer]) -> list[Layer]:
    groups: dict[Hashable, list[tuple[int, Layer]]] = {}
    for layer in layers:
        parts = _NUMBERED.fullmatch(layer.name) if layer.kind else None
        key: Hashable = (parts[1], parts[3], layer.likeness) if parts else layer
        groups.setdefault(key, []).append((int(parts[2]) if parts else 0, layer))
    found = []
    for key, members in groups.items():
        numbers, equals = zip(*members, strict=True)
        layer = _merged(equals)
        if isinstance(key, tuple) and len(equals) > 1:
            layer.name, layer.repeats = f"{key[0]}{_numbers_text(sorted(numbers))}{key[1]}", layer.repeats * len(equals)
        found.append(layer)
    return found


def _merged(equals: Sequence[Layer]) -> Layer:
    if len(equals) == 1:
        return equals[0]
    children = list(map(_merged, zip(*(layer.children for layer in equals), strict=True)))
    return dataclasses.replace(equals[0], figures=_added([layer.figures for layer in equals]), children=children)


def _numbers_text(numbers: list[int]) -> str:
    """`0..11`, `0,2..10` for every second one, or else a list of runs."""
    steps = {after - before for before, after in itertools.pairwise(numbers)}
    if len(steps) == 1 and steps != {1} and len(numbers) > _MAX_LISTED:
        return f"{numbers[0]},{numbers[1]},..,{numbers[-1]}"
    return runs_text(numbers)


def _rows(layer: Layer, shown: Callable[[Layer, int], Sequence[Layer]], depth: int = 0) -> Iterator[tuple[Layer, int]]:
    yield layer, depth
    for child in shown(layer, depth):
        yield from _rows(child, shown, depth + 1)


def rows_to_depth(root: Layer, limit: int) -> Iterator[tuple[Layer, int]]:
    return _rows(root, lambda layer, depth: layer.children if depth < limit else ())


def rows_that_fit(root: Layer, count: int) -> Iterator[tuple[Layer, int]]:
    """Opens layers level by level, the heaviest first. One with too many children shows its heaviest."""

    def weight(layer: Layer) -> float:
        return sum(layer.figures[name] / root.figures[name] for name in _WEIGHTS if root.figures[name])

    shown: dict[Layer, list[Layer]] = {}
    level, room = [root], count - 1
    while level:
        level.sort(key=weight, reverse=True)
        for place, layer in enumerate(level):
            # The layers after it may be owed a row or two, and so may those inside it.
            own_room = room if len(layer.children) <= room else room - min(room // 3, len(level) - place)
            if len(layer.children) <= own_room:
                shown[layer] = layer.children
            elif own_room >= 3:
                heaviest = set(sorted(layer.children, key=weight, reverse=True)[: own_room - 1])
                rest = [child for child in layer.children if child not in heaviest]
                others = Layer(f"({len(rest):,} more)", "", "", _added([child.figures for child in rest]))
                shown[layer] = [*(child for child in layer.children if child in heaviest), others]
            room -= len(shown.get(layer, ()))
        level = [child for layer in level for child in shown.get(layer, ())]

    return _rows(root, lambda layer, depth: shown.get(layer, ()))

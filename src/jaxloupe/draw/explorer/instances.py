"""Which instance of each repeat a cell is in. The page lays a repeat out once, and narrows it to one instance."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from jaxloupe.core.cells import Cell, callers_of
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Origin, Scope
from jaxloupe.draw.folding.box import Box
from jaxloupe.draw.folding.names import merged_path, pieces, without_numbers
from jaxloupe.draw.folding.tree import Tree

_Within = tuple[int, ...]


class Repeat(NamedTuple):
    pattern: str
    """What labels say for all instances, such as `blocks[0..11]`. Empty if they have no names."""
    members: list[int]


class RepeatMember(NamedTuple):
    label: str
    family: str
    """A layer's forward and backward boxes have one family, so that choosing it in one chooses it in the other."""


def times_of(box: Box) -> int:
    """A function that is nothing but a repeated call shares its box with that call, and has its instances."""
    inner = math.gcd(len(box.own), *(child.repeat for child in box.children if child.count))
    return max(box.repeat, inner) if box.own and box.children else box.repeat


class Instances:
    def __init__(self, tree: Tree) -> None:
        self.repeats: dict[Box, Repeat] = {}
        self.members: list[RepeatMember] = []
        self.of_cell: dict[Cell, _Within] = {}
        """Outermost first."""
        pending = [(tree.root, 1)]
        while pending:
            box, outer = pending.pop()
            if box.count and (times := times_of(box)) > outer and times % outer == 0:
                self._add(box, times // outer)
                outer = times
            pending += ((child, outer) for child in box.children)

    def _add(self, box: Box, times: int) -> None:
        places = self._places(box, times)
        if places is None:
            return
        word = "backward step" if box.backward else "call" if box.is_part else "step"
        labels, family = self._names(box, times, places) or ([], f"#{len(self.repeats)}")
        start = len(self.members)
        self.members += (
            RepeatMember(labels[i] if labels else f"{word} {i + 1} of {times}", family) for i in range(times)
        )
        order = sorted(range(times), key=lambda i: (len(labels[i]), labels[i])) if labels else range(times)
        self.repeats[box] = Repeat(merged_path(labels) if labels else "", [start + i for i in order])
        for cell, place in places.items():
            self.of_cell[cell] = (*self.of_cell.get(cell, ()), start + place)

    def _places(self, box: Box, times: int) -> dict[Cell, int] | None:
        """An operation's leaf owns a cell of each instance, in their order."""
        places = {}
        for leaf in filter(_is_operation, box.leaves()):
            for row in grouped(leaf.own, lambda cell: self.of_cell.get(cell, ())).values():
                if len(row) % times:
                    return None
                places.update({cell: place * times // len(row) for place, cell in enumerate(row)})
        others = {cell for cell in box.cells() if cell not in places}
        for cell, place in list(places.items()):
            places.update((caller, place) for caller in callers_of(cell) if caller in others)
        # A body's input goes with its caller, and a constant with its users. One that all share is in none.
        for cell in sorted(others - places.keys(), key=lambda cell: -cell.index):
            found = {places[own] for own in ([cell.caller] if cell.caller in places else cell.users) if own in places}
            if len(found) == 1:
                places[cell] = found.pop()
        return places

    def _names(self, box: Box, times: int, places: dict[Cell, int]) -> tuple[list[str], str] | None:
        """The labels and the family, from the outermost module or scope in it that differs between its instances."""
        for part in box.boxes():
            if part.repeat != times_of(box) or not (len(part.paths) > 1 or (part is box and part.kind == "scope")):
                continue
            cells = next((leaf.own for leaf in part.leaves() if _is_operation(leaf)), [])
            name_of = _namer(part, cells)
            rows = [
                list({places[cell]: name_of(cell.origin) for cell in row}.values())
                for row in grouped(cells, lambda cell: self.of_cell.get(cell, ())).values()
            ]
            # `blocks[3].layers[1]` and `blocks[4].layers[1]` are one choice, `layers[1]`.
            labels = {tuple(_endings(row)) for row in rows}
            if len(labels) == 1 and len(set(own := labels.pop()) - {""}) == times:
                return list(own), without_numbers(rows[0][0].rpartition(own[0])[0] + own[0])
        return None


def _is_operation(leaf: Box) -> bool:
    return bool(leaf.count) and not leaf.own[0].is_literal


def _namer(box: Box, cells: list[Cell]) -> Callable[[Origin], str]:
    """Finds the name of the box's instance among the steps of an origin."""
    if box.kind == "module":
        paths = set(box.paths)

        return lambda origin: next((step.path for step in reversed(origin.modules) if step.path in paths), "")
    scopes = {o: [s.name for s in o.steps if type(s) is Scope] for o in (cell.origin for cell in cells)}
    for depth, names in enumerate(zip(*scopes.values(), strict=False)):
        if merged_path(names) == box.title:
            return {origin: own[depth] for origin, own in scopes.items()}.__getitem__
    return lambda origin: ""


def _endings(paths: list[str]) -> list[str]:
    """Each from the last name before they differ."""
    parts = [pieces(path) for path in paths]
    start = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*parts, strict=False))))
    while start and any("".join(own[start : start + 1])[:1] in ("[", "") for own in parts):
        start -= 1
    endings = [own[start:] for own in parts]
    # Likewise, up to the last piece that differs.
    while all(len(own) > 1 and own[-1] == endings[0][-1] for own in endings):
        endings = [own[:-1] for own in endings]
    return ["".join(own).removeprefix(".") for own in endings]

"""How many parameters each layer has, and how many layers a stack stands for."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from jaxloupe._compat.jaxprs import opened
from jaxloupe.analysis.liveness import live_cells, with_all_they_read
from jaxloupe.analysis.summary.tree import Branch
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import ModuleRef, Origin, Path, Shape, Weight

COMPUTED = "Some layers' weights are computed in the program, so the parameters of those that share a name count once."


class _Held(NamedTuple):
    place: Path
    """The layer's path, and the array's within it."""
    source: Path | None
    """The argument or captured array that it is, or is a slice of. None if it is computed."""
    seen: Shape
    stored: Shape


class ParameterCounts:
    """A parameter is an array of a layer that is called, or of a model that such a layer is part of."""

    def __init__(self, capture: Capture, cells: Cells, root: Branch) -> None:
        self._capture, self._cells, self._root = capture, cells, root
        anchors = map(capture.origins.anchor, opened(capture.traced.jaxpr).invars)
        self._inputs = dict(zip(anchors, cells.inputs, strict=True))
        # A layer that is called from several places has its parameters at the first.
        self._called = {branch.name: branch for branch in reversed(list(root.walk())) if branch.kind}
        calls = [call for branch in root.walk() for call in branch.calls.values()]
        self._held = [
            _Held((ref.path, *path), *self._stored(weight, ref, origin))
            for ref, origin in calls
            for path, weight in ref.seen.weights.items()
        ]
        self._by_place = grouped(self._held, lambda held: "".join(held.place))
        self.is_exact = True

    def counts(self) -> Iterator[tuple[Branch, int]]:
        models = {path[0] for path in self._capture.parameters if self._owner(path)}
        given = {path: tuple(map(_length, shape)) for path, shape in self._capture.parameters.items()}
        found = {path: _Held(path, path, shape, shape) for path, shape in given.items() if path[0] in models}
        counted = set(map("".join, found))
        users: dict[Path | None, set[str]] = {}
        for held in self._held:
            users.setdefault(held.source, set()).add("".join(held.place))
        flat = {held.source for held in self._held if len(held.stored) < len(held.seen) and len(users[held.source]) > 1}
        for name, sightings in self._by_place.items():
            whole = [held for held in sightings if held.source and held.source not in flat]
            for held in whole:
                if held.source in given or name not in counted:
                    found.setdefault(held.source or (), held)
            if not whole and name not in counted:
                found.update(self._computed(sightings, given))
        copies = self._copies(list(found.values()))
        for held in found.values():
            if held not in copies:
                yield self._owner(held.place) or self._root, math.prod(held.stored)

    def _computed(self, sightings: list[_Held], given: dict[Path, Shape]) -> Iterator[tuple[Path, _Held]]:
        """The arguments that look like the source of a weight, such as the layers of a stack, or else the weight."""
        place, seen = sightings[0].place, {held.seen for held in sightings}
        alike = [path for path, shape in given.items() if shape in seen and path[1 - len(place) :] == place[1:]]
        alike = [path for path in alike if self._inputs.get(path) in self._forward]
        yield from ((path, _Held(place, path, given[path], given[path])) for path in alike)
        if not alike:
            self.is_exact &= all(held.source for held in sightings)
            # Inside a scan, a layer sees one slice of what the layer around it sees whole.
            widest = [shape for shape in seen if len(shape) == max(map(len, seen))]
            yield from (((*place, str(shape)), _Held(place, None, shape, shape)) for shape in widest)

    def _copies(self, found: list[_Held]) -> set[_Held]:
        """Such as a moving average: it is shaped like a layer that is called, and the forward pass does not read it."""
        inside: dict[str, dict[Path, _Held]] = {}
        for held in found:
            for depth, name in enumerate(itertools.accumulate(held.place[:-1]), 1):
                inside.setdefault(name, {})[held.place[depth:]] = held
        outlines = {name: frozenset((path, held.stored) for path, held in own.items()) for name, own in inside.items()}
        called = {outline for name, outline in outlines.items() if name in self._called}
        twins = (inside[name].values() for name, own in outlines.items() if own in called and name not in self._called)
        return {held for own in twins if not any(self._is_read(held) for held in own) for held in own}

    def _is_read(self, held: _Held) -> bool:
        return held.source not in self._inputs or self._inputs[held.source] in self._forward

    @functools.cached_property
    def _forward(self) -> set[Cell]:
        """What the first forward pass reads. Without a gradient, that is the whole program."""
        found = {cell for cell in self._cells.all if cell.origin.passes and cell.last_backward < 0}
        return with_all_they_read(found) or live_cells(self._cells)

    def stacked(self, branch: Branch) -> int:
        """How many instances its parameters are of: more than one if it runs under `scan` or `vmap` over them."""
        return max(itertools.chain([1], *(self._stack_sizes(*call) for call in branch.calls.values())))

    def _stack_sizes(self, ref: ModuleRef, origin: Origin) -> Iterator[int]:
        if ref.anchor_path and isinstance(ref.anchor, tuple):
            yield _stack_size(*self._stored(Weight(ref.seen.anchor_shape, ref.anchor), ref, origin)[1:])
        for path, weight in ref.seen.weights.items():
            yield from (_stack_size(weight.shape, held.stored) for held in self._by_place[ref.path + "".join(path)])

    def _stored(self, weight: Weight, ref: ModuleRef, origin: Origin) -> tuple[Path | None, Shape, Shape]:
        anchor = None if weight.source is None else self._capture.origins.anchor(weight.source)  # type: ignore[arg-type]
        anchor, seen = (
            origin.arguments.get(anchor) if isinstance(anchor, int) else anchor,
            tuple(map(_length, weight.shape)),
        )
        if not isinstance(anchor, tuple):
            return None, seen, seen
        stored = self._inputs[anchor].node.types[0].dims if anchor in self._inputs else ref.seen.captured.get(anchor)
        return anchor, seen, seen if stored is None else stored

    def _owner(self, path: Path) -> Branch | None:
        names = reversed(list(itertools.accumulate(path)))
        return next((self._called[name] for name in names if name in self._called), None)


def _length(length: object) -> int:
    return length if isinstance(length, int) else 1


def _stack_size(seen: Shape, stored: Shape) -> int:
    added = len(stored) - len(seen)
    if added <= 0:
        return 1
    extra = list((Counter(stored) - Counter(seen)).elements())
    return math.prod(extra if len(extra) == added else stored[:added])

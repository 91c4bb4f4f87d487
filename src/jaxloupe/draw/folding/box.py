"""A part of a program that can be drawn as one node, or opened."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from jaxloupe.core.cells import Cell
from jaxloupe.core.origin import Frame

T = TypeVar("T")

Kind = Literal["program", "module", "function", "scope", "body", "line", "glue", "run", "step", "arrays", "leaf"]
"""Glue is what a library does between its parts, and a run is neighbours that were too many. A step is an operation
with its casts and constants. A leaf is one node, or the same node of each repeat."""

NAMED: tuple[Kind, ...] = ("module", "function", "scope", "body")
"""The kinds that are drawn as a frame when open."""


class Rank(enum.IntEnum):
    """How much a box's name tells the user."""

    NONE = 0
    LIBRARY = 1
    LOOP = 2
    USER = 3
    MODULE = 4


@dataclasses.dataclass(slots=True, eq=False)
class Box:
    kind: Kind
    title: str = ""
    children: list[Box] = dataclasses.field(default_factory=list)
    own: list[Cell] = dataclasses.field(default_factory=list)
    """The cells that are in no child: those of a leaf, or the calls that a body belongs to."""
    detail: str = ""
    repeat: int = 1
    """Its instances over all the repeats that it is in. A leaf of operations owns a cell of each, in their order."""
    line: Frame | None = None
    """Where it is called from."""
    is_library: bool = False
    """Whether its code is not the user's."""
    is_builtin: bool = False
    """Whether it is a body with no Python behind it, such as that of `where`, or a fusion."""
    rank: Rank = Rank.NONE
    is_uniform: bool = True
    """Whether its instances have the same types, attributes and literals. Their structure is always the same."""
    paths: tuple[str, ...] = ()
    """Those of a module's instances."""

    count: int = dataclasses.field(init=False)
    first: int = dataclasses.field(init=False)
    """Where it comes in the program."""
    backward: bool = dataclasses.field(init=False)
    memo: dict[object, Any] = dataclasses.field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.count = sum(cell.count for cell in self.own) + sum(child.count for child in self.children)
        if self.children:
            working = [child for child in self.children if child.count] or self.children
            self.first = min(child.first for child in working)
            self.backward = self.own[0].origin.backward if self.own else all(child.backward for child in working)
        else:
            self.first = min((cell.index for cell in self.own), default=0)
            self.backward = bool(self.own) and self.own[0].origin.backward

    @property
    def is_part(self) -> bool:
        """Whether it is something that its author would name in a diagram, rather than an operation."""
        return self.kind in NAMED and not self.is_builtin

    @property
    def is_users(self) -> bool:
        return self.rank == Rank.USER or (self.is_part and not self.is_library)

    def boxes(self) -> Iterator[Box]:
        """Itself and all within, outer ones first."""
        pending = [self]
        while pending:
            box = pending.pop()
            yield box
            pending += reversed(box.children)

    def leaves(self) -> Iterator[Box]:
        return (box for box in self.boxes() if not box.children)

    def cells(self) -> Iterator[Cell]:
        return itertools.chain.from_iterable(box.own for box in self.boxes())


def with_ancestors(items: Iterable[T | None], parent_of: Callable[[T], T | None]) -> set[T]:
    found: set[T] = set()
    for item in items:
        while item is not None and item not in found:
            found.add(item)
            item = parent_of(item)
    return found


def at_most(limit: int, boxes: Sequence[Box], kind: Kind = "run") -> list[Box]:
    """No more than `limit` boxes, by gathering neighbours into runs. A run keeps to one pass where it can."""
    limit = max(limit, 1)
    if len(boxes) <= limit:
        return list(boxes)
    passes = [list(group) for _, group in itertools.groupby(boxes, lambda box: box.backward)]
    if len(passes) > limit // 2:
        passes = [list(boxes)]
    runs = []
    for group in passes:
        parts = 1 + (limit - len(passes)) * (len(group) - 1) // (len(boxes) - len(passes))
        for start, end in itertools.pairwise(len(group) * part // parts for part in range(parts + 1)):
            run = group[start:end]
            runs.append(run[0] if len(run) == 1 else Box(kind, children=at_most(max(limit, 2), run, kind)))
    return runs

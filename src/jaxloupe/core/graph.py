"""Nodes, the regions that hold them, and the graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.order import post_order
from jaxloupe.core.origin import NOWHERE, Frame, Origin, lines_of
from jaxloupe.core.paths import Path

K = TypeVar("K")
T = TypeVar("T")


class Port(NamedTuple):
    """One result of a node, which is given by its position in the same region."""

    node: int
    result: int = 0


WHOLE = -1
"""As `Port.result`: all results as one value, as HLO passes tuples."""


class Scalar(str):
    """A literal operand, as it is printed."""

    __slots__ = ("dtype",)
    dtype: str


Operand = Port | Scalar


class Body(NamedTuple):
    """A node's use of a region."""

    role: str
    region: Region
    feeds: Sequence[int] | None = None
    """For each input of the region, the node's operand that it receives. None if that is not known."""
    relative: bool = True
    """Whether the origins inside continue the node's. In an HLO loop or fusion they repeat it instead."""
    runs: int = 1
    """For each run of the node. Of a branch, if it is taken."""
    doubt: str = ""
    """Why `runs` is a guess, if it is."""
    carried: range = range(0)
    """The inputs that are the first results of the trip before."""
    platforms: frozenset[str] | None = None
    """For a branch that is chosen by platform, and not by data: which take it. Empty is all that are left."""


class Place(NamedTuple):
    """Where one array of an HLO instruction's result lies."""

    kind: Literal["new", "scratch", "view", "update"]
    """Scratch is a workspace that holds no result. A view is an operand's array, and an update is written over one."""
    operand: int = 0
    part: int = 0
    """Which of that operand's arrays, if it is a tuple."""


NEW = Place("new")

UNKNOWN_TRIPS = "a loop of unknown length counts one trip"


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    kind: Literal["input", "constant", "operation", "output"]
    op: str
    """As its stage names it."""
    types: tuple[ArrayType, ...] = ()
    operands: tuple[Operand, ...] = ()
    name: str = ""
    """The pytree path of an input or output, or the name of the function that an operation calls."""
    attributes: tuple[tuple[str, str], ...] = ()
    """What is worth showing of its parameters."""
    origin: Origin = NOWHERE
    bodies: tuple[Body, ...] = ()
    primitive: str = ""
    """The Jaxpr's name for what it does. Empty for an HLO instruction whose work is not known."""
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those that `primitive` has in a Jaxpr, with 1 for a symbolic length. A constant has its `value`."""
    has_symbolic_params: bool = False
    has_effects: bool = False
    key: Hashable = None
    """Finds its line in its stage's listing."""
    instruction: str = ""
    """Its name in an HLO module."""
    lowered_from: str = ""
    """The JAX primitive that an HLO instruction was made for, if its metadata says."""
    places: tuple[Place, ...] = ()
    """For each of `types`. A Jaxpr has none."""
    traced_in: tuple[tuple[str, int], ...] = ()
    """Within its region: each vmap and call that it was traced inside, and which one that is. Some are gone since."""
    path: Path = ()
    """The pytree path of an input or output, of which `name` is the text."""

    def set_path(self, path: Path) -> None:
        self.path, self.name = path, "".join(path)

    @property
    def written(self) -> tuple[ArrayType, ...]:
        """The results that it makes, without workspaces and operands that it only hands on."""
        if not self.places:
            return self.types
        return tuple(own for own, place in zip(self.types, self.places, strict=True) if place.kind in ("new", "update"))

    @property
    def has_borrowed_origin(self) -> bool:
        """Whether it is a product with the origin of a transposition that XLA folded into it."""
        return self.lowered_from == "transpose" and self.primitive in traits.PRODUCTS

    @property
    def type_texts(self) -> tuple[str, ...]:
        return tuple([own.text for own in self.types])

    @property
    def shown_types(self) -> tuple[str, ...]:
        return tuple([own.shown for own in self.types])


@dataclasses.dataclass(slots=True, eq=False)
class Region:
    """A function, or as the main one a whole program. Its nodes come after the nodes that they use."""

    name: str
    nodes: list[Node] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)
    results: tuple[Operand, ...] = ()
    memo: dict[object, Any] = dataclasses.field(init=False, default_factory=dict, repr=False)

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def type_of(self, operand: Operand) -> tuple[ArrayType, ...]:
        if isinstance(operand, str):
            return ()
        types = self.nodes[operand.node].types
        return types if operand.result == WHOLE else types[operand.result : operand.result + 1]

    def maker_of(self, operand: Operand, part: int = 0, through: Collection[str] = ("view",)) -> Port:
        """In HLO, the node that one array of a value comes from, looking `through` these kinds of place."""
        while True:
            assert isinstance(operand, Port)
            node = self.nodes[operand.node]
            if part >= len(node.places) or (place := node.places[part]).kind not in through:
                return Port(operand.node, part)
            operand, part = node.operands[place.operand], place.part


def once(question: Callable[[K], T]) -> Callable[[K], T]:
    """Keeps the answer in the `memo` of what was asked about. Nobody may change it."""

    @functools.wraps(question)
    def remembered(subject: Any) -> T:
        if question not in subject.memo:
            subject.memo[question] = question(subject)
        return subject.memo[question]

    return remembered


def _callees(region: Region) -> Iterator[Region]:
    return (body.region for node in reversed(region.nodes) for body in reversed(node.bodies))


def regions(main: Region) -> list[Region]:
    """Each region once, after all the regions that call it."""
    return [*post_order([main], _callees)][::-1]


def source_lines(main: Region) -> Iterator[tuple[Node, Sequence[Frame]]]:
    """Each node once, with the user's line. A node in a library function gets the lines of all its callers."""
    callers: dict[Region, dict[Frame, None]] = {}
    for region in regions(main):
        inherited = tuple(callers.get(region, ()))
        for node in region.nodes:
            lines = lines_of(node.origin, inherited)
            yield node, lines
            for body in node.bodies:
                callers.setdefault(body.region, {}).update(dict.fromkeys(lines))

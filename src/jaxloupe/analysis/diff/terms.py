"""A program as one flat graph that has no names, no `jit` boundaries and no order but that of its effects."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxloupe.capture.object_texts import digest
from jaxloupe.pytree.groups.marks import RowOwners

BOUND = frozenset(["carry", "parameter", "shard", "slice"])
"""These stand for the inputs of a body."""


class Described(str):
    """A parameter that brings its own words for people, since a pin has no equation to take them from."""

    description: str

    def __new__(cls, text: str, description: str) -> Described:
        described = super().__new__(cls, text)
        described.description = description
        return described


class Occurrence(NamedTuple):
    eqn: JaxprEqn
    caller: Occurrence | None


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    place: str = ""
    """The bodies around it, such as `/scan body/cond branch 0`."""
    owner: Term | None = None


class Constant(NamedTuple):
    digest: str
    text: str
    """A scalar's value, or an array's type."""
    value: Any
    is_scalar: bool
    owners: RowOwners | None = None
    """Of an array that has a row for each member of a `Groups`."""
    row_digests: Mapping[int, str] | None = None
    """For each such member. In a pin they stand for values that are too many to write out."""


class Result(NamedTuple):
    term: Term
    position: int = 0

    @property
    def digest(self) -> str:
        return f"{self.term.digest}.{self.position}"


Value = Constant | Result


@dataclasses.dataclass(slots=True, eq=False)
class Term:
    """An operation that has a body takes the body's results as operands. The body reads outer values directly."""

    op: str
    params: Mapping[str, str]
    types: tuple[str, ...]
    operands: list[Value]
    scope: Block
    site: Occurrence | None = None
    name: str = ""
    """Of an input or an output, for people."""
    has_effects: bool = False
    after: Term | None = None
    """The effect before its own."""
    is_leftover: bool = False
    """Whether it counts only if something uses it."""
    digest: str = dataclasses.field(init=False)
    """Of itself and all that it depends on."""

    def __post_init__(self) -> None:
        operands = [operand.digest for operand in self.operands]
        if self.op == "add_any":  # Differentiation adds contributions in the order that it meets them.
            operands.sort()
        self.digest = digest(
            repr((self.op, self.params, self.types, operands, self.scope.place, self.after and self.after.digest))
        )

    def sources(self) -> Iterable[Term]:
        return (operand.term for operand in self.operands if type(operand) is Result)


def without_leftovers(terms: list[Term]) -> list[Term]:
    used: set[Term] = set()
    for term in reversed(terms):
        if term in used or term.has_effects or not term.is_leftover:
            used.add(term)
            used.update(term.sources())
    return [term for term in terms if term in used]


def fingerprint_of(terms: list[Term]) -> str:
    return digest(" ".join([jax.__version__, *sorted(term.digest for term in terms)]))

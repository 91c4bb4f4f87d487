"""Tells the debugging tools which members an operation or a constant belongs to. No listing shows these marks."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from jaxloupe._compat import stacks
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.groups.kinds import Kind


@dataclasses.dataclass(eq=False)
class MembersTag(stacks.Tag):
    """Tags the operations that run for several members."""

    positions: Rows
    """For each row that is mapped over, its member's position in the list."""
    batch_size: int | None
    """If given, a scan takes this many rows in each trip, and those that are left over run after it."""
    traceback: stacks.Traceback
    """The stack of the call. The members' program was traced apart, so its own stacks start at the function."""
    is_padded: bool


class TracedMember(NamedTuple):
    """The member that a function is about to be traced with, which stands for a whole kind."""

    title: str
    kind: Kind
    tree: PyTree
    stacked: Sequence[Any]
    """The arrays in it that are rows of the stack, and not shared parameters."""


_observer = contextvars.ContextVar[Callable[[TracedMember], None] | None]("observer", default=None)


@contextlib.contextmanager
def members_shown_to(observer: Callable[[TracedMember], None]) -> Iterator[None]:
    """Lets whoever records a trace learn the names of the modules that will run."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def show(member: TracedMember) -> None:
    observer = _observer.get()
    if observer is not None:
        observer(member)


class RowOwners(NamedTuple):
    """Says which member or segment each row of an array belongs to."""

    field: str
    noun: str
    """`"member"` or `"segment"`."""
    numbers: Rows


_row_owners: dict[int, RowOwners] = {}


def note_row_owners(array: Any, owners: RowOwners) -> None:
    """Records an array's owners for as long as it lives, since it may become a constant of a program."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        if id(array) not in _row_owners:
            weakref.finalize(array, _row_owners.pop, id(array))
        _row_owners[id(array)] = owners


def row_owners(array: Any) -> RowOwners | None:
    return _row_owners.get(id(array))

"""The static part of a `Groups`: all that it knows besides its arrays. jit compares it at every call."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxloupe.pytree.edges import Lengths
from jaxloupe.pytree.fixed import Fixed
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.groups.names import VectorNames
from jaxloupe.pytree.groups.parameters import Parameters


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """The members that share one stack. A member's *position* is its index in the list, and its *row* in the stack."""

    positions: Rows
    """The position of the member in each row."""
    parameters: Int[np.ndarray, "members slots"]
    """What each slot of each member holds, as an index into `Parameters.slot_entries`."""
    lengths: Mapping[int, Lengths]
    """The members' own shapes, by the position of each padded leaf."""
    ignored_values: Sequence[Sequence[Any]]
    """Each member's ignored fields."""

    @property
    def is_plain(self) -> bool:
        """Whether it has no shared parameters, padding or ignored fields."""
        return not (self.parameters.size or self.lengths or self.ignored_values[0])

    @property
    def key(self) -> Hashable:
        lengths = tuple((position, shapes.tobytes()) for position, shapes in self.lengths.items())
        ignored = self.ignored_values if self.ignored_values[0] else None  # Comparing many empty lists takes time.
        return self.positions.tobytes(), self.parameters.tobytes(), lengths, Fixed(ignored)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grouping:
    """How a list was sorted into kinds, and which parameters its members share."""

    kinds: Sequence[Kind]
    parameters: Parameters
    pad: bool
    start_values: Mapping[int, tuple[weakref.ref[Any], int]] = dataclasses.field(default_factory=dict)
    """By their ids, the arrays that the user's parameters had, each with its parameter's number."""

    @functools.cached_property
    def count(self) -> int:
        return sum(len(kind.positions) for kind in self.kinds)

    @functools.cached_property
    def names(self) -> VectorNames:
        return VectorNames(self.parameters)

    def started_from(self, array: object) -> int | None:
        """Returns the number of the parameter whose value was this very array."""
        reference, number = self.start_values.get(id(array), (None, None))
        return number if reference is not None and reference() is array else None

    def holders(self, index: int) -> tuple[int, list[int]]:
        """Returns the number of the parameter at an index of the vector, and the positions of its members."""
        number = self.parameters.number_at(index)
        entries = self.parameters.slot_entries_of(number)
        positions = [kind.positions[np.isin(kind.parameters, entries).any(axis=1)] for kind in self.kinds]
        return number, sorted(np.concatenate(positions).tolist())

    @functools.cached_property
    def _key(self) -> tuple[Hashable, ...]:
        return tuple(kind.key for kind in self.kinds), self.pad, self.parameters.key

    def __reduce__(self) -> tuple[Any, ...]:
        return Grouping, (self.kinds, self.parameters, self.pad)  # Without the cached keys.

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Grouping) and self._key == other._key)

    def __hash__(self) -> int:
        return hash((self.count, len(self.kinds)))

    def __repr__(self) -> str:
        return f"<{self.count} members in {len(self.kinds)} kinds, with {len(self.parameters.entries)} shared>"

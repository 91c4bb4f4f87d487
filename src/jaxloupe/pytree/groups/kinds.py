"""What a `Groups` knows beside its arrays. It is static, so jit compares it at every call."""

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
    positions: Rows
    """Of its members in the list. A member's row is its place in the stack."""
    parameters: Int[np.ndarray, "members slots"]
    """What each slot holds, as a place in `Parameters.held`."""
    lengths: Mapping[int, Lengths]
    """The members' own shapes, by the position of each padded leaf."""
    labels: Sequence[Sequence[Any]]
    """Each member's ignored fields."""

    @property
    def is_plain(self) -> bool:
        return not (self.parameters.size or self.lengths or self.labels[0])

    @property
    def key(self) -> Hashable:
        lengths = tuple((position, own.tobytes()) for position, own in self.lengths.items())
        return self.positions.tobytes(), self.parameters.tobytes(), lengths, Fixed(self.labels[0] and self.labels)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grouping:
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

    def holders(self, place: int) -> tuple[int, list[int]]:
        """The number of the parameter at this place of the vector, and the positions of the members that hold it."""
        number = self.parameters.number_at(place)
        holdings = self.parameters.holdings_of(number)
        found = [kind.positions[np.isin(kind.parameters, holdings).any(axis=1)] for kind in self.kinds]
        return number, sorted(np.concatenate(found).tolist())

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
        return f"<{self.count} members in {len(self.kinds)} kinds, with {len(self.parameters.each)} shared>"

"""What becomes of the keys that a split makes.

Splitting one key in the same way twice gives the same keys twice. That is harmless if each split is there for another
of them, as in `split(key, 5)[i]`, so a repeated split is judged by the keys that are taken from it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxloupe.analysis.lint.key_values import SPLIT, KeyValue, KeyValues
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Source

_MAX_FURTHER_SPLITS = 3
"""A chain of `key, subkey = split(key)` would otherwise be followed to its end from each of its links."""
_KEEPING_ALL_KEYS = traits.RESHAPES | traits.MARKERS | traits.RESHARDS | {"input", "random_unwrap", "random_wrap"}
_ALL_KEYS = -1
"""Stands in for the number of a key. A split that is taken whole clashes with any part, even at an unknown index."""


class TakenKey(NamedTuple):
    """A key that comes from a split, where it is drawn from, returned, or can be followed no further."""

    value: KeyValue
    reader: Cell
    is_whole_split: bool


class Splits:
    """Follows the results of splits through indexing, `fold_in` and further splits."""

    def __init__(self, cells: list[Cell], values: KeyValues) -> None:
        self._cells, self._values = cells, values
        self._takers: dict[bytes, dict[int, Cell]] = {}
        """For each set of equal splits, the first of them that takes each key."""

    @functools.cached_property
    def _readers(self) -> dict[Source, list[tuple[Cell, int | None]]]:
        readers: dict[Source, list[tuple[Cell, int | None]]] = {}
        for cell in self._cells:
            if not cell.origin.backward:
                for wire in cell.wires:
                    readers.setdefault(wire.source, []).append((cell, wire.position))
        return readers

    def are_equal(self, first: Cell, second: Cell) -> bool:
        """Returns whether two cells are splits that give the same keys."""
        return first.node.op == second.node.op == SPLIT and self._identity(first) == self._identity(second)

    def earlier_taker(self, split: Cell, previous: Cell) -> Cell | None:
        """Returns an earlier equal split from which the same key is taken. Each repeat must be asked about in turn."""
        identity = self._identity(split)
        if identity not in self._takers:
            self._takers[identity] = dict.fromkeys(self._taken_numbers(previous), previous)
        takers = self._takers[identity]
        numbers = list(self._taken_numbers(split))
        clashing = list(takers) if _ALL_KEYS in numbers else [_ALL_KEYS, *numbers]
        earlier = next((takers[number] for number in clashing if number in takers), None)
        for number in numbers:
            takers.setdefault(number, split)
        return earlier

    def taken_keys(self, split: Cell) -> Iterator[TakenKey]:
        """Follows a split's result forwards, and yields each key at the operation that finally takes it."""
        # Each entry has a value, the number of further splits that led to it, and whether it still has all the keys.
        pending = [(Source(split, 0), 0, True)]
        seen: set[Source] = set()
        while pending:
            source, further_splits, is_whole = pending.pop()
            for reader, position in self._readers.get(source, ()):
                depth = further_splits + 1 if reader.node.op == SPLIT else further_splits
                results = self._values.results_made_from(reader, position)
                if not results or depth > _MAX_FURTHER_SPLITS:
                    yield TakenKey(self._values.of(source), reader, is_whole)
                    continue
                stays_whole = is_whole and reader.node.op in _KEEPING_ALL_KEYS
                pending += [(result, depth, stays_whole) for result in results if result not in seen]
                seen.update(results)

    def _taken_numbers(self, split: Cell) -> Iterator[int]:
        for taken in self.taken_keys(split):
            if taken.is_whole_split:
                yield _ALL_KEYS
            else:
                yield from taken.value.numbers.ravel().tolist()

    def _identity(self, split: Cell) -> bytes:
        return self._values.of(Source(split, 0)).numbers.tobytes()

"""Grouping and numbering items by a key."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Returns the items of each key, in the order that they came."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Numbered:
    """Numbers distinct values in the order that it first sees them. Calling it returns a value's number."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, int] = {}

    def __call__(self, row: Hashable) -> int:
        return self.rows.setdefault(row, len(self.rows))


def side_by_side(left: Iterable[T], right: Iterable[T], key: Callable[[T], K]) -> list[tuple[list[T], list[T]]]:
    """Returns, for each key that both sides have, the left items and the right items of that key."""
    left_groups, right_groups = grouped(left, key), grouped(right, key)
    return [(items, right_groups[shared]) for shared, items in left_groups.items() if shared in right_groups]

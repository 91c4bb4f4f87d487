"""Bringing equal things together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Numbered:
    """Distinct rows, each known by its position."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, int] = {}

    def __call__(self, row: Hashable) -> int:
        return self.rows.setdefault(row, len(self.rows))


def side_by_side(left: Iterable[T], right: Iterable[T], key: Callable[[T], K]) -> list[tuple[list[T], list[T]]]:
    """For each key that both have, their things of that key."""
    others = grouped(right, key)
    return [(own, others[name]) for name, own in grouped(left, key).items() if name in others]

"""Finds the members whose shapes can be broadcast together."""

from __future__ import annotations

import collections

Shapes = tuple[tuple[int, ...], ...]
"""The shape of each leaf of a member."""

_Axis = tuple[int, int]
"""The number of a leaf, and one of its axes, counted from the last."""


def group_broadcastable(by_shapes: dict[Shapes, list[int]]) -> list[list[int]]:
    """Returns the members of each kind. Those with one set of shapes join the first kind that they broadcast with."""
    kinds: list[list[int]] = []
    # Each value is a bit set of kinds, so that a set of shapes is compared with all kinds at once.
    kinds_with_any_size: dict[_Axis, int] = collections.defaultdict(int)
    kinds_with_size: dict[tuple[_Axis, int], int] = collections.defaultdict(int)
    for shapes, members in by_shapes.items():
        sizes = _sizes_other_than_one(shapes)
        clashing = 0
        for axis, size in sizes.items():
            clashing |= kinds_with_any_size[axis] & ~kinds_with_size[axis, size]
        kind_bit = ~clashing & (clashing + 1)  # The lowest bit that is not set.
        kind = kind_bit.bit_length() - 1
        if kind == len(kinds):
            kinds.append([])
        kinds[kind] += members
        for axis, size in sizes.items():
            kinds_with_any_size[axis] |= kind_bit
            kinds_with_size[axis, size] |= kind_bit
    return [sorted(members) for members in kinds]


def _sizes_other_than_one(shapes: Shapes) -> dict[_Axis, int]:
    sizes = {}
    for leaf, shape in enumerate(shapes):
        for axis, size in enumerate(reversed(shape)):
            if size != 1:
                sizes[leaf, axis] = size
    return sizes

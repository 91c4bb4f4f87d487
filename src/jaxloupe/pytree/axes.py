"""Checking an `axis` argument against a leaf."""

from __future__ import annotations

import operator

from jaxloupe.pytree.leaves import LeafError


def integer_axis(axis: int) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise TypeError(f"axis must be an integer, not {axis!r}.") from None


def new_axis(axis: int, shape: tuple[int, ...]) -> int:
    """Returns the non-negative position of an axis that is to be added to `shape`."""
    if not -len(shape) - 1 <= axis <= len(shape):
        raise LeafError(f"its shape is {shape}, so a new axis cannot be axis {axis}.")
    return axis % (len(shape) + 1)


def existing_axis(axis: int, shape: tuple[int, ...]) -> int:
    """Returns the non-negative position of an axis that `shape` must have."""
    if not -len(shape) <= axis < len(shape):
        raise LeafError(f"its shape is {shape}, which has no axis {axis}.")
    return axis % len(shape)

"""Where two captured arrays differ: in which element, and in the rows of which members of a `Groups`."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe._compat import arrays
from jaxloupe.analysis.diff.terms import Constant
from jaxloupe.capture.constants import array_digest
from jaxloupe.pytree.groups.marks import RowOwners

MAX_NAMED_MEMBERS = 4
_ROW_DIGEST_LENGTH = 4


class UnequalElement(NamedTuple):
    """The first element in which two arrays differ."""

    position: tuple[int, ...]
    before: Any
    after: Any
    others: int
    """How many more elements differ."""


class MemberRows(NamedTuple):
    """Some rows of an array that has one for each member of a `Groups`."""

    owners: RowOwners
    numbers: tuple[int, ...]
    """The members' numbers. Empty if it is not known which they are."""


def first_unequal_element(old: Constant, new: Constant) -> UnequalElement | None:
    """Returns None if the values of either are not known, or if they differ only in bits, as 0.0 and -0.0 do."""
    before, after = _traced_values(old), _traced_values(new)
    if before is None or after is None or before.shape != after.shape:
        return None
    are_both_nan = (before != before) & (after != after)
    unequal = (before != after) & ~are_both_nan
    if not unequal.any():
        return None
    position = tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))
    return UnequalElement(position, before[position], after[position], int(unequal.sum()) - 1)


def _traced_values(constant: Constant) -> np.ndarray | None:
    """Returns the numbers that a captured array held when it was traced, or None if they can no longer be read."""
    array = constant.value
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array | np.ndarray | np.generic):
        return None
    if isinstance(array, jax.Array) and (array.is_deleted() or not array.is_fully_addressable):
        return None
    with arrays.outside_any_trace():
        values = np.asarray(arrays.without_keys(array))
    if values.dtype.names is not None:
        return None
    if constant.traced_digest is not None and constant.traced_digest != array_digest(values):
        return None
    # NumPy cannot compare bfloat16 and its kin with every other dtype.
    return values.astype("float32") if values.dtype.kind == "V" else values


def with_row_digests(constant: Constant) -> Constant:
    if constant.owners is None or constant.value is None:
        return constant
    return constant._replace(row_digests=_row_digests(constant.value, constant.owners))


def _row_digests(array: object, owners: RowOwners) -> dict[int, str]:
    """Returns a short digest for each owner, in their order. A reduction may repeat a member's row."""
    values = np.asarray(arrays.without_keys(array))
    numbers, rows = np.unique(owners.numbers, return_index=True)
    pairs = zip(numbers.tolist(), rows, strict=True)
    return {number: array_digest(values[row])[:_ROW_DIGEST_LENGTH] for number, row in pairs}


def changed_members(old: Constant, new: Constant) -> MemberRows | None:
    """Returns the rows that differ between two arrays of one type, or None if they are no part of a `Groups`."""
    if new.owners is None:
        return None
    # An array that was read from a pin does not know its owners.
    before = with_row_digests(old._replace(owners=old.owners or new.owners)).row_digests
    after = with_row_digests(new).row_digests
    if not before or not after:
        return MemberRows(new.owners, ())
    return MemberRows(new.owners, tuple(number for number in after if before.get(number) != after[number]))


def outlying_members(constant: Constant) -> MemberRows | None:
    """Returns the few rows that differ from a value which all the others share, or None if there are no such rows."""
    digests = with_row_digests(constant).row_digests
    if constant.owners is None or not digests:
        return None
    ((usual_digest, usual_count),) = Counter(digests.values()).most_common(1)
    outliers = tuple(number for number, digest in digests.items() if digest != usual_digest)
    if 0 < len(outliers) <= MAX_NAMED_MEMBERS and len(outliers) < usual_count:
        return MemberRows(constant.owners, outliers)
    return None

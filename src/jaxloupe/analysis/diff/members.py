"""Which members of a `Groups` a changed constant belongs to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxloupe._compat import arrays
from jaxloupe.analysis.diff.terms import Constant
from jaxloupe.capture.constants import array_digest
from jaxloupe.core.units import first_few
from jaxloupe.pytree.groups.marks import RowOwners
from jaxloupe.pytree.members import place

_DIGEST_LENGTH, _MAX_NAMED = 4, 4


def with_row_digests(constant: Constant) -> Constant:
    if constant.owners is None or constant.value is None:
        return constant
    return constant._replace(row_digests=_digests(constant.value, constant.owners))


def _digests(array: object, owners: RowOwners) -> dict[int, str]:
    """Returns a short digest for each owner, in their order. A reduction may repeat a member's row."""
    values = np.asarray(arrays.without_keys(array))
    numbers, rows = np.unique(owners.numbers, return_index=True)
    pairs = zip(numbers.tolist(), rows, strict=True)
    return {number: array_digest(values[row])[:_DIGEST_LENGTH] for number, row in pairs}


def changed_members(old: Constant, new: Constant) -> str:
    """Returns words such as "`.effect.up` of member 3", or nothing if the array is no part of a `Groups`.

    The two have one type.
    """
    owners = new.owners
    if owners is None:
        return ""
    before, after = (
        side.row_digests if side.value is None else _digests(side.value, side.owners or owners) for side in (old, new)
    )
    changed = [str(number) for number in after if before.get(number) != after[number]] if before and after else []
    if not changed:
        return f"{place(owners.field)} of some {owners.noun}"
    return _in_words(owners, changed)


def odd_members(constant: Constant) -> str:
    """Returns words for the few members whose value differs from one that all the others have, or nothing."""
    digests = with_row_digests(constant).row_digests
    if constant.owners is None or not digests:
        return ""
    ((usual, count),) = Counter(digests.values()).most_common(1)
    odd = [str(number) for number, digest in digests.items() if digest != usual]
    return _in_words(constant.owners, odd) if 0 < len(odd) < min(count, _MAX_NAMED + 1) else ""


def _in_words(owners: RowOwners, numbers: Sequence[str]) -> str:
    noun = f"{owners.noun}s" if len(numbers) > 1 else owners.noun
    return f"{place(owners.field)} of {noun} {first_few(numbers, _MAX_NAMED)}"

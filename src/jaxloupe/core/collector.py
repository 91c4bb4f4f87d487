"""Keeping Python's garbage collector from walking a large program again and again."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_YOUNG, _NEVER = 50_000, 2**30


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """For work that makes many objects and keeps them. The short-lived cycles of a traced function are still freed."""
    thresholds = gc.get_threshold()
    if thresholds[2] == _NEVER:
        yield
        return
    try:
        gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG), thresholds[1], _NEVER)
        yield
    finally:
        gc.set_threshold(*thresholds)

"""Keeping Python's garbage collector from walking a large program again and again."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_THRESHOLD = 50_000
_NEVER = 2**30


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Suspends full collections, for work that makes many objects and keeps them.

    Young objects are still collected, so the short-lived cycles of a traced function are freed.
    """
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # An outer block will restore the thresholds.
        yield
        return
    try:
        # A first threshold of 0 means that the user has turned collection off.
        gc.set_threshold(max(young, _YOUNG_THRESHOLD) if young else 0, middle, _NEVER)
        yield
    finally:
        gc.set_threshold(young, middle, old)

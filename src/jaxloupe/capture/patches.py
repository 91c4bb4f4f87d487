"""Replacing attributes for as long as some thread needs them replaced, whenever Ctrl-C strikes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

from jaxloupe.core.functions import frames_from

T = TypeVar("T")

Patch = tuple[Any, str, Any]
"""A class or an object, the name of an attribute, and its replacement."""

_ABSENT = object()


class Patches:
    """Applied by each thread that needs them, and undone by the last. Every step can be taken twice."""

    def __init__(self, missing: Callable[[], Iterable[Patch]]) -> None:
        self._missing = missing
        self._lock = threading.RLock()
        # A count would stay wrong after an interrupt. A frame shows whether it is still running.
        self._users: set[FrameType] = set()
        self._applied: list[tuple[Patch, Any]] = []

    def around(self, job: Callable[[], T]) -> T:
        try:
            try:
                self._enter(sys._getframe())
                return job()
            finally:
                self._leave(sys._getframe())
        except KeyboardInterrupt:
            self._leave(sys._getframe())
            raise

    def _enter(self, user: FrameType) -> None:
        with self._lock:
            self._users.add(user)
            for owner, name, replacement in self._missing():
                self._applied.append(((owner, name, replacement), vars(owner).get(name, _ABSENT)))
                _set(owner, name, replacement)

    def _leave(self, user: FrameType) -> None:
        with self._lock:
            self._users.discard(user)
            if self._users:
                self._users &= {frame for top in sys._current_frames().values() for frame in frames_from(top)}
            while self._applied and not self._users:
                (owner, name, replacement), original = self._applied[-1]
                if vars(owner).get(name) is replacement:
                    _set(owner, name, original)
                self._applied.pop()


def _set(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    elif isinstance(owner, type):
        type.__setattr__(owner, name, value)  # Equinox's metaclass would refuse.
    else:
        setattr(owner, name, value)

"""Noticing what a call does to the user's own objects, and undoing it."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe.call.holders import MISSING, ArrayContents, Contents, Holder, holders_in_code, holders_of
from jaxloupe.call.reach import ARRAYS, Part, code_parts, data_and_code_parts, data_parts, hidden_parts, reachable
from jaxloupe.core.origin import Path

MAX_CAPTURED_OBJECTS = 20_000
"""A trace watches this many of the objects that the function reaches by name, nearest first."""
MAX_SAVED_BYTES = 2**26
"""NumPy arrays are copied up to this total. In a real run, further arguments are read-only, so that a write fails."""

_CachedFunction = type(functools.cache(abs))


class WatchedHolder(NamedTuple):
    path: Path
    holder: Holder
    contents: Contents
    is_argument: bool
    """Whether the arguments lead to it. Otherwise the function reaches it by name, as a global or in a closure."""


class Mutation(NamedTuple):
    watched: WatchedHolder
    """What was there before."""
    contents: Contents
    keys: Sequence[Hashable]

    def parts(self) -> list[Part]:
        """Returns the new values. One that was deleted is `MISSING`."""
        path_of = functools.partial(self.watched.holder.path_of, self.watched.path)
        return [Part(path_of(key), self.contents.get(key, MISSING)) for key in self.keys]


def changes_in(watched_holders: Iterable[WatchedHolder]) -> list[Mutation]:
    changes = []
    for watched in watched_holders:
        contents = watched.holder.read()
        keys = watched.holder.changed_keys(watched.contents, contents)
        if keys:
            changes.append(Mutation(watched, contents, keys))
    return changes


class Snapshot:
    """The state of all that a call can reach. As a context, it puts that state back on leaving.

    The arguments are always put back. What the function reaches by name is put back only if the call stored an array
    there, so that a counter or a log still shows that the function ran. It is then put back whole, since a cache is
    often several variables that must agree.
    """

    def __init__(self, arguments: Iterable[Part], *, really_runs: bool, ignoring: Iterable[Any] = ()) -> None:
        """`really_runs` is false for a trace, which changes no ref. `ignoring` are arrays that the call never sees."""
        self.seen: dict[int, Any] = {id(value): value for value in ignoring}
        self.watched: list[WatchedHolder] = []
        self._really_runs = really_runs
        self._saved_bytes = 0
        self._too_large: list[np.ndarray] = []
        self._caches: list[tuple[Any, int]] = []

        given = list(reachable(arguments, data_parts, self.seen))
        for part in given:
            self._watch(part, is_argument=True)
        code = (inner for part in given if not isinstance(part.value, ARRAYS) for inner in code_parts(part))
        captured = reachable(code, data_and_code_parts, self.seen)
        for part in itertools.islice(captured, None if really_runs else MAX_CAPTURED_OBJECTS):
            self._watch(part, is_argument=False)

    def _watch(self, part: Part, is_argument: bool) -> None:
        path, value = part
        cls = type(value)
        if issubclass(cls, ARRAYS):
            if self._must_save(value, is_argument):
                holder = ArrayContents(value)
                self.watched.append(WatchedHolder(path, holder, holder.read(), is_argument))
            return
        if cls is _CachedFunction:
            self._caches.append((value, value.cache_info().misses))
        self.watched += [WatchedHolder(path, holder, holder.read(), is_argument) for holder in holders_of(value)]
        self.watched += [WatchedHolder(path, holder, holder.read(), False) for holder in holders_in_code(value)]

    def _must_save(self, array: Any, is_argument: bool) -> bool:
        if type(array) is jax.Ref:
            return self._really_runs
        if not (isinstance(array, np.ndarray) and array.flags.writeable):
            return False
        if self._saved_bytes + array.nbytes > MAX_SAVED_BYTES:
            if is_argument and self._really_runs:
                self._too_large.append(array)
            return False
        self._saved_bytes += array.nbytes
        return True

    def changes(self) -> list[Mutation]:
        """Returns what leaving the context would undo."""
        changes = changes_in(self.watched)
        if any(self._involves_arrays(change) for change in changes if not change.watched.is_argument):
            return changes
        return [change for change in changes if change.watched.is_argument]

    def _involves_arrays(self, change: Mutation) -> bool:
        _, holder, before, _ = change.watched
        has_only_grown = isinstance(holder.owner, list) and not any(key in before for key in change.keys)
        if has_only_grown or not self._really_runs:  # A log may keep real arrays, as from a callback.
            return any(self.tracers_in(change.parts()))
        old = [Part((), before.get(key)) for key in change.keys]
        return any(isinstance(part.value, ARRAYS) for part in reachable([*old, *change.parts()], data_parts))

    def new_objects(self, roots: Iterable[Part]) -> Iterator[Part]:
        """Yields the roots and all that they hold, without looking into objects that were there before the call."""
        return reachable(roots, self._parts_if_new)

    def tracers_in(self, roots: Iterable[Part]) -> Iterator[Part]:
        return (part for part in self.new_objects(roots) if isinstance(part.value, jax.core.Tracer))

    def _parts_if_new(self, part: Part) -> Iterable[Part]:
        return () if id(part.value) in self.seen else hidden_parts(part)

    def __enter__(self) -> Snapshot:
        for array in self._too_large:
            array.flags.writeable = False
        return self

    def __exit__(self, *exception: object) -> None:
        # A view can be made writable only after its base.
        for array in sorted(self._too_large, key=lambda array: isinstance(array.base, np.ndarray)):
            array.flags.writeable = True
        for change in self.changes():
            change.watched.holder.write(change.watched.contents)
        for cached, misses in self._caches:
            has_grown = cached.cache_info().misses != misses
            if has_grown and any(self.tracers_in(Part((), entry) for entry in gc.get_referents(cached))):
                cached.cache_clear()

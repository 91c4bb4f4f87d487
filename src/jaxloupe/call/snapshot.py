"""Noticing what a call does to the user's own objects, and undoing it."""

from __future__ import annotations

import collections
import functools
import itertools
import types
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe import frameworks
from jaxloupe.call.holders import MISSING, ArrayContents, Contents, Holder, holders_in_code, holders_of
from jaxloupe.call.reach import (
    ARRAYS,
    Part,
    PartsOf,
    code_parts,
    data_and_code_parts,
    data_parts,
    hidden_parts,
    reachable,
    referents,
)
from jaxloupe.core.origin import Path
from jaxloupe.frameworks import is_leaf, nnx

MAX_CAPTURED_OBJECTS = 20_000
"""A trace watches this many of the objects that the function reaches by name, nearest first."""
MAX_RECORDS = 2_000
"""A longer container outside the pytree arguments is a dataset, of which only JAX arrays and models are watched."""
MAX_SAVED_BYTES = 2**26
"""NumPy arrays are copied up to this total. In a real run, further arguments are read-only, so that a write fails."""

_CachedFunction = type(functools.cache(abs))


class WatchedHolder(NamedTuple):
    """A holder, and what it held when the watch began."""

    path: Path
    holder: Holder
    contents: Contents
    is_argument: bool
    """Whether the arguments lead to it. Otherwise the function reaches it by name, as a global or in a closure."""


class Mutation(NamedTuple):
    """A change to one holder, from the contents in `watched` to those in `after`."""

    watched: WatchedHolder
    after: Contents
    keys: Sequence[Hashable]
    """The keys that were set or deleted."""

    def parts(self) -> list[Part]:
        """Returns the new values. One that was deleted is `MISSING`."""
        path_of = functools.partial(self.watched.holder.path_of, self.watched.path)
        return [Part(path_of(key), self.after.get(key, MISSING)) for key in self.keys]


def changes_in(watched_holders: Iterable[WatchedHolder]) -> list[Mutation]:
    changes = []
    for watched in watched_holders:
        contents = watched.holder.read()
        keys = watched.holder.changed_keys(watched.contents, contents)
        if keys:
            changes.append(Mutation(watched, contents, keys))
    return changes


def _is_plain_object(value: Any) -> bool:
    return is_leaf(value) and not isinstance(value, ARRAYS)


def _pytree_data_parts(part: Part) -> Iterable[Part]:
    return () if is_leaf(part.value) else data_parts(part)


def without_records(parts_of: PartsOf, part: Part) -> Iterable[Part]:
    """Returns `parts_of(part)`, without the records of a dataset, which would take long to walk."""
    container = part.value
    if not isinstance(container, list | tuple | dict | collections.deque) or len(container) <= MAX_RECORDS:
        return parts_of(part)
    wanted = (jax.Array, jax.Ref, *frameworks.module_types(), *nnx.node_types())
    classes = set(map(type, container.values() if isinstance(container, dict) else container))
    classes = {cls for cls in classes if issubclass(cls, wanted)}
    return [inner for inner in parts_of(part) if type(inner.value) in classes] if classes else ()


class Snapshot:
    """The state of all that a call can reach. As a context, it puts that state back on leaving.

    The arguments are always put back. What the function reaches by name is put back whole or not at all, since a cache
    is often several variables that must agree. It is left if only lists have grown, or if a trace has changed no array,
    so that a log still shows that the function ran.
    """

    def __init__(self, arguments: Iterable[Part], *, really_runs: bool, ignoring: Iterable[Any] = ()) -> None:
        """`really_runs` is false for a trace, which changes no ref. `ignoring` are arrays that the call never sees."""
        self.seen: dict[int, Any] = {id(value): value for value in ignoring}
        self.watched: list[WatchedHolder] = []
        self._really_runs = really_runs
        self._saved_bytes = 0
        self._too_large: list[np.ndarray] = []
        self._caches: list[tuple[Any, int]] = []
        self._generators: list[Part] = []

        given = list(reachable(arguments, _pytree_data_parts, self.seen))
        inside_objects = (inner for part in given if _is_plain_object(part.value) for inner in data_parts(part))
        given += reachable(inside_objects, functools.partial(without_records, data_parts), self.seen)
        for part in given:
            self._watch(part, is_argument=True)
        code = (inner for part in given if not isinstance(part.value, ARRAYS) for inner in code_parts(part))
        captured = reachable(code, functools.partial(without_records, data_and_code_parts), self.seen)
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
        if cls is types.GeneratorType and not self._holds_tracer(value):
            self._generators.append(part)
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
        if any(self._must_be_undone(change) for change in changes if not change.watched.is_argument):
            return changes
        return [change for change in changes if change.watched.is_argument]

    def _must_be_undone(self, change: Mutation) -> bool:
        _, holder, before, _ = change.watched
        has_only_grown = isinstance(holder.owner, list) and not any(key in before for key in change.keys)
        if has_only_grown:  # A log may keep real arrays, as from a callback.
            return any(self.tracers_in(change.parts()))
        if self._really_runs:  # The next run must start from the same state, even if that is only a seed.
            return True
        old = [Part((), before.get(key)) for key in change.keys]
        values = itertools.chain(reachable(old, data_parts), self.new_objects(change.parts()))
        return any(isinstance(part.value, ARRAYS) for part in values)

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
            if cached.cache_info().misses != misses and self._holds_tracer(cached):
                cached.cache_clear()
        for generator in self._generators:
            if self._holds_tracer(generator.value):
                warnings.warn(
                    f"Tracing has left a tracer in the generator {generator.name}, which cannot be put back. Make it"
                    " anew before you use it again, and pass the function a value from it instead.",
                    stacklevel=2,
                )

    def _holds_tracer(self, opaque: Any) -> bool:
        return any(self.tracers_in(Part((), inner) for inner in referents(opaque)))

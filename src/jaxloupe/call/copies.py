"""The arguments rebuilt around other arrays, and the way from each copy back to the user's own object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jaxloupe.call.holders import Contents, Holder, holders_of
from jaxloupe.call.reach import ATOMS, Part, pytree_children
from jaxloupe.call.resolving import Static
from jaxloupe.call.snapshot import Mutation, WatchedHolder, changes_in
from jaxloupe.frameworks import nnx


class Copies:
    """Watches the copies of some arguments, so that what a call does to them can be done to the originals."""

    def __init__(self, originals: Sequence[Part], copies: Sequence[Any]) -> None:
        self.originals: dict[int, Any] = {}
        """By the id of the copy, for arrays and containers alike."""
        self._copies: list[Any] = []
        self._watched: list[WatchedHolder] = []
        self._original_holders: dict[Holder, Holder] = {}

        pending = list(zip(originals, copies, strict=True))
        for original, copy in pending:  # It grows by their parts.
            is_shared = original.value is copy or type(copy) in ATOMS or type(original.value) is Static
            if not is_shared and id(copy) not in self.originals:
                self.originals[id(copy)] = original.value
                self._copies.append(copy)  # It stays alive, so that no other object gets its id.
                pending += self._paired_parts(original, copy)

    def _paired_parts(self, original: Part, copy: Any) -> Iterator[tuple[Part, Any]]:
        path, value = original
        if type(value) is not type(copy) and not (nnx.is_variable(value) and nnx.is_variable(copy)):
            return
        holders = holders_of(value)
        for holder, copy_holder in zip(holders, holders_of(copy), strict=True):
            contents, copied = holder.read(), copy_holder.read()
            if isinstance(value, dict) and list(contents) != list(copied) and contents.keys() == copied.keys():
                # JAX has sorted the keys, and the function may loop over them.
                copied = {key: copied[key] for key in contents}
                copy_holder.write(copied)
            self._watched.append(WatchedHolder(path, copy_holder, copied, is_argument=True))
            self._original_holders[copy_holder] = holder
            for key, item in contents.items():
                if copied.get(key, item) is not item:
                    yield Part(holder.path_of(path, key), item), copied[key]
        if not holders:
            for (step, child), (_, copied_child) in zip(pytree_children(value), pytree_children(copy), strict=False):
                yield Part((*path, step), child), copied_child

    def changes(self) -> list[Mutation]:
        """Returns what has happened to the copies, as changes that are yet to be made to the originals."""
        return [self._for_original(change) for change in changes_in(self._watched)]

    def _for_original(self, change: Mutation) -> Mutation:
        holder = self._original_holders[change.watched.holder]
        before = holder.read()
        after: Contents = dict(before)
        for key in change.keys:
            if key in change.contents:
                after[key] = change.contents[key]
            else:
                after.pop(key, None)
        return Mutation(WatchedHolder(change.watched.path, holder, before, is_argument=True), after, change.keys)

"""Spreading a jit's `in_shardings` or `out_shardings`, which are pytree prefixes, over flat leaves."""

from __future__ import annotations

from typing import Any

import jax

from jaxloupe.call.leaves import KeyPath, Leaf
from jaxloupe.frameworks import nnx

Slot = tuple[KeyPath | None, Any]
"""The place of an entry in the prefix, and a sharding that it gives."""


class ShardingPrefix:
    def __init__(self, prefix: Any, option: str) -> None:
        self._option = option
        pairs = jax.tree.leaves_with_path(prefix, is_leaf=lambda entry: entry is None)
        self._entries = dict(pairs)
        self.slots: list[Slot] = []
        """All that `slot_of` can return, in the order of the leaves that they cover."""
        for keys, entry in self._entries.items():
            shardings = dict.fromkeys(entry.shardings) if nnx.is_state_sharding(entry) else [entry]
            self.slots += [(keys, sharding) for sharding in shardings]

    def slot_of(self, leaf: Leaf, outer_keys: KeyPath = ()) -> Slot:
        """Returns the entry that covers a leaf. `outer_keys` lead from the prefix's root to the leaf's tree."""
        keys = (*outer_keys, *leaf.keys)
        for prefix in (keys[:length] for length in range(len(keys) + 1)):
            if prefix in self._entries:
                entry = self._entries[prefix]
                if not nnx.is_state_sharding(entry):
                    return prefix, entry
                if leaf.nnx_entry is not None:
                    return prefix, entry.map_prefix(*leaf.nnx_entry)
        raise ValueError(f"The `{self._option}` of this jitted function has no entry for {leaf.name}.")

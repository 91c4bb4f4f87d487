"""Spreading a jit's `in_shardings` or `out_shardings`, which are pytree prefixes, over flat leaves."""

from __future__ import annotations

from typing import Any

import jax
from jax.tree_util import KeyPath

from jaxloupe._compat import frameworks
from jaxloupe.tracing.leaves import Leaf


class ShardingPrefix:
    def __init__(self, prefix: Any, option: str) -> None:
        self._option = option
        pairs = jax.tree.leaves_with_path(prefix, is_leaf=lambda entry: entry is None)
        self._entries = dict(pairs)
        spread = (e.shardings if frameworks.is_state_sharding(e) else [e] for e in self._entries.values())
        self.choices: list[Any] = list(dict.fromkeys(sharding for group in spread for sharding in group))
        """The distinct shardings that `of` can return."""

    def of(self, leaf: Leaf, outer_keys: KeyPath = ()) -> Any:
        keys = (*outer_keys, *leaf.keys)
        for length in range(len(keys) + 1):
            if keys[:length] in self._entries:
                entry = self._entries[keys[:length]]
                if not frameworks.is_state_sharding(entry):
                    return entry
                if leaf.nnx_entry is not None:
                    return entry.map_prefix(*leaf.nnx_entry)
        raise ValueError(f"The `{self._option}` of this jitted function has no entry for {leaf.name}.")

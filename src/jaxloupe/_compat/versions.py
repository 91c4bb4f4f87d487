"""Names and parameters that JAX versions spell differently, although they mean the same."""

from __future__ import annotations

from typing import Any

import jax
import jax.extend.core

public_core: Any = jax.extend.core if jax.__version_info__ >= (0, 10) else jax.core
"""The public home of `DebugInfo`, `new_jaxpr_eqn` and `no_effects`, which JAX 0.10 moved."""

_DEFAULTS = {
    ("random_bits", "num_streams"): 1,
    ("sharding_constraint", "unconstrained_dims"): frozenset(),
}


def is_new_default(op: str, key: str, value: Any) -> bool:
    """Returns whether a parameter only states what the versions of JAX that lack it do anyway."""
    return (op, key) in _DEFAULTS and value == _DEFAULTS[op, key]


def builtin_name(value: Any) -> str | None:
    """Returns the name of one of JAX's built-in random generators, and None for any other value.

    The name is the same in every version, while the generator's functions move between modules.
    """
    if type(value).__name__ != "PRNGImpl":
        return None
    functions = (value.seed, value.split, value.random_bits, value.fold_in)
    is_builtin = all(getattr(fun, "__module__", "").startswith("jax._src.") for fun in functions)
    return value.name if is_builtin else None

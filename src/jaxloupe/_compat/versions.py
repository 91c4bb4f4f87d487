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
    """Whether it says what a version without this parameter does anyway."""
    return (op, key) in _DEFAULTS and value == _DEFAULTS[op, key]


def builtin_name(value: Any) -> str | None:
    """Of one of JAX's own random generators, whose functions move between its modules."""
    if type(value).__name__ != "PRNGImpl":
        return None
    functions = (value.seed, value.split, value.random_bits, value.fold_in)
    return value.name if all(getattr(fun, "__module__", "").startswith("jax._src.") for fun in functions) else None

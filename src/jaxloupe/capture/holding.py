"""Which leaves of the arguments are traced, and which are held fixed."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax
import numpy as np

from jaxloupe.capture.call import Call
from jaxloupe.capture.leaves import Leaf
from jaxloupe.pytree.leaves import is_array

PYTHON_NUMBERS = (bool, int, float, complex)


class _Hold(enum.IntEnum):
    """The first attempt in which a leaf is held."""

    ALWAYS = 0
    WITH_INTS = 1
    WITH_FLOATS = 2
    NEVER = 3


def is_traceable(value: object) -> bool:
    # JAX refuses a masked or a record array in its own words, which is better than holding it fixed.
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    if is_array(value) or isinstance(value, jax.core.Tracer):
        return True
    if isinstance(value, enum.Enum) or type(value) in PYTHON_NUMBERS:
        return False
    try:
        jax.typeof(value)  # Refs, tokens and types that users have registered.
    except (TypeError, ValueError):
        return False
    return True


def attempts(call: Call, leaves: Sequence[Leaf]) -> list[list[bool]]:
    """For each attempt that differs from the one before: which leaves are traced."""
    holds = [_hold(call, leaf) for leaf in leaves]
    levels = sorted({_Hold.ALWAYS, *holds} - {_Hold.NEVER})
    return [[hold > level for hold in holds] for level in levels]


def _hold(call: Call, leaf: Leaf) -> _Hold:
    value = leaf.value
    python_number = type(value) in PYTHON_NUMBERS
    if not python_number and not is_traceable(value):
        return _Hold.ALWAYS
    if leaf.nnx_entry is not None or not (python_number or isinstance(value, np.generic)):
        return _Hold.NEVER
    if python_number:
        if call.jit is None:
            if type(value) is bool or "equinox" in leaf.inside or call.arguments[leaf.tree].bound:
                return _Hold.ALWAYS
        elif call.jit.library == "equinox":
            return _Hold.ALWAYS
        elif "equinox" in leaf.inside:
            return _Hold.WITH_INTS
    return _Hold.WITH_INTS if isinstance(value, int | np.integer | np.bool_) else _Hold.WITH_FLOATS

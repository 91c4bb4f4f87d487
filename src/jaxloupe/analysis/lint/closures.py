"""The arrays that a function can reach without its arguments, under the names that its code has for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxloupe.call.reach import Part, data_and_code_parts, reachable

_MAX_OBJECTS = 20_000


def reachable_arrays(roots: Iterable[tuple[str, object]]) -> list[tuple[str, Any]]:
    """Returns the concrete arrays with their names, nearest first."""
    parts = reachable((Part((name,), value) for name, value in roots), data_and_code_parts)
    return [(part.name, part.value) for part in itertools.islice(parts, _MAX_OBJECTS) if _is_concrete(part.value)]


def _is_concrete(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)

"""The values of a captured array as text."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxloupe._compat import arrays, jaxprs
from jaxloupe.capture.constants import array_digest

_MAX_WRITTEN = 32


def values_text(value: Any) -> str:
    """Nested lists, with each number in its own precision. Empty if it is large, or is no array of numbers."""
    is_plain = _is_at_hand(value) and isinstance(value.dtype, np.dtype) and value.dtype != jax.dtypes.float0
    return _nested(np.asarray(value)) if is_plain and 0 < value.size <= _MAX_WRITTEN else ""


def values_or_digest(value: Any, traced_digest: str | None) -> str:
    """`traced_digest` is that of an array which may have been written to since the trace."""
    value = jaxprs.data_of(value)
    value = value[...] if isinstance(value, jax.Ref) and not isinstance(value, jax.core.Tracer) else value
    if not _is_at_hand(value):
        return "unknown"
    value = arrays.without_keys(value)
    digest = array_digest(value)
    return (traced_digest in (None, digest) and values_text(value)) or f"#{(traced_digest or digest)[:16]}"


def _is_at_hand(value: Any) -> bool:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.is_deleted() and value.is_fully_addressable
    return isinstance(value, np.ndarray | np.generic)


def _nested(array: Any) -> str:
    return f"[{', '.join(map(_nested, array))}]" if array.ndim else str(array[()])

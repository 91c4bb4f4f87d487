"""The values of a captured array as text."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxloupe._compat import arrays, jaxprs
from jaxloupe.capture.constants import array_digest

_MAX_ELEMENTS = 32


def values_text(value: Any) -> str:
    """Returns a small array of numbers as nested lists, each in its own precision, and otherwise an empty string."""
    has_numbers = _is_readable(value) and isinstance(value.dtype, np.dtype) and value.dtype != jax.dtypes.float0
    if has_numbers and 0 < value.size <= _MAX_ELEMENTS:
        return _nested_lists(np.asarray(value))
    return ""


def values_or_digest(value: Any, traced_digest: str | None) -> str:
    """Returns the values of a small constant, and a digest of any other.

    `traced_digest` was taken during the trace, if the array is mutable. If the array has changed since, its values
    are no longer the program's, so that digest is shown instead.
    """
    value = jaxprs.data_of(value)
    if isinstance(value, jax.Ref) and not isinstance(value, jax.core.Tracer):
        value = value[...]
    if not _is_readable(value):
        return "unknown"
    value = arrays.without_keys(value)
    digest = array_digest(value)
    if traced_digest is not None and traced_digest != digest:
        return f"#{traced_digest[:16]}"
    return values_text(value) or f"#{digest[:16]}"


def _is_readable(value: Any) -> bool:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.is_deleted() and value.is_fully_addressable
    return isinstance(value, np.ndarray | np.generic)


def _nested_lists(array: Any) -> str:
    return f"[{', '.join(map(_nested_lists, array))}]" if array.ndim else str(array[()])

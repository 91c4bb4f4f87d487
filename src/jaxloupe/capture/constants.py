"""The values of captured arrays, as they were when the function was traced."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from jaxloupe._compat import jaxprs


def array_digest(array: Any) -> str:
    data = np.asarray(array)
    digest = hashlib.sha256(f"{data.dtype}{data.shape}".encode())
    digest.update(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digests_of_writable_constants(jaxpr: jaxprs.AnyJaxpr) -> dict[int, str]:
    """By id. JAX keeps only a view of a NumPy array, and its owner may write to it before the next trace."""
    constants = (constant for body in jaxprs.nested(jaxpr) for constant in body.constants)
    held = {id(constant): jaxprs.data_of(constant) for constant in constants}
    return {
        key: array_digest(data) for key, data in held.items() if isinstance(data, np.ndarray) and data.flags.writeable
    }

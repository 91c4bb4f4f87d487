"""The adapter for NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxloupe.backend.adapters.base import Framework, HostArray


class NumPy(Framework):
    name = package = "numpy"

    def owns(self, leaf: object) -> bool:
        return isinstance(leaf, (np.ndarray, np.generic)) and not isinstance(leaf, (str, bytes))

    def dtype_of(self, array: Any) -> np.dtype:
        return array.dtype

    def cast(self, array: Any, dtype: np.dtype) -> Any:
        return array.astype(dtype, copy=False)

    def to_host(self, array: Any) -> HostArray:
        if np.ma.isMaskedArray(array):
            raise TypeError("a masked array would lose its mask. Use its `filled` method.")
        return np.asarray(array)

    def from_host(self, array: HostArray) -> Any:
        return array

"""Scalar constants, and the casts that make no difference to them."""

from __future__ import annotations

import cmath
import functools
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxloupe.analysis.diff.terms import Constant, Value

# NumPy and XLA may disagree on these casts. They go by NumPy's kinds of dtype, where `V` is bfloat16 and its kin.
_UNSAFE_TARGET_KINDS = {"f": "iu", "V": "iu", "c": "iufVb"}


def scalar_constant(value: Any, dtype: Any) -> Constant:
    with np.errstate(over="ignore"):
        scalar = np.asarray(value).astype(dtype)
    return Constant(f"{_dtype_name(dtype)}{scalar.tobytes().hex()}", str(scalar[()]), scalar, True)


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out in Python each time.


def folded_cast(eqn: JaxprEqn, operand: Value) -> Value | None:
    """Returns the result of a `convert_element_type` that needs no term, and otherwise None.

    JAX casts a Python number where it is written, but emits a cast if the number first crosses a `jit` boundary.
    """
    before = getattr(eqn.invars[0].aval, "dtype", None)
    after = getattr(eqn.outvars[0].aval, "dtype", None)
    if eqn.params.get("sharding") is not None or not isinstance(after, np.dtype):
        return None
    if before == after:
        return operand
    if type(operand) is not Constant or not operand.is_scalar or not isinstance(before, np.dtype):
        return None
    if after.kind in _UNSAFE_TARGET_KINDS.get(before.kind, ""):
        return None
    return scalar_constant(operand.value, after)


def is_same_number_recast(old: Constant, new: Constant) -> bool:
    """Tells whether two constants are one number in two dtypes, as when what it is combined with has been cast."""
    if not (old.is_scalar and new.is_scalar) or old.value.dtype == new.value.dtype:
        return False
    bfloat16_precision = 2**-7
    return old.value == new.value or cmath.isclose(complex(old.value), complex(new.value), rel_tol=bfloat16_precision)

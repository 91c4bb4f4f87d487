"""NumPy rules for the operations whose results are bit for bit those of XLA on a CPU, and so need no compile.

These are the moves of elements, and IEEE arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    ordered = x.transpose(np.argsort(broadcast_dimensions).tolist())
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(ordered, new_axes), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _iota(*, dtype: Any, shape: Sequence[int], dimension: int, **_: Any) -> np.ndarray:
    return _broadcast(np.arange(shape[dimension]).astype(dtype), shape=shape, broadcast_dimensions=[dimension])


def _select_n(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    selected = cases[0]
    for number, case in enumerate(cases[1:], 1):
        selected = np.where(which >= number, case, selected)
    return selected


def _reshape(x: np.ndarray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> np.ndarray:
    return (x.transpose(dimensions) if dimensions else x).reshape(new_sizes)


MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["copy", "name", "pvary", "stop_gradient"], lambda x, **_: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
"""They copy elements from places that do not depend on the values."""
_CHOICES: dict[str, Callable[..., Any]] = {"iota": _iota, "select_n": _select_n}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "convert_element_type": lambda x: x,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}
_POWERS: dict[int, Callable[..., Any]] = {1: lambda x: x, 2: np.square}
_FLOATS = frozenset(jnp.dtype(name) for name in ("bfloat16", "float16", "float32", "float64"))


def rounds_nothing(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in MOVES or eqn.primitive.name in _CHOICES


def has_rule(eqn: JaxprEqn) -> bool:
    return rounds_nothing(eqn) or eqn.primitive.name in (*_ARITHMETIC, "integer_pow")


def run(eqn: JaxprEqn, operands: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Returns the equation's results, or None if NumPy's might differ from XLA's."""
    name = eqn.primitive.name
    rule = MOVES.get(name) or _CHOICES.get(name)
    if rule is not None:
        results = rule(*operands, **eqn.params)
        return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))

    rule = _POWERS.get(eqn.params["y"]) if name == "integer_pow" else _ARITHMETIC.get(name)
    if rule is None:
        return None
    result_dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    if not _rounds_like_xla(eqn, [x.dtype for x in operands], result_dtype):
        return None
    with np.errstate(all="ignore"):
        # On a CPU, XLA computes in single precision too, and then rounds to half.
        widened = [x.astype(np.float32) if x.dtype in _FLOATS and x.itemsize < 4 else x for x in operands]
        result = np.asarray(rule(*widened))
        if any(map(_has_subnormals, [*widened, result])):
            return None  # XLA flushes them to zero.
        return [result.astype(result_dtype, copy=False)]


def _rounds_like_xla(eqn: JaxprEqn, operand_dtypes: Sequence[np.dtype], result_dtype: np.dtype) -> bool:
    if not all(dtype in _FLOATS or dtype.kind in "biu" for dtype in (*operand_dtypes, result_dtype)):
        return False
    operand_dtype = operand_dtypes[0]
    if eqn.primitive.name == "convert_element_type":
        # XLA saturates a float that is out of an integer's range, and has its own ways down from 64 bits or to 16.
        if result_dtype not in _FLOATS:
            return operand_dtype not in _FLOATS
        return operand_dtype.itemsize <= 4 and (result_dtype.itemsize >= 4 or operand_dtype.kind not in "iu")
    if eqn.primitive.name == "div":
        # Some versions of XLA multiply by the reciprocal of what they have to broadcast.
        is_broadcast = eqn.invars[1].aval.shape != eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
        return result_dtype in _FLOATS and result_dtype.itemsize >= 4 and not is_broadcast
    return result_dtype in (operand_dtype, np.dtype(bool))


def _has_subnormals(x: np.ndarray) -> bool:
    if x.dtype.kind != "f":
        return False
    tiny = np.finfo(x.dtype).tiny
    # For speed, a broadcast axis is read only once, and the rest in chunks that fit the cache.
    unbroadcast = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
    for chunk in np.nditer(unbroadcast, ["buffered", "external_loop", "zerosize_ok"], buffersize=2**15):
        is_small = np.abs(chunk) < tiny
        if is_small.any() and (is_small & (np.asarray(chunk) != 0)).any():
            return True
    return False

"""What NumPy does bit for bit as XLA does on a CPU, and so needs no compile: moves and IEEE arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    ordered = x.transpose(np.argsort(broadcast_dimensions).tolist())
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(ordered, new_axes), shape)


def _sliced(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _iota(*, dtype: Any, shape: Sequence[int], dimension: int, **_: Any) -> np.ndarray:
    return _broadcast(np.arange(shape[dimension]).astype(dtype), shape=shape, broadcast_dimensions=[dimension])


def _selected(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda found, i: np.where(which >= i, cases[i], found), range(1, len(cases)), cases[0])


MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["copy", "name", "pvary", "stop_gradient"], lambda x, **_: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": lambda x, *, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _sliced,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
"""Each element of the result is one of an operand, whatever the values."""
_CHOICES: dict[str, Callable[..., Any]] = {"iota": _iota, "select_n": _selected}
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


def on_host(eqn: JaxprEqn, operands: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """None if NumPy's result might not be XLA's."""
    name = eqn.primitive.name
    if rule := MOVES.get(name) or _CHOICES.get(name):
        found = rule(*operands, **eqn.params)
        return list(map(np.asarray, found if eqn.primitive.multiple_results else [found]))
    rule = _POWERS.get(eqn.params["y"]) if name == "integer_pow" else _ARITHMETIC.get(name)
    if rule is None or not _is_exact(eqn, [x.dtype for x in operands], dtype := eqn.outvars[0].aval.dtype):  # type: ignore[attr-defined]
        return None
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float32) if x.dtype in _FLOATS and x.itemsize < 4 else x for x in operands]
        result = np.asarray(rule(*wide))
        return None if any(map(_has_subnormals, [*wide, result])) else [result.astype(dtype, copy=False)]


def _is_exact(eqn: JaxprEqn, given: Sequence[np.dtype], made: np.dtype) -> bool:
    if not all(own in _FLOATS or own.kind in "biu" for own in (*given, made)):
        return False
    if eqn.primitive.name == "convert_element_type":
        # XLA saturates a float that is out of an integer's range, and has its own ways down from 64 bits or to 16.
        if made not in _FLOATS:
            return given[0] not in _FLOATS
        return given[0].itemsize <= 4 and (made.itemsize >= 4 or given[0].kind not in "iu")
    if eqn.primitive.name == "div":
        # Some versions of XLA multiply by the reciprocal of what they have to broadcast.
        is_broadcast = eqn.invars[1].aval.shape != eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
        return made in _FLOATS and made.itemsize >= 4 and not is_broadcast
    return made in (given[0], np.dtype(bool))


def _has_subnormals(x: np.ndarray) -> bool:
    """XLA takes them for zero."""
    if x.dtype.kind != "f":
        return False
    tiny = np.finfo(x.dtype).tiny
    # In pieces that fit the cache, and with what was broadcast read once.
    distinct = x[(*(slice(None if stride else 1) for stride in x.strides), ...)]
    for piece in np.nditer(distinct, ["buffered", "external_loop", "zerosize_ok"], buffersize=2**15):
        if (small := np.abs(piece) < tiny).any() and (small & (np.asarray(piece) != 0)).any():
            return True
    return False

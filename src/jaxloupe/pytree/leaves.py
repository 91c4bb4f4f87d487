"""Tells array data, Python numbers and other leaves apart, and compares and describes them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxloupe._compat import arrays
from jaxloupe.frameworks import nnx

_MAX_DESCRIPTION = 80


class LeafType(NamedTuple):
    """The shape and dtype that JAX gives to a leaf."""

    shape: tuple[int, ...]
    dtype: Any
    weak: bool


class LeafError(Exception):
    """Something is wrong with the leaves at one path. The caller that knows the path turns it into a ValueError.

    `{0}` and `{1}` in the message stand for `members`, which the user may know by other numbers.
    """

    def __init__(self, message: str, *members: int) -> None:
        self.message, self.members = message, members

    def text(self, numbers: Sequence[int]) -> str:
        """Returns the message, in which the member at position `i` is called `numbers[i]`."""
        text = self.message
        for index, member in enumerate(self.members):
            text = text.replace(f"{{{index}}}", f"member {numbers[member]}")
        return text


def is_number(leaf: object) -> bool:
    """Returns whether a leaf is a Python bool, int, float or complex."""
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic | enum.Enum)


def is_array(leaf: object) -> bool:
    """Returns whether a leaf is a JAX array, a `ShapeDtypeStruct`, or NumPy data that JAX can take."""
    if isinstance(leaf, np.ndarray | np.generic):
        # A masked array would lose its mask. The gradient of an integer is a record with no data.
        is_plain = leaf.dtype.names is None or leaf.dtype == jax.dtypes.float0
        return is_plain and leaf.dtype.kind not in "OSUMmT" and not np.ma.isMaskedArray(leaf)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_data(leaf: object) -> bool:
    """Returns whether a leaf can be stacked."""
    return is_array(leaf) or is_number(leaf)


def refuse_foreign_array(leaf: Any) -> None:
    """Raises for an array that JAX cannot take, which would otherwise be passed along unstacked as a function is.

    NumPy arrays of strings or objects are allowed, since they serve as labels.
    """
    if np.ma.isMaskedArray(leaf):
        what, remedy = "a masked array", "Hold `array.data` and `np.ma.getmaskarray(array)` as two leaves"
    elif isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUT":
        what, remedy = f"an array of {describe(leaf.dtype)}", "Hold its numbers as plain arrays"
    elif isinstance(leaf, jax.Ref):
        what, remedy = "a Ref", "Read it first, with `ref[...]`"
    elif nnx.is_hijax(leaf):
        what, remedy = "a Variable with hijax=True", "Make plain Variables with `nnx.with_vars(model, hijax=False)`"
    elif isinstance(leaf, np.ndarray | np.generic):
        return
    elif hasattr(type(leaf), "__array__") or hasattr(type(leaf), "toarray"):
        what, remedy = f"a {type(leaf).__name__}", "Make a NumPy or JAX array of it first"
    else:
        return
    raise LeafError(f"it is {what}, which cannot become a JAX array as it is. {remedy}.")


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def type_of(leaf: Any) -> LeafType:
    if isinstance(leaf, np.ndarray | np.generic):
        return LeafType(leaf.shape, _canonical(leaf.dtype), getattr(leaf, "weak_type", False))
    if is_number(leaf):
        # JAX has subclasses of Python's numbers that carry a dtype.
        python_type = next(t for t in (bool, int, float, complex) if isinstance(leaf, t))
        return LeafType((), _canonical(getattr(leaf, "dtype", np.dtype(python_type))), python_type is not bool)
    return LeafType(leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))


def _canonical(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def check_fits(leaf: Any, dtype: Any, member: int | None = None) -> None:
    """Raises if an integer would overflow on becoming `dtype`. Abstract arrays have no values to check."""
    if not jnp.issubdtype(dtype, jnp.integer) or isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return
    limits = jnp.iinfo(dtype)
    if isinstance(leaf, int):
        extremes = [leaf]
    elif jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.size and leaf.dtype != dtype:
        leaf_limits = jnp.iinfo(leaf.dtype)
        if limits.min <= leaf_limits.min and leaf_limits.max <= limits.max:
            return
        with arrays.outside_any_trace():
            extremes = [int(leaf.min()), int(leaf.max())]
    else:
        return

    for value in extremes:
        if limits.min <= value <= limits.max:
            continue
        problem = f"holds {describe(value)}, which does not fit in {np.dtype(dtype)}"
        if limits.bits == 32 and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            problem += ' while x64 is off. Turn it on with jax.config.update("jax_enable_x64", True)'
        if member is None:
            raise LeafError(f"it {problem}.")
        raise LeafError(f"{{0}} {problem}.", member)


def as_jax(leaf: Any) -> Any:
    """Returns a leaf as a JAX array. NumPy data is copied, so that a later write cannot change the result."""
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return leaf
    _, dtype, weak = type_of(leaf)
    check_fits(leaf, dtype)
    with np.errstate(over="ignore"):
        return arrays.from_host([np.array(leaf, dtype, order="C")], weak, None, copy=False)[0]


def same(left: Any, right: Any) -> bool:
    """Returns whether two values are interchangeable. It never raises, whatever their `==` does."""
    if left is right:
        return True
    if is_number(left) and is_number(right):
        # Unlike ==, this tells 0.0 from -0.0, and finds one NaN like another.
        return type(left) is type(right) and (left == right if isinstance(left, int) else repr(left) == repr(right))
    if isinstance(left, functools.partial) and type(left) is type(right):
        return same((left.func, left.args, left.keywords), (right.func, right.args, right.keywords))
    if type(left) in (tuple, list) and type(left) is type(right):
        return len(left) == len(right) and all(map(same, left, right))
    if type(left) is dict and type(right) is dict:
        return left.keys() == right.keys() and all(same(value, right[key]) for key, value in left.items())
    try:
        if is_number(left) != is_number(right) and (is_array(left) or is_array(right)):
            return False
        if hasattr(left, "shape") or hasattr(right, "shape"):
            if np.ma.isMaskedArray(left) or np.ma.isMaskedArray(right):
                return same(left.tolist(), right.tolist())
            return bool(np.shape(left) == np.shape(right) and np.all(left == right))
        return bool(left == right)
    except Exception:
        return False


def describe(value: Any) -> str:
    """Returns a description of a value that is short enough for an error message."""
    if is_array(value):
        text = f"{value.dtype}[{','.join(map(str, value.shape))}]"
    elif callable(value) and hasattr(value, "__name__") and not isinstance(value, type):
        text = value.__name__
    elif isinstance(value, int) and value.bit_length() > 200:
        text = f"an integer of {value.bit_length()} bits"
    else:
        text = " ".join(repr(value).split("\n"))
    return shortened(text)


def shortened(text: str, limit: int = _MAX_DESCRIPTION) -> str:
    """Returns `text`, with its middle cut out if it is longer than `limit`."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def leaf_paths(tree: PyTree) -> list[str]:
    return [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree)]

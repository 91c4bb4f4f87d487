"""`tree_diff`, which is also where the other functions get their account of a mismatch."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxloupe._compat import arrays, frameworks
from jaxloupe.pytree.leaves import describe, is_array, is_data, is_key, is_number, same, shortened, type_of
from jaxloupe.table import Table

Kind = Literal["structure", "static", "shape", "dtype", "weak_type", "value"]
_ALL_KINDS: tuple[Kind, ...] = ("structure", "static", "shape", "dtype", "weak_type", "value")
_MISSING = "missing"


@dataclasses.dataclass(frozen=True)
class Difference:
    path: str
    kind: Kind
    left: str
    right: str


def tree_diff(a: PyTree, b: PyTree) -> Table[Difference]:
    """Where two pytrees differ, in the order of their leaves. Empty, and so false, if they do not.

    Each row has a `path`, a `kind`, and as text what `a` (`left`) and `b` (`right`) have there. The kinds are
    `"structure"`, `"static"` (a static field), `"shape"`, `"dtype"`, `"weak_type"` and `"value"`. Values are
    compared exactly, with NaN equal to NaN; those of tracers and `ShapeDtypeStruct`s are not compared.

    Examples:
        >>> jl.tree_diff({"w": jnp.ones(3), "act": "relu"}, {"w": jnp.ones(4), "act": "gelu"})
        path     kind   left    right
        ['act']  value  'relu'  'gelu'
        ['w']    shape  (3,)    (4,)
    """
    return Table(Difference, differences(a, b))


def differences(a: Any, b: Any, kinds: Collection[Kind] = _ALL_KINDS, path: str = "") -> Iterator[Difference]:
    """Lazily. Leaves' values, which are dear to compare, are read only if `kinds` asks for them."""
    return (found for found in _walk(a, b, path, "value" in kinds) if found.kind in kinds)


def _is_leaf(node: object) -> bool:
    return jax.tree_util.all_leaves([node])


def _walk(a: Any, b: Any, path: str, values: bool) -> Iterator[Difference]:
    if _is_leaf(a) and _is_leaf(b):
        yield from _leaf_differences(a, b, path, values)
        return
    if type(a) is not type(b):
        yield _contrast(path, "structure", a, b)
        return
    (left, left_aux), (right, right_aux) = _one_level(a), _one_level(b)
    if left.keys() == right.keys():
        if not _aux_equal(left_aux, right_aux):
            yield from _static_differences(a, b, path, left.keys(), (left_aux, right_aux))
    elif isinstance(a, list | tuple):
        yield Difference(path, "structure", _outline(a), _outline(b))
        left = {key: child for key, child in left.items() if key in right}
        right = {key: right[key] for key in left}
    for key in {**left, **right}:
        if key in left and key in right:
            yield from _walk(left[key], right[key], path + key, values)
        else:
            yield Difference(path + key, "structure", _child_outline(a, left, key), _child_outline(b, right, key))


def _aux_equal(left: object, right: object) -> bool:
    """As JAX compares them, except that static arrays do not make it raise."""
    try:
        return bool(left == right)
    except Exception:
        return same(left, right)


def _one_level(node: object) -> tuple[dict[str, Any], Any]:
    children, aux = jax.tree_util.flatten_one_level_with_keys(node)
    return {str(key): child for key, child in children}, aux


def _child_outline(node: object, children: dict[str, Any], key: str) -> str:
    if key in children:
        return _outline(children[key])
    # NNX keeps an attribute static until it is given an array.
    attributes = frameworks.static_attributes(node)
    return _outline(attributes[key[1:]]) if key[1:] in attributes else _MISSING


def _static_differences(
    a: object, b: object, path: str, children: Collection[str], aux: tuple[Any, Any]
) -> Iterator[Difference]:
    left, right = frameworks.static_attributes(a), frameworks.static_attributes(b)
    found = []
    for name in {**left, **right}:
        if f".{name}" in children:
            continue
        if name not in left or name not in right:
            sides = (describe(side[name]) if name in side else _MISSING for side in (left, right))
            found.append(Difference(f"{path}.{name}", "static", *sides))
        elif not _aux_equal(left[name], right[name]):
            found.append(_contrast(f"{path}.{name}", "static", left[name], right[name]))
    # Without keys, a node's children cannot be told from its static attributes.
    has_keys = not any(key.startswith("[<flat index") for key in children)
    yield from found if found and has_keys else [_contrast(path, "static", *aux)]


def _outline(node: Any) -> str:
    if node is None or _is_leaf(node):
        return describe(node)
    name = type(node).__name__
    return f"{name} of {len(node)}" if type(node) in (list, tuple, dict) else name


def _contrast(path: str, kind: Kind, a: Any, b: Any) -> Difference:
    """Takes care that two different things do not read alike."""
    show = _outline if kind == "structure" else describe
    left, right = show(a), show(b)
    if left == right and kind != "structure":
        left, right = _around_first_difference(repr(a), repr(b))
    if left == right:
        right = f"another {right}"
    return Difference(path, kind, left, right)


def _around_first_difference(left: str, right: str) -> tuple[str, str]:
    if " at 0x" in left:  # Addresses would not help anybody to tell two lambdas apart.
        return (shortened(left.partition(" at 0x")[0] + ">"),) * 2
    first = next((i for i, (x, y) in enumerate(zip(left, right, strict=False)) if x != y), 0)
    start = max(0, first - 20)
    lead = "..." if start else ""
    return lead + shortened(left[start:], 60), lead + shortened(right[start:], 60)


def _leaf_differences(a: Any, b: Any, path: str, values: bool) -> Iterator[Difference]:
    if not (is_data(a) and is_data(b)):
        if values and (is_data(a) or is_data(b) or not same(a, b)):
            yield _contrast(path, "value", a, b)
        return
    left, right = type_of(a), type_of(b)
    if left.shape != right.shape:
        yield Difference(path, "shape", str(left.shape), str(right.shape))
    # Two NumPy arrays can differ in precision where JAX would narrow both.
    dtypes = (a.dtype, b.dtype) if is_array(a) and is_array(b) else (left.dtype, right.dtype)
    if dtypes[0] != dtypes[1]:
        yield Difference(path, "dtype", *map(str, dtypes))
    if left.weak != right.weak:
        yield Difference(path, "weak_type", *("weak" if side.weak else "strong" for side in (left, right)))
    abstract = any(isinstance(side, jax.core.Tracer | jax.ShapeDtypeStruct) for side in (a, b))
    if values and not abstract and a is not b and left.shape == right.shape:
        with arrays.outside_any_trace():
            texts = _unequal_values(a, b)
        if texts:
            yield Difference(path, "value", *texts)


def _unequal_values(a: Any, b: Any) -> tuple[str, ...]:
    """The first element that differs, on each side."""
    if is_number(a) and is_number(b):
        return (describe(a), describe(b)) if a != b and (a == a or b == b) else ()
    dtypes = {type_of(a).dtype, type_of(b).dtype}
    if not all(isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0 for dtype in dtypes):
        if len(dtypes) > 1 or not is_key(a):
            return ()
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    # An array spread over processes cannot be fetched. Others are, so that their placements need not match.
    is_local = all(getattr(side, "is_fully_addressable", True) for side in (a, b))
    a, b = (_comparable(side, np if is_local else jnp) for side in (a, b))
    unequal = (a != b) & ((a == a) | (b == b))
    count = int(unequal.sum())
    if not count:
        return ()
    index = tuple(map(int, np.unravel_index(int(unequal.argmax()), unequal.shape)))
    where = f" at {list(index)}" * bool(index) + f" and {count - 1:,} more" * (count > 1)
    return f"{a[index]!s}{where}", f"{b[index]!s}{where}"


def _comparable(leaf: Any, library: Any) -> Any:
    if is_number(leaf) and not isinstance(leaf, int):
        return library.asarray(leaf, type_of(leaf).dtype)
    array = library.asarray(leaf)
    # NumPy cannot compare bfloat16 and its kin with every other dtype.
    return array.astype("float32") if array.dtype.kind == "V" else array

"""The parameters of an equation that tell a reader something, as short text that JAX versions agree on."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_BOOKKEEPING = frozenset(
    # The result's type says these already.
    "dtype index_dtype input_dtype new_dtype new_sizes out_dtype preferred_element_type shape weak_type sizes "
    "slice_sizes result_avals out_avals "
    # The boxes and edges show these.
    "body_nconsts cond_nconsts const_lengths ft_in ft_out linear name num_carry num_consts num_res update_consts "
    # These steer JAX's own machinery.
    "_split_transpose branches_platforms check_vma copy_semantics ctx_mesh donated_invars has_placeholders "
    "in_layouts in_shardings indices_are_sorted inline is_stable keep_unused np_printoptions out_layouts "
    "out_shardings prevent_cse symbolic_zeros unique_indices".split()
)
_ONE_IS_DEFAULT = frozenset(
    "base_dilation batch_group_count feature_group_count lhs_dilation num_keys rhs_dilation strides unroll "
    "window_dilation window_strides".split()
)


def attributes_of(op: str, params: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Returns the name and text of each parameter that is worth showing."""
    attributes: list[tuple[str, str]] = []
    for key in sorted(params):
        value = params[key]
        if key in _BOOKKEEPING or _is_default(key, value):
            continue
        if key == "dimension_numbers":
            attributes += _dimension_numbers(op, value)
            continue
        text = callable_name(value) if key == "callback" else _text(value)
        if text is not None:
            attributes.append((key, text))
    return tuple(attributes)


def description_of(op: str, key: str, value: Any) -> str:
    """Returns a short text for the value of one parameter, or an empty string if it has none."""
    attributes = attributes_of(op, {key: value})
    return " ".join(text if name == key else f"{name}={text}" for name, text in attributes)


def _is_default(key: str, value: Any) -> bool:
    if value is None or value is False or (isinstance(value, tuple | list | frozenset) and not value):
        return True
    if key in _ONE_IS_DEFAULT:
        items = value if isinstance(value, tuple) else (value,)
        return all(item == 1 for item in items)
    return key == "padding" and isinstance(value, tuple) and all(pair == (0, 0) for pair in value)


def _dimension_numbers(op: str, numbers: Any) -> Iterator[tuple[str, str]]:
    if op == "dot_general":
        for key, (left, right) in zip(("contract", "batch"), numbers, strict=True):
            if len(left):
                yield key, f"{_axes(left)}x{_axes(right)}"
    elif op == "conv_general_dilated":
        lhs, rhs, result = numbers
        yield "layout", f"{_layout(lhs, 'NC')},{_layout(rhs, 'OI')}->{_layout(result, 'NC')}"
    else:
        for key in getattr(numbers, "_fields", ()):
            value = getattr(numbers, key)
            text = None if _is_default(key, value) else _text(value)
            if text:
                yield key, text


def _axes(axes: Any) -> str:
    return _in_brackets([str(axis) for axis in axes])


def _in_brackets(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({','.join(items)})"


def _layout(spec: tuple[int, ...], letters: str) -> str:
    """Spells the layout of a convolution's array: (0, 3, 1, 2) is `N01C`, for batch, two spatial axes and channels."""
    names = [*letters, *map(str, range(len(spec) - 2))]
    return "".join(name for _, name in sorted(zip(spec, names, strict=True)))


def callable_name(value: Any) -> str:
    """Returns the name of the user's function inside a callback or a `functools.partial`."""
    for field in ("callback_func", "func"):
        value = getattr(value, field, value)
    return str(getattr(value, "__name__", type(value).__name__))


def _text(value: Any) -> str | None:
    """Returns a value as short text, or None for an object whose text is long or differs between processes."""
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, str):
        return value if value.isidentifier() else repr(value)
    if value is None or isinstance(value, int | float | complex | np.generic | np.dtype):
        return str(value)
    if isinstance(value, jax.sharding.NamedSharding):
        return _text(value.spec) if any(value.spec) else None
    if isinstance(value, jax.sharding.PartitionSpec):
        return f"P{_text(tuple(value))}"
    if isinstance(value, tuple | list | frozenset):
        items = [_text(item) for item in value]
        texts = [item for item in items if item is not None]
        if len(texts) == len(items):
            return _in_brackets(sorted(texts) if isinstance(value, frozenset) else texts)
    return None

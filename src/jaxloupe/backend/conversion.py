"""Converts arrays from one framework to another."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxloupe.backend.adapters import JAX, NUMPY, TORCH, framework_named, framework_of, owner_of
from jaxloupe.backend.adapters.base import Framework, HostArray
from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.backend.protection import is_write_protected
from jaxloupe.backend.trees import with_named_tuples
from jaxloupe.core.functions import frames_from
from jaxloupe.pytree.host import ALIGNMENT, aligned_empty
from jaxloupe.pytree.leaves import LeafError, check_fits

_shared_read_only = weakref.WeakValueDictionary[int, HostArray]()
"""The read-only NumPy arrays whose memory JAX or TensorFlow now shares. Neither remembers that it is read-only."""


def convert(tree: PyTree, framework: str, *, share: bool = False) -> PyTree:
    """Converts each array of a pytree to `"jax"`, `"numpy"`, `"torch"` (or `"pytorch"`) or `"tensorflow"`.

    Other leaves, and arrays that belong to that framework already, stay as they are. Gradients do not flow through a
    conversion; they do through `make_agnostic`.

    Args:
        tree: Any pytree.
        framework: The framework to convert to.
        share: If false, the result has its own memory, so no later write can change a JAX array. If true it uses the
            same memory, and a write to either changes both. A read-only NumPy array is not shared with PyTorch.

    Raises:
        ValueError: An integer does not fit while JAX's x64 is off, or the memory cannot be shared.
        TypeError: The framework has no such kind of array.

    Warns:
        UserWarning: JAX narrows float64 or complex128.

    Examples:
        >>> jl.backend.convert({"w": jnp.arange(3), "name": "a"}, "numpy")
        {'name': 'a', 'w': array([0, 1, 2], dtype=int32)}
    """
    target = framework_named(framework)
    target.module  # noqa: B018  It raises if the framework is missing.
    return converted(tree, target, share=share)


@outside_torch_compile
def converted(tree: PyTree, target: Framework, *, share: bool = False, warn: bool = True) -> PyTree:
    narrowed: list[str] = []

    def convert_leaf(keys: Any, leaf: Any) -> Any:
        source = owner_of(leaf)
        if source is None and isinstance(leaf, tuple):
            named_tuple = with_named_tuples(leaf)
            if type(named_tuple) is not type(leaf):
                return converted(named_tuple, target, share=share, warn=warn)
        if source is None or source is target:
            return leaf
        name = jax.tree_util.keystr(keys) if keys else "the array"
        try:
            result = _converted_array(leaf, source, target, share)
        except (LeafError, TypeError) as error:
            error_class = ValueError if isinstance(error, LeafError) else TypeError
            raise error_class(f"Cannot convert {name} to {target.name}: {getattr(error, 'message', error)}") from None
        before, after = source.dtype_of(leaf), target.dtype_of(result)
        if before.itemsize > after.itemsize and jnp.issubdtype(after, jnp.inexact):
            narrowed.append(f"{name} from {before} to {after}")
        return result

    result = convert_leaf((), tree) if owner_of(tree) else jax.tree.map_with_path(convert_leaf, tree)
    if narrowed and warn:
        others = f", and {len(narrowed) - 1:,} more" if len(narrowed) > 1 else ""
        message = f'JAX narrows {narrowed[0]}{others}. Cast it first, or set jax.config.update("jax_enable_x64", True).'
        warnings.warn(message, stacklevel=_user_stacklevel())
    return result


def _user_stacklevel() -> int:
    for level, frame in enumerate(frames_from(sys._getframe(1)), 1):
        if not frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
            return level
    return 1


def _converted_array(array: Any, source: Framework, target: Framework, share: bool) -> Any:
    result = None
    if source.is_on_accelerator(array) and target.stored_dtype(source.dtype_of(array)) == source.dtype_of(array):
        result = target.from_accelerator(source.exported(array, copy=not share))
    if result is None:
        result = _convert_through_host(array, source, target, share)
    # A NumPy scalar cannot be written to, and an empty array has nothing to share.
    has_memory = share and not isinstance(array, np.generic) and 0 not in array.shape
    if has_memory and source.address(array) != target.address(result):
        raise LeafError(
            f"its memory cannot be shared. That takes one device that both can use and, for JAX and TensorFlow, a"
            f" contiguous array that starts at a multiple of {ALIGNMENT} bytes. Leave out share=True to copy it."
        )
    return result


def _convert_through_host(array: Any, source: Framework, target: Framework, share: bool) -> Any:
    host = source.to_host(array)
    is_extended_number = host.dtype.kind == "V" and jnp.issubdtype(host.dtype, jnp.number)  # Such as bfloat16.
    if host.dtype.kind not in "biufc" and not is_extended_number:
        raise TypeError(f"it has the dtype {host.dtype}, which is not a number's.")
    dtype = target.stored_dtype(host.dtype if host.dtype.isnative else host.dtype.newbyteorder("="))
    if dtype != host.dtype:
        if share:
            raise LeafError(f"its memory cannot be shared, since {host.dtype} has to become {dtype}.")
        check_fits(host, dtype)
    return _share_memory(host, source, target) if share else target.from_host(_aligned_copy(host, dtype))


def _share_memory(host: HostArray, source: Framework, target: Framework) -> Any:
    """Returns an array of `target` on the same memory. Read-only memory stays so, through any number of frameworks."""
    if not host.size:
        return target.from_host(host)
    if source is NUMPY:
        is_read_only = not host.flags.writeable
    else:
        is_read_only = any(np.may_share_memory(host, reference()) for reference in _shared_read_only.valuerefs())
    if target.has_only_writable_arrays:
        result = target.from_host(host)
        # `jax.device_put` borrows a mapped file too.
        if is_read_only or (source is not NUMPY and is_write_protected(cast(int, target.address(result)))):
            raise LeafError(
                f"its memory cannot be shared, since it is read-only and {target.name} would let it be written to."
                " Leave out share=True to copy it."
            )
        return result
    if is_read_only:
        host = host.view()
        host.flags.writeable = False
        _shared_read_only[id(host)] = host
    return target.from_host(host)


def _aligned_copy(array: HostArray, dtype: np.dtype) -> HostArray:
    copy = aligned_empty(array.shape, dtype)
    with np.errstate(over="ignore"):
        np.copyto(copy, array, "unsafe")
    return copy


def like(tree: PyTree, framework: Framework, style: Any, *, warn: bool = False) -> PyTree:
    """Returns the tree converted to `framework`, and on the device of the array `style`."""
    tree = converted(tree, framework, warn=warn)
    device = None if style is None else framework.device_of(style)
    if device is None:
        return tree
    return jax.tree.map(lambda leaf: framework.moved(leaf, device) if framework.owns(leaf) else leaf, tree)


def detect_framework(x: PyTree) -> str:
    """Returns `"numpy"`, `"jax"`, `"pytorch"` or `"tensorflow"`. In a pytree, NumPy goes with any other framework.

    Raises:
        TypeError: It holds no array, or arrays of two frameworks besides NumPy.
    """
    framework = framework_of(x)
    if framework is None:
        raise TypeError(f"A {type(x).__name__} that holds no arrays belongs to no framework.")
    return framework.name


def is_jax_array(x: Any) -> bool:
    """Returns whether `x` is a JAX array or a tracer."""
    return JAX.owns(x)


def is_torch_tensor(x: Any) -> bool:
    """Returns whether `x` is a PyTorch tensor, without importing PyTorch."""
    return TORCH.owns(x)


def to_numpy(x: PyTree, source_framework: str | None = None) -> PyTree:
    """Returns `convert(x, "numpy")`. Each array tells its own framework, so `source_framework` can be left out."""
    if source_framework is not None:
        framework_named(source_framework)
    return converted(x, NUMPY)


@outside_torch_compile
def from_numpy(x: PyTree, target_framework: str, style: Any = None) -> PyTree:
    """Returns `convert(x, target_framework)`.

    If `style` is an array of that framework, the results go to its device, and floating ones take its floating dtype.
    """
    target = framework_named(target_framework)
    if style is None:
        return convert(x, target_framework)
    if not target.owns(style):
        raise TypeError(f"style must be a {target.name} array, whose dtype and device to take, not {style!r}.")
    dtype = target.dtype_of(style)
    if not jnp.issubdtype(dtype, jnp.floating):
        return like(x, target, style, warn=True)

    def cast_if_floating(leaf: Any) -> Any:
        owner = owner_of(leaf)
        return owner.cast(leaf, dtype) if owner and jnp.issubdtype(owner.dtype_of(leaf), jnp.floating) else leaf

    return like(jax.tree.map(cast_if_floating, x), target, style, warn=True)


def to_numpy_recursive(x: PyTree, source_framework: str | None = None) -> PyTree:
    """Does the same as `to_numpy`, which takes pytrees too."""
    return to_numpy(x, source_framework)


def from_numpy_recursive(x: PyTree, target_framework: str, style: Any = None) -> PyTree:
    """Does the same as `from_numpy`, which takes pytrees too."""
    return from_numpy(x, target_framework, style)

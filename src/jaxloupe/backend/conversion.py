"""Arrays from one framework to another."""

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
from jaxloupe.pytree.host import ALIGNMENT, empty
from jaxloupe.pytree.leaves import LeafError, check_fits

_read_only_loans = weakref.WeakValueDictionary[int, HostArray]()
"""JAX and TensorFlow never write to these, but they forget that nobody else may. Each lives while it is borrowed."""


def convert(tree: PyTree, framework: str, *, share: bool = False) -> PyTree:
    """Each array of a pytree as one of `"jax"`, `"numpy"`, `"torch"` (or `"pytorch"`) or `"tensorflow"`.

    Other leaves, and arrays that belong to that framework already, stay as they are. Gradients do not flow through a
    conversion; they do through `make_agnostic`.

    Args:
        tree: Any pytree.
        framework: Where to.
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

    def one(keys: Any, leaf: Any) -> Any:
        source = owner_of(leaf)
        if source is None and isinstance(leaf, tuple) and type(opened := with_named_tuples(leaf)) is not type(leaf):
            return converted(opened, target, share=share, warn=warn)
        if source is None or source is target:
            return leaf
        name = jax.tree_util.keystr(keys) if keys else "the array"
        try:
            result = _converted_array(leaf, source, target, share)
        except (LeafError, TypeError) as error:
            kind = ValueError if isinstance(error, LeafError) else TypeError
            raise kind(f"Cannot convert {name} to {target.name}: {getattr(error, 'message', error)}") from None
        before, after = source.dtype_of(leaf), target.dtype_of(result)
        if before.itemsize > after.itemsize and jnp.issubdtype(after, jnp.inexact):
            narrowed.append(f"{name} from {before} to {after}")
        return result

    result = one((), tree) if owner_of(tree) else jax.tree.map_with_path(one, tree)
    if narrowed and warn:
        others = f", and {len(narrowed) - 1:,} more" * (len(narrowed) > 1)
        message = f'JAX narrows {narrowed[0]}{others}. Cast it first, or set jax.config.update("jax_enable_x64", True).'
        warnings.warn(message, stacklevel=_callers_level())
    return result


def _callers_level() -> int:
    files = enumerate((frame.f_code.co_filename for frame in frames_from(sys._getframe(1))), 1)
    return next((level for level, file in files if not file.startswith(os.path.dirname(__file__))), 1)


def _converted_array(array: Any, source: Framework, target: Framework, share: bool) -> Any:
    result = None
    if source.is_on_accelerator(array) and target.stored_dtype(source.dtype_of(array)) == source.dtype_of(array):
        result = target.from_accelerator(source.exported(array, copy=not share))
    if result is None:
        host = source.to_host(array)
        if host.dtype.kind not in "biufc" and not (host.dtype.kind == "V" and jnp.issubdtype(host.dtype, jnp.number)):
            raise TypeError(f"it has the dtype {host.dtype}, which is not a number's.")
        dtype = target.stored_dtype(host.dtype if host.dtype.isnative else host.dtype.newbyteorder("="))
        if dtype != host.dtype:
            if share:
                raise LeafError(f"its memory cannot be shared, since {host.dtype} has to become {dtype}.")
            check_fits(host, dtype)
        result = _shared(host, source, target) if share else target.from_host(_aligned_copy(host, dtype))
    # A NumPy scalar cannot be written to, and an empty array has nothing to share.
    has_memory = share and not isinstance(array, np.generic) and 0 not in array.shape
    if has_memory and source.address(array) != target.address(result):
        raise LeafError(
            f"its memory cannot be shared. That takes one device that both can use and, for JAX and TensorFlow, a"
            f" contiguous array that starts at a multiple of {ALIGNMENT} bytes. Leave out share=True to copy it."
        )
    return result


def _shared(host: HostArray, source: Framework, target: Framework) -> Any:
    """Read-only memory stays so, however many frameworks it passes through."""
    if not host.size:
        return target.from_host(host)
    if source is NUMPY:
        is_read_only = not host.flags.writeable
    else:
        is_read_only = any(np.may_share_memory(host, own()) for own in _read_only_loans.valuerefs())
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
        _read_only_loans[id(host)] = host
    return target.from_host(host)


def _aligned_copy(array: HostArray, dtype: np.dtype) -> HostArray:
    copy = empty(array.shape, dtype)
    with np.errstate(over="ignore"):
        np.copyto(copy, array, "unsafe")
    return copy


def like(tree: PyTree, framework: Framework, style: Any, *, warn: bool = False) -> PyTree:
    """Converted, and on the device of the array `style`."""
    tree, device = converted(tree, framework, warn=warn), None if style is None else framework.device_of(style)
    if device is None:
        return tree
    return jax.tree.map(lambda leaf: framework.moved(leaf, device) if framework.owns(leaf) else leaf, tree)


def detect_framework(x: PyTree) -> str:
    """`"numpy"`, `"jax"`, `"pytorch"` or `"tensorflow"`. In a pytree, NumPy arrays go with any other framework's.

    Raises:
        TypeError: It holds no array, or arrays of two frameworks besides NumPy.
    """
    framework = framework_of(x)
    if framework is None:
        raise TypeError(f"A {type(x).__name__} that holds no arrays belongs to no framework.")
    return framework.name


def is_jax_array(x: Any) -> bool:
    """Whether it is a JAX array or a tracer."""
    return JAX.owns(x)


def is_torch_tensor(x: Any) -> bool:
    """Whether it is a PyTorch tensor. It does not import PyTorch."""
    return TORCH.owns(x)


def to_numpy(x: PyTree, source_framework: str | None = None) -> PyTree:
    """`convert(x, "numpy")`. Each array tells its own framework, so `source_framework` can be left out."""
    if source_framework is not None:
        framework_named(source_framework)
    return converted(x, NUMPY)


@outside_torch_compile
def from_numpy(x: PyTree, target_framework: str, style: Any = None) -> PyTree:
    """`convert(x, target_framework)`.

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

    def styled(leaf: Any) -> Any:
        owner = owner_of(leaf)
        return owner.cast(leaf, dtype) if owner and jnp.issubdtype(owner.dtype_of(leaf), jnp.floating) else leaf

    return like(jax.tree.map(styled, x), target, style, warn=True)


def to_numpy_recursive(x: PyTree, source_framework: str | None = None) -> PyTree:
    """The same as `to_numpy`, which takes pytrees too."""
    return to_numpy(x, source_framework)


def from_numpy_recursive(x: PyTree, target_framework: str, style: Any = None) -> PyTree:
    """The same as `from_numpy`, which takes pytrees too."""
    return from_numpy(x, target_framework, style)

"""Running on a chosen device."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxloupe.backend.adapters import FRAMEWORKS, JAX, NUMPY, owner_of
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.arguments import commit, converted_arguments
from jaxloupe.backend.device_names import DeviceName, parse_device

T = TypeVar("T")


def str_to_jax_device(device: str) -> jax.Device:
    """Returns the JAX device that a string such as `"cpu"`, `"cpu:3"`, `"gpu:0"` or `"tpu"` names, in any case.

    `"cuda"` means `"gpu"`.

    Raises:
        ValueError: The string is malformed, or JAX has no such device in this process.

    Examples:
        >>> jl.backend.str_to_jax_device("CPU").platform
        'cpu'
    """
    found = JAX.find_device(parse_device(device))
    if found is None:
        raise _no_such_device(device)
    return found


def _no_such_device(text: str) -> ValueError:
    counts = {
        kind: jax.local_device_count(kind) for kind in ("cpu", "gpu", "tpu") if JAX.find_device(DeviceName(kind, 0))
    }
    return ValueError(f"There is no device {text!r}. JAX has {', '.join(f'{n} {kind}' for kind, n in counts.items())}.")


def _devices_named(text: str) -> dict[Framework, Any]:
    """Returns the device of that name in each imported framework that has it."""
    name = parse_device(text)
    devices = {framework: framework.find_device(name) for framework in FRAMEWORKS if framework.is_imported}
    if not any(devices.values()):
        raise _no_such_device(text)
    if name.kind == "cpu":  # Only JAX divides the CPU, so the others have one for all of its parts.
        for framework in devices:
            devices[framework] = devices[framework] or framework.find_device(DeviceName("cpu", 0))
    return {framework: device for framework, device in devices.items() if device is not None}


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stacks: list[contextlib.ExitStack] = []


_entered = _Entered()


class device:
    """Inside this context, new arrays go to a device, in each imported framework that has it.

    Arrays that exist already stay where they are; `func_on_device` moves them. None changes nothing.

    Raises:
        ValueError: The string is malformed or, on entry, no framework has that device.

    Examples:
        >>> with jl.device("cpu"):
        ...     jnp.ones(1).device.platform
        'cpu'
    """

    def __init__(self, device: str | None) -> None:
        if device is not None:
            parse_device(device)
        self._name = device

    def __enter__(self) -> device:
        with contextlib.ExitStack() as stack:
            devices = {} if self._name is None else _devices_named(self._name)
            for framework, target in devices.items():
                stack.enter_context(framework.placing(target))
            _entered.stacks.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.stacks.pop().close()


_placing = device  # `func_on_device` has an argument of that name.
_NOT_GIVEN: Any = object()


def func_on_device(
    func: Callable[..., T] = _NOT_GIVEN, device: str | None = _NOT_GIVEN, /, *args: Any, **kwargs: Any
) -> T:
    """Calls `func(*args, **kwargs)` inside `device(device)`, with the arrays among the arguments moved there.

    An update that `func` makes to an argument, such as to NNX state, is kept, on the device where that state was.
    NumPy arrays stay NumPy arrays. If `device` is given by position, a `device=` keyword is passed on to `func`.

    Examples:
        >>> jl.backend.func_on_device(jnp.sum, "cpu", jnp.ones(3)).device.platform
        'cpu'
    """
    try:
        func = kwargs.pop("func") if func is _NOT_GIVEN else func
        device = kwargs.pop("device") if device is _NOT_GIVEN else device
    except KeyError as missing:
        raise TypeError(f"func_on_device needs the argument {missing}.") from None
    if device is None:
        return func(*args, **kwargs)
    devices = _devices_named(device)

    def moved(leaf: Any) -> Any:
        owner = owner_of(leaf)
        if owner is None or owner is NUMPY:
            return leaf
        if owner not in devices:
            raise ValueError(f"An argument is a {owner.name} array, and {owner.name} has no device {device!r}.")
        return owner.moved(leaf, devices[owner])

    arguments = converted_arguments([*args, *kwargs.values()], moved)
    try:
        with _placing(device):
            keywords = dict(zip(kwargs, arguments.values[len(args) :], strict=True))
            return func(*arguments.values[: len(args)], **keywords)
    finally:
        commit(arguments, _moved_back)


def _moved_back(new: Any, old: Any) -> Any:
    """Puts a JAX array that the function has stored in an argument where the one that it replaces was."""
    if not all(JAX.owns(array) and not JAX.is_traced(array) for array in (new, old)) or new.shape != old.shape:
        return new
    if old.is_deleted():  # It was donated along with its moved twin, so it was on that device already.
        return new
    if old.committed:
        return jax.device_put(new, old.sharding)
    # Only by way of the host does an array become free again to follow the others in a computation.
    with jax.default_device(old.device):
        if jax.dtypes.issubdtype(new.dtype, jax.dtypes.prng_key):
            words = jax.device_put(np.asarray(jax.random.key_data(new)))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(new))
        return jax.device_put(new.item() if new.weak_type and not new.shape else np.asarray(new))

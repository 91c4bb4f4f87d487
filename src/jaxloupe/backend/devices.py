"""Running on a chosen device."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxloupe.backend.adapters import FRAMEWORKS, JAX, NUMPY, owner_of
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.device_names import DeviceName, parse_device
from jaxloupe.backend.trees import map_arrays

T = TypeVar("T")


def str_to_jax_device(device: str) -> jax.Device:
    """The JAX device that a string such as `"cpu"`, `"cpu:3"`, `"gpu:0"`, `"cuda:1"` or `"tpu"` names, in any case.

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
    """For each imported framework that has it."""
    name, imported = parse_device(text), [framework for framework in FRAMEWORKS if framework.is_imported]
    found = {framework: framework.find_device(name) for framework in imported}
    if not any(found.values()):
        raise _no_such_device(text)
    if name.kind == "cpu":  # Only JAX divides the CPU.
        found = {framework: own or framework.find_device(DeviceName("cpu", 0)) for framework, own in found.items()}
    return {framework: own for framework, own in found.items() if own is not None}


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
            for framework, own in ({} if self._name is None else _devices_named(self._name)).items():
                stack.enter_context(framework.placing(own))
            _entered.stacks.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.stacks.pop().close()


_placing = device
_NOT_GIVEN: Any = object()


def func_on_device(
    func: Callable[..., T] = _NOT_GIVEN, device: str | None = _NOT_GIVEN, /, *args: Any, **kwargs: Any
) -> T:
    """`func(*args, **kwargs)` inside `device(device)`, with the arrays among the arguments moved there.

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

    with _placing(device):
        return func(*map_arrays(moved, args), **dict(zip(kwargs, map_arrays(moved, kwargs.values()), strict=True)))

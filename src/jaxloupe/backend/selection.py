"""`init_device`."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxloupe.backend.adapters import JAX, NUMPY, TENSORFLOW, framework_named
from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.device_names import DeviceName, parse_device
from jaxloupe.backend.gpus import BY_BUS, ORDER, VISIBLE, Gpu, Gpus, find_gpus
from jaxloupe.errors import AlreadyStartedError

_ALL = -1


class _Request(NamedTuple):
    """The parsed `device` argument."""

    size: int
    """The number of GPUs: 0 for the CPU, or `_ALL`."""
    indices: Sequence[int | None] = ()
    """If GPUs were listed, the index of each, or None for the best of the rest."""

    @property
    def named(self) -> list[int]:
        return [index for index in self.indices if index is not None]


class _Choice(NamedTuple):
    """The outcome of a call that hid some GPUs. It is remembered, since the same indices now mean other GPUs."""

    arguments: tuple[_Request, list[int], bool]
    variable: str
    """What the call set `CUDA_VISIBLE_DEVICES` to."""
    tokens: list[str]


_last_choice: _Choice | None = None


def init_device(
    device: str | int | Sequence[int | None] = "auto:1",
    backend: str | None = "auto",
    hide_devices: int | Sequence[int] | None = None,
    hide_others: bool = True,
    allow_preallocate: bool = True,
    verbose: bool = True,
) -> str | list[str]:
    """Chooses NVIDIA GPUs, by index or by free memory. Call it before the framework first uses a device.

    Indices count the GPUs that are visible when it is called. An existing `CUDA_VISIBLE_DEVICES` is never widened.
    Repeating the last call, as when a notebook's cell is run again, gives the same GPUs.

    Args:
        device: `"cpu"`; `"gpu"` or `"auto"` for the GPU with the most free memory; `"auto:N"` for N such GPUs, or all
            if N is -1; an index, as `2` or `"gpu:2"`; or a sequence of indices, in which None is the best of the rest.
        backend: `"jax"`, `"torch"`, `"tensorflow"`, `"numpy"` (which gives `"cpu"`), or None for none in particular.
            `"auto"` follows `KERAS_BACKEND` if that is set, and is JAX otherwise.
        hide_devices: Indices of GPUs to hide, and not to choose.
        hide_others: Whether to hide the GPUs that were not chosen, so that the chosen ones are numbered from 0.
        allow_preallocate: Whether JAX and TensorFlow may take most of a GPU's memory at once.
        verbose: Whether to print the choice.

    Returns:
        The chosen device as the framework will number it, such as `"gpu:0"`, or a list if there are several.
        `"cpu"` if there is no GPU, with a warning if one was asked for by its index, or if the driver is at fault.

    Raises:
        ValueError: The request is malformed, or asks for a GPU that is not there.
        JaxloupeError: The framework has started, so the choice can no longer take effect.
            After either, the environment is as it was.

    Examples:
        >>> jl.init_device("cpu", hide_others=False)
        Using the CPU.
        'cpu'
    """
    global _last_choice
    request, framework = _parse_request(device), _framework(backend)
    hidden = [] if hide_devices is None else _indices(hide_devices, "hide_devices", allow_none=False)
    gpus = Gpus([]) if framework is NUMPY else find_gpus()
    arguments = request, hidden, hide_others
    chosen = _chosen_before(arguments, gpus.visible)
    if chosen:
        shown, changes = gpus.visible, {}
    else:
        chosen = _choose(request, gpus.visible, hidden) if gpus.visible else []
        shown = chosen if hide_others else [gpu for i, gpu in enumerate(gpus.visible) if i not in hidden]
        changes = _visibility_variables(gpus, shown, hide_others, framework)
    if not allow_preallocate:
        changes |= _preallocation_variables(framework)
    if changes and framework is not None and framework.has_started():
        _refuse_late_change(framework, device, chosen)
    expects_gpu = request.named or (request.size and gpus.problem)
    if expects_gpu and not chosen and framework is not NUMPY:
        cause = f" {gpus.problem}." if gpus.problem else ""
        message = f"init_device was asked for {device!r}, but there is no GPU to use.{cause} Using the CPU."
        warnings.warn(message, stacklevel=2)
    os.environ.update(changes)
    if VISIBLE in changes:
        _last_choice = _Choice(arguments, changes[VISIBLE], [gpu.token for gpu in chosen])

    names = [f"gpu:{shown.index(gpu)}" for gpu in chosen]
    if verbose:
        print(f"Using {', '.join(map(_description, names, chosen)) or 'the CPU'}.")
    if not names:
        return "cpu"
    return names[0] if len(names) == 1 else names


def _framework(backend: str | None) -> Framework | None:
    if backend is None:
        return None
    if isinstance(backend, str) and backend.lower() == "auto":
        backend = os.environ.get("KERAS_BACKEND") or "jax"
    return framework_named(backend)


def _parse_request(device: Any) -> _Request:
    if not isinstance(device, str):
        indices = _indices(device, "device", allow_none=True)
        request = _Request(len(indices), indices)
        if not indices or len(set(request.named)) < len(request.named):
            raise ValueError(f"device must list at least one GPU, and none twice, not {device!r}.")
        return request
    kind, number = parse_device(device, allow_auto=True)
    if kind == "tpu":
        raise ValueError(f"init_device chooses among NVIDIA GPUs, so it cannot give {device!r}. Use `device` for that.")
    if kind == "gpu":
        return _Request(1, [number])
    if kind == "cpu":
        return _Request(0)
    return _Request(number or 1)


def _indices(given: Any, name: str, *, allow_none: bool) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]
    for item in items:
        if item is None and allow_none and given is not None:
            continue
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            wanted = "the indices of GPUs or Nones" if allow_none else "the indices of GPUs"
            raise TypeError(f"{name} takes {wanted}, not {given!r}.")
        if item < 0:
            raise ValueError(f"{name} takes indices from 0, not {given!r}.")
    return items


def _choice_in_effect() -> _Choice | None:
    return _last_choice if _last_choice and _last_choice.variable == os.environ.get(VISIBLE) else None


def _chosen_before(arguments: tuple[_Request, list[int], bool], visible: list[Gpu]) -> list[Gpu]:
    """Returns the GPUs of the last call if this one repeats it, and otherwise none."""
    last = _choice_in_effect()
    by_token = {gpu.token: gpu for gpu in visible}
    if last is None or last.arguments != arguments or not all(token in by_token for token in last.tokens):
        return []
    return [by_token[token] for token in last.tokens]


def _choose(request: _Request, visible: list[Gpu], hidden: list[int]) -> list[Gpu]:
    for index in (*request.named, *hidden):
        if index >= len(visible):
            limit = f" under {VISIBLE}={os.environ[VISIBLE]}" if VISIBLE in os.environ else ""
            if _choice_in_effect():
                limit += ", which an earlier init_device set. To choose another, restart Python"
            raise ValueError(f"There is no GPU {index}: the visible ones are numbered 0 to {len(visible) - 1}{limit}.")
    conflicts = set(request.named) & set(hidden)
    if conflicts:
        raise ValueError(f"GPU {min(conflicts)} is both asked for and in hide_devices.")
    free = [gpu for index, gpu in enumerate(visible) if index not in (*hidden, *request.named)]
    wanted = len(free) if request.size == _ALL else request.size - len(request.named)
    if not free and not request.named:
        return []
    if wanted > len(free):
        raise ValueError(f"{request.size} GPUs were asked for, but only {len(free) + len(request.named)} can be used.")
    if wanted < len(free):
        free.sort(key=lambda gpu: 1 if gpu.free_bytes is None else -gpu.free_bytes)
    best = iter(free)
    indices = request.indices or [None] * wanted
    return [next(best) if index is None else visible[index] for index in indices]


def _visibility_variables(
    gpus: Gpus, shown: list[Gpu], hide_others: bool, framework: Framework | None
) -> dict[str, str]:
    """Returns the environment variables to set so that CUDA sees the GPUs of `shown`, in that order."""
    has_started = framework is not None and framework.has_started()
    is_limited = VISIBLE in os.environ
    if shown == gpus.visible:
        is_numbered_as_shown = is_limited or gpus.is_numbered_alike
        if not shown or (has_started and is_numbered_as_shown):
            return {}
        if not hide_others:
            return {} if is_limited else {ORDER: BY_BUS}
    return {VISIBLE: ",".join(gpu.token for gpu in shown)}


def _preallocation_variables(framework: Framework | None) -> dict[str, str]:
    """Returns the environment variables that are still to be set to turn preallocation off."""
    if framework is None:
        wanted = {**JAX.without_preallocation, **TENSORFLOW.without_preallocation}
    else:
        wanted = dict(framework.without_preallocation)
    return {name: value for name, value in wanted.items() if os.environ.get(name) != value}


def _refuse_late_change(framework: Framework, device: object, chosen: list[Gpu]) -> None:
    """Raises for a framework that has started, unless the CPU was chosen and it has no GPU anyway."""
    if chosen or framework.find_device(DeviceName("gpu", 0)) is not None:
        raise AlreadyStartedError(
            f"{framework.name} has already started, so init_device({device!r}) can no longer take effect."
            " Call it before the first array is made. In a notebook, restart the kernel."
        )


def _description(name: str, gpu: Gpu) -> str:
    memory = "free memory unknown" if gpu.free_bytes is None else f"{gpu.free_bytes / 2**30:.1f} GiB free"
    return f"{name} ({gpu.token}, {memory})"

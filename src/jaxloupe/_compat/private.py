"""Looks up private names only when they are needed, so that losing one costs only the feature that needs it."""

from __future__ import annotations

import functools
import importlib
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxloupe.errors import UnsupportedVersionError

P = ParamSpec("P")
T = TypeVar("T")


class _PrivateModule:
    """A proxy for a module, which raises `UnsupportedVersionError` if the module or a name in it is missing."""

    __slots__ = ("__dict__", "_module_name")

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_module_name", name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as doctest look for these on everything.
            raise AttributeError(name)
        try:
            module = importlib.import_module(self._module_name)
            # Hot loops read these names. With the module's own dict, later reads skip this method.
            object.__setattr__(self, "__dict__", vars(module))
            return getattr(module, name)
        except (ImportError, AttributeError) as error:
            raise UnsupportedVersionError(f"{self._module_name}.{name}") from error

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(importlib.import_module(self._module_name), name, value)


def private_module(name: str) -> Any:
    """Returns a proxy that imports the module on first use."""
    return _PrivateModule(name)


def guarded(fun: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that reads private attributes or parameters of JAX's objects.

    If one is missing, the function raises `UnsupportedVersionError`. Errors from the code that it calls pass through.
    """

    @functools.wraps(fun)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return fun(*args, **kwargs)
        except (AttributeError, KeyError, TypeError) as error:
            innermost_frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
            # JAX takes its own frames out of a traceback, and says so in a note or a cause.
            is_filtered = error.__cause__ is not None or hasattr(error, "__notes__")
            if is_filtered or innermost_frame.f_globals is not fun.__globals__:
                raise
            raise UnsupportedVersionError(f"what `{fun.__name__}` reads ({error})") from error

    return call

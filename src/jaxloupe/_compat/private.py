"""Reaching for private names only when they are needed, so that losing one costs only the feature that needs it."""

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
    """From its first use it shares the module's dict, so only a missing name costs a call."""

    __slots__ = ("__dict__", "_module_name")

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_module_name", name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as doctest look for these on everything.
            raise AttributeError(name)
        try:
            module = importlib.import_module(self._module_name)
            object.__setattr__(self, "__dict__", vars(module))
            return getattr(module, name)
        except (ImportError, AttributeError) as error:
            raise UnsupportedVersionError(f"{self._module_name}.{name}") from error

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(importlib.import_module(self._module_name), name, value)


def private_module(name: str) -> Any:
    return _PrivateModule(name)


def guarded(fun: Callable[P, T]) -> Callable[P, T]:
    """For a function that reads private attributes of JAX's objects. Errors from deeper down pass through."""

    @functools.wraps(fun)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return fun(*args, **kwargs)
        except (AttributeError, KeyError, TypeError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            # JAX takes its own frames out of a traceback, and says so in a note or a cause.
            if frame.f_globals is not fun.__globals__ or error.__cause__ or hasattr(error, "__notes__"):
                raise
            raise UnsupportedVersionError(f"what `{fun.__name__}` reads ({error})") from error

    return call

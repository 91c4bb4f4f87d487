"""The name and the line under which a function is listed."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, NamedTuple

from jaxloupe.capture.packages import wrapped_by
from jaxloupe.frameworks import equinox

_MAX_WRAPPERS = 100


class FunctionDefinition(NamedTuple):
    name: str
    code: types.CodeType | None
    wrappers: tuple[object, ...]
    """The code or class of each wrapper around it, which tell `grad(f)` from `f`."""

    @property
    def place(self) -> tuple[str, int] | None:
        return (self.code.co_filename, self.code.co_firstlineno) if self.code else None


def definition_of(fun: Any) -> FunctionDefinition:
    """Returns the definition of the function under all partials, transformations and other wrappers."""
    wrappers: list[object] = []
    owner = None
    for _ in range(_MAX_WRAPPERS):
        inner = _unwrapped_once(fun)
        if inner is fun:
            break
        wrappers.append(fun.__code__ if inspect.isfunction(fun) else type(fun))
        if inspect.ismethod(fun) or equinox.is_bound_method(fun):
            owner = type(fun.__self__)
        fun = inner

    if inspect.isfunction(fun):
        name = f"{owner.__name__}.{fun.__name__}" if owner else fun.__qualname__.rpartition("<locals>.")[2]
        return FunctionDefinition(name, fun.__code__, tuple(wrappers))
    code = getattr(inspect.unwrap(type(fun).__call__), "__code__", None)
    return FunctionDefinition(str(getattr(fun, "__name__", type(fun).__name__)), code, tuple(wrappers))


def _unwrapped_once(fun: Any) -> Any:
    if type(fun) is functools.partial:  # Linen makes a partial of its own function pose as the user's method.
        return vars(fun).get("__wrapped__", fun.func)
    return wrapped_by(fun)

"""The arrays that a function can reach without its arguments, under the names that its code has for them."""

from __future__ import annotations

import inspect
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxloupe import frameworks
from jaxloupe._compat.jits import jit_settings
from jaxloupe.capture.contents import contents_of
from jaxloupe.capture.frames import is_users_class, is_users_module, may_be_users
from jaxloupe.core.functions import closure_of, defaults_of, names_in

_MAX_VISITS = 20_000


def reachable_arrays(roots: Iterable[tuple[str, object]]) -> list[tuple[str, Any]]:
    """Nearest first. It reads stored values only, so no property of the user's runs."""
    found, seen = [], dict[int, object]()
    pending = deque(roots)
    while pending and len(seen) < _MAX_VISITS:
        name, value = pending.popleft()
        if id(value) in seen or isinstance(value, str | bytes | int | float | type | jax.core.Tracer):
            continue
        seen[id(value)] = value
        if isinstance(value, jax.Array | np.ndarray):
            found.append((name, value))
        else:
            pending += itertools.islice(_parts(name, value), _MAX_VISITS)
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if settings := jit_settings(value):
        yield name, settings.fun
    elif partial := frameworks.as_partial(value):
        fun, args, kwargs = partial
        names = fun.__code__.co_varnames[: fun.__code__.co_argcount] if inspect.isfunction(fun) else ()
        yield from ((names[i] if i < len(names) else f"{name}.args[{i}]", arg) for i, arg in enumerate(args))
        yield from (*kwargs.items(), (name, fun))
    elif inspect.isfunction(value):
        yield from _variables(name, value)
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int))
    elif type(value) in (list, tuple):
        yield from ((f"{name}[{i}]", item) for i, item in enumerate(value))
    elif not isinstance(value, types.ModuleType):
        yield from ((name + part.name, part.value) for part in contents_of(value))
        is_own = is_users_class(type(value), may_be_users)
        stored = inspect.getattr_static(value, "__dict__", None) and vars(value)
        for key, item in (stored or {}).items():
            if callable(value) or is_own or isinstance(value, types.SimpleNamespace):
                yield name if key.startswith("_") and callable(item) else f"{name}.{key}", item
        if is_own:
            yield from ((name, method) for method in vars(type(value)).values() if inspect.isfunction(method))


def _variables(name: str, fun: types.FunctionType) -> Iterator[tuple[str, object]]:
    code, closed = fun.__code__, closure_of(fun)
    if not may_be_users(code.co_filename):  # A transformation, such as `grad`.
        yield from ((name, value) for value in closed.values() if callable(value))
        return
    used = names_in(code)
    yield from _read_from(closed.items(), used)
    yield from defaults_of(fun).items()
    yield from _read_from(((variable, fun.__globals__.get(variable)) for variable in used), used)


def _read_from(variables: Iterable[tuple[str, object]], used: list[str]) -> Iterator[tuple[str, object]]:
    for variable, value in variables:
        if not isinstance(value, types.ModuleType):
            yield variable, value
        elif is_users_module(value, may_be_users):
            yield from ((f"{variable}.{key}", vars(value).get(key)) for key in used)

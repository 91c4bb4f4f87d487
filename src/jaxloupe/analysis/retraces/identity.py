"""Whether two objects that a cache tells apart hold the same, as two Optax optimizers do."""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxloupe import frameworks
from jaxloupe.capture.frames import frame_at
from jaxloupe.core.functions import closure_of, defaults_of
from jaxloupe.pytree.leaves import describe, is_array, shortened

Contents = dict[tuple[str, ...], tuple[object, str]]
"""By path: what to compare, and what to print. It keeps nothing alive."""

MAKE_IT_ONCE = "make it once, outside the loop"
_MAX_PARTS = 500
_PLAIN = (
    *(type(None), int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, type, types.ModuleType),
    *(jax.P, jax.sharding.Sharding, jax.sharding.Mesh),
)


def contents(value: object) -> Contents:
    """Its code, and the plain values in its fields and closures, nearest first. Arrays count by their types."""
    found: Contents = {}
    waiting = collections.deque[tuple[tuple[str, ...], Any]]([((), value)])
    seen: dict[int, object] = {}
    while waiting and len(found) < _MAX_PARTS:
        path, part = waiting.popleft()
        if is_array(part) and not isinstance(part, np.generic):
            found[path] = (describe(part),) * 2
            continue
        if isinstance(part, _PLAIN) or _is_plain_collection(part):
            found[path] = repr(part), describe(part)
            continue
        found[path] = _kind(part)
        if id(part) not in seen:
            seen[id(part)] = part
            waiting += (((*path, name), inner) for name, inner in _parts(part))
    return found


def _is_plain_collection(value: Any) -> bool:
    return type(value) in (tuple, set, frozenset) and all(isinstance(part, _PLAIN) for part in value)


def _kind(value: object) -> tuple[object, str]:
    if not inspect.isfunction(value):
        name = getattr(value, "__name__", None) if callable(value) else None
        return (name if isinstance(name, str) else type(value).__name__,) * 2
    code = value.__code__
    place = frame_at(code.co_filename, code.co_firstlineno, "")
    return (code.co_code, code.co_consts, code.co_names), f"{code.co_name} of {place}"


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(value):
        yield from (closure_of(value) | defaults_of(value)).items()
    elif partial := frameworks.as_partial(value):
        fun, args, kwargs = partial
        yield from [("function", fun), *((f"argument {i}", arg) for i, arg in enumerate(args)), *kwargs.items()]
    elif isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or tuple(f"[{i}]" for i in range(min(len(value), _MAX_PARTS)))
        yield from zip(names, value, strict=False)
    elif isinstance(value, dict):
        yield from ((shortened(str(key)), part) for key, part in value.items())
    else:
        hidden = "_" if dataclasses.is_dataclass(value) else "__"  # Linen keeps a serial number in each module.
        yield from ((name, part) for name, part in frameworks.attributes(value).items() if not name.startswith(hidden))


def changes(old: Contents, new: Contents) -> Iterator[tuple[str, str, str]]:
    """The name of each part that differs, and what it was and is."""
    for path, (key, text) in new.items():
        if path in old and old[path][0] != key:
            named = max((i for i, name in enumerate(path) if name[0] != "["), default=0)
            yield "".join(path[named:]), old[path][1], text


def new_object(name: str, old: Contents, new: Contents, advice: str = "") -> str:
    """As `before -> after`. `advice` is for two that hold different things."""
    detail = MAKE_IT_ONCE
    if change := next(changes(old, new), None):
        part, before, after = change
        detail = f"{part or 'it'} was {before} and is {after}" if before != after else "its code differs"
        detail += advice
    elif old.keys() != new.keys() and len(old) < _MAX_PARTS:
        detail = f"it has other parts{advice}"
    return f"{name} -> another {name} (a new object, which is not equal to the old: {detail})"

"""Whether two objects that a cache tells apart hold the same, as two Optax optimizers do."""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe import frameworks
from jaxloupe.analysis.retraces.causes import NewObject, ValueChange
from jaxloupe.call.frames import frame_at
from jaxloupe.core.functions import closure_of, defaults_of
from jaxloupe.core.paths import Path, is_index
from jaxloupe.pytree.leaves import describe, is_array, shortened

_MAX_PARTS = 500
_PLAIN_TYPES = (
    *(type(None), int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, type, types.ModuleType),
    *(jax.P, jax.sharding.Sharding, jax.sharding.Mesh),
)


class PartSummary(NamedTuple):
    key: object
    """What to compare."""
    text: str
    """What to print."""


Contents = dict[Path, PartSummary]
"""The parts of an object by their paths. It keeps none of them alive."""


def contents(value: object) -> Contents:
    """Returns an object's code, and the values in its fields and closures, nearest first. Arrays count by type."""
    summaries: Contents = {}
    pending = collections.deque[tuple[Path, Any]]([((), value)])
    visited: dict[int, object] = {}  # It holds the objects, so that their ids are not used again.
    while pending and len(summaries) < _MAX_PARTS:
        path, part = pending.popleft()
        if is_array(part) and not isinstance(part, np.generic):
            summaries[path] = PartSummary(describe(part), describe(part))
        elif _is_plain(part):
            summaries[path] = PartSummary(repr(part), describe(part))
        else:
            summaries[path] = _summary_without_parts(part)
            if id(part) not in visited:
                visited[id(part)] = part
                pending += [((*path, name), inner) for name, inner in _parts(part)]
    return summaries


def content_changes(old: Contents, new: Contents) -> Iterator[ValueChange]:
    """Yields each part that differs, under its innermost name, such as `b1` or `sizes[0]`."""
    for path, summary in new.items():
        if path in old and old[path].key != summary.key:
            last_name = max((depth for depth, step in enumerate(path) if not is_index(step)), default=0)
            yield ValueChange("".join(path[last_name:]), old[path].text, summary.text)


def new_object(subject: str, name: str, old: Contents, new: Contents) -> NewObject:
    """Returns the cause for an object that has taken the place of another."""
    has_other_parts = old.keys() != new.keys() and len(old) < _MAX_PARTS
    return NewObject(subject, name, next(content_changes(old, new), None), has_other_parts)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, set, frozenset):
        return all(isinstance(part, _PLAIN_TYPES) for part in value)
    return isinstance(value, _PLAIN_TYPES)


def _summary_without_parts(value: object) -> PartSummary:
    if inspect.isfunction(value):
        code = value.__code__
        place = frame_at(code.co_filename, code.co_firstlineno, "")
        return PartSummary((code.co_code, code.co_consts, code.co_names), f"{code.co_name} of {place}")
    name = getattr(value, "__name__", None) if callable(value) else None
    if not isinstance(name, str):
        name = type(value).__name__
    return PartSummary(name, name)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if inspect.isfunction(value):
        return list((closure_of(value) | defaults_of(value)).items())
    partial = frameworks.as_partial(value)
    if partial:
        fun, args, kwargs = partial
        positional = [(f"argument {position}", argument) for position, argument in enumerate(args)]
        return [("function", fun), *positional, *kwargs.items()]
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or [f"[{index}]" for index in range(min(len(value), _MAX_PARTS))]
        return list(zip(names, value, strict=False))
    if isinstance(value, dict):
        return [(shortened(str(key)), part) for key, part in value.items()]
    hidden = "_" if dataclasses.is_dataclass(value) else "__"  # Linen keeps a serial number in each module.
    return [(name, part) for name, part in frameworks.attributes(value).items() if not name.startswith(hidden)]

"""Text for any Python object, such that equal text means equal behaviour and is equal in every process.

An installed library's functions and classes are known by name, and the user's by their code and all that it reads.
What cannot be looked into equals only itself.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import enum
import functools
import hashlib
import inspect
import logging
import os
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe._compat import equations
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe._compat.jits import jit_settings
from jaxloupe.capture.code_reads import Names, Namespace, factories, keyword_places, names_of, passed_on, reads_of
from jaxloupe.capture.constants import array_digest
from jaxloupe.capture.frames import is_users, is_users_class, is_users_module
from jaxloupe.frameworks import equinox

UNSEEN = "?"
"""Ends the text of anything that has a part which could not be looked into."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), range)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_MAX_OBJECTS, _MAX_DEPTH = 200_000, 60
_PROCESS = os.urandom(8).hex()


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def unseen(value: object) -> str:
    """The caller keeps `value` alive, so that its id stays its own."""
    return f"#{_PROCESS}{id(value):x}{UNSEEN}"


class Reading(NamedTuple):
    value: object
    text: str
    names: tuple[Names, ...]
    """Of all that is inside it."""


class ObjectTexts:
    """`packages` are the installed ones that count as the user's."""

    def __init__(
        self, jaxpr_text: Callable[[AnyJaxpr], str] | None, packages: frozenset[str], known: Iterable[Reading] = ()
    ) -> None:
        self._jaxpr_text = jaxpr_text
        self._is_users: Callable[[str], bool] = lambda file: is_users(file, packages)
        self._known = {id(reading.value): reading for reading in known}
        self._names: list[Names] = []
        self._skipped_jaxprs = 0
        self.unseen_values: list[object] = []
        """Known by their ids, so they must live as long as the texts."""
        self._open: dict[int, int] = {}
        self._visits = self._cycles = 0

    def of_parameter(self, value: Any) -> str | None:
        """With the names of the parameters that are passed by keyword. None if it holds a Jaxpr that has no text."""
        self._names, skipped = [], self._skipped_jaxprs
        text, taken = self.of(value), set[tuple[str, str]]()
        while attributes := passed_on(self._names, taken):
            text += "".join(f" {own}" for own in map(self.of, attributes) if not has_unseen(own))
        if skipped != self._skipped_jaxprs:
            return None
        places = keyword_places(list(dict.fromkeys(self._names))) if self._names else ()
        return f"{text} #{digest(repr(places))}" if places else text

    def readings(self) -> list[Reading]:
        return list(self._known.values())

    def of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) in (tuple, list):
            return self._items(value)
        if isinstance(value, np.dtype) or (isinstance(value, np.integer) and not self._open):
            return str(value)
        if isinstance(value, enum.Enum):
            own = self.of(value.value) + self._subclass_part(value, {}) if self._is_users_class(type(value)) else ""
            return f"{type(value).__name__}.{value.name}{own}"
        if id(value) in self._known:
            self._names += self._known[id(value)].names
            return self._known[id(value)].text
        is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
        return self._guarded(value, lambda: self._look_into(value), is_short=is_array)

    def _items(self, items: Any) -> str:
        if type(items) is tuple:
            return f"({','.join(map(self.of, items))})"
        return self._guarded(items, lambda: f"[{','.join(map(self.of, items))}]", is_short=True)

    def _guarded(self, value: object, look: Callable[[], str], *, is_short: bool = False) -> str:
        if id(value) in self._open:
            self._cycles += 1
            return f"^{len(self._open) - self._open[id(value)]}"
        self._visits = self._visits + 1 if self._open else 0
        cycles, skipped, first_name, text = self._cycles, self._skipped_jaxprs, len(self._names), None
        if self._visits < _MAX_OBJECTS and len(self._open) < _MAX_DEPTH:
            self._open[id(value)] = len(self._open)
            with contextlib.suppress(Exception):  # Any object of the user's comes by here.
                text = look()
            del self._open[id(value)]
        if text is None:
            text = unseen(value)
            self.unseen_values.append(value)
        elif not is_short:
            text = f"#{digest(text)}{UNSEEN if has_unseen(text) else ''}"
        self._names[first_name:] = names = tuple(dict.fromkeys(self._names[first_name:]))
        if skipped == self._skipped_jaxprs and (cycles == self._cycles or text.endswith(UNSEEN)):
            self._known[id(value)] = Reading(value, text, names)
        return text

    def _look_into(self, value: Any) -> str:
        if isinstance(value, AnyJaxpr):
            self._skipped_jaxprs += self._jaxpr_text is None
            return self._jaxpr_text(value) if self._jaxpr_text else ""
        if keywords := _keywords_of_call(value):
            self._names.append(Names(keywords=keywords))
        if (other := equations.stand_in(value)) is not value:
            return self.of(other)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value) + self._beyond_items(value)
        if isinstance(value, set | frozenset):
            return f"set{sorted(map(self.of, value))}{self._beyond_items(value)}"
        if isinstance(value, dict | types.MappingProxyType):
            return f"{type(value).__name__}{self.of(tuple(value.items()))}{self._beyond_items(value)}"
        return self._code(value) or self._pickled(value)

    def _is_users_class(self, cls: type) -> bool:
        return is_users_class(cls, self._is_users)

    def _subclass_part(self, value: Any, attributes: dict[str, Any]) -> str:
        """Its methods and attributes count where they are read. Python calls a few without naming them."""
        bases = filter(self._is_users_class, type(value).__mro__[::-1])
        members = {name: own for base in bases for name, own in vars(base).items() if isinstance(own, _METHODS)}
        self._names.append(Names(space=Namespace(f"{id(value)}", members | attributes)))
        return "".join(self.of(members[name]) for name in ("__call__", "__getitem__", "__missing__") if name in members)

    def _beyond_items(self, container: Any) -> str:
        """What a subclass adds to an array, a set or a dict."""
        parts = factories([container]) if isinstance(container, collections.defaultdict) else []
        parts += [container.mask, container.fill_value] if isinstance(container, np.ma.MaskedArray) else []
        if not self._is_users_class(type(container)):
            return "".join(map(self.of, parts))
        attributes = {} if (own := getattr(container, "__dict__", {})) is container else own
        return "".join(map(self.of, parts)) + self._subclass_part(container, attributes)

    def _array(self, array: Any) -> str:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return f"{array.dtype}{array_digest(jax.random.key_data(array))}"
        return self.of(array.tolist()) if array.dtype.hasobject else array_digest(array)

    def _code(self, value: Any) -> str | None:
        if isinstance(value, types.ModuleType | logging.Logger):
            self._names += (
                [Names(space=Namespace(value.__name__, vars(value)))] if is_users_module(value, self._is_users) else []
            )
            return f"module {getattr(value, '__name__', None) or value.name}"
        if isinstance(value, type):
            return self._class(value)
        if inspect.isfunction(value):
            return self._function(value)
        if isinstance(value, types.CodeType):
            self._names += names_of(value), Names(code=value)
            counts = value.co_argcount, value.co_kwonlyargcount
            return self.of((value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, counts))
        if isinstance(value, types.MethodType):
            return self.of((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod | property):
            return self.of(getattr(value, "__func__", None) or value.fget)  # type: ignore[union-attr]
        if settings := jit_settings(value):
            return self.of(settings.fun)
        return None

    def _class(self, cls: type) -> str:
        if not self._is_users_class(cls):
            return f"{cls.__module__}.{cls.__qualname__}"
        members = [(name, member) for name, member in vars(cls).items() if _is_written_by_hand(name, member)]
        return self.of((cls.__bases__, tuple(members)))

    def _function(self, fun: types.FunctionType) -> str:
        code, closure = fun.__code__, equinox.closed_over(fun)
        given = closure, fun.__defaults__, fun.__kwdefaults__
        if not self._is_users(code.co_filename):
            name, home = f"{fun.__globals__.get('__name__')}.{code.co_qualname}", sys.modules.get(fun.__module__)
            # A library's decorator on the user's function has the library's code, and the user's module.
            is_public = getattr(home, fun.__name__, None) is fun and not is_users_module(home, self._is_users)
            return f"{name} {fun.__module__}.{fun.__name__}" if is_public else name + self.of(given)
        held, read = reads_of(fun, self._is_users, self._names)
        return self.of((code, (held, *given[1:]), read, vars(fun)))

    def _pickled(self, value: Any) -> str:
        reducer = copyreg.dispatch_table.get(type(value))
        recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(recipe, str):  # Pickled by name, as a ufunc or a cached function is.
            return f"{getattr(value, '__module__', '')}.{recipe}{self.of(getattr(value, '__wrapped__', None))}"
        if recipe[2:] and isinstance(recipe[2], dict) and self._is_users_class(type(value)):
            left_out = {name: own for name, own in getattr(value, "__dict__", {}).items() if name not in recipe[2]}
            self._names += [Names(space=Namespace(f"{id(value)}", left_out))] if left_out else []
        return self.of((*recipe[:3], *(tuple(items or ()) for items in recipe[3:5])))


def _keywords_of_call(value: object) -> frozenset[str]:
    """Of a partial, or of the structure in which JAX keeps a callback's `(args, kwargs)`."""
    if isinstance(value, functools.partial):
        return frozenset(value.keywords)
    if isinstance(value, jax.tree_util.PyTreeDef) and len(parts := value.children()) == 2:
        kinds = [node and node[0] for node in (value.node_data(), *(part.node_data() for part in parts))]
        if kinds == [tuple, tuple, dict]:
            return frozenset(parts[1].node_data()[1])  # type: ignore[index]
    return frozenset()


def has_unseen(text: str) -> bool:
    return re.search(r"#[0-9a-f]{16,}\?", text) is not None


def _is_written_by_hand(name: str, member: object) -> bool:
    if inspect.isfunction(member):
        return not member.__code__.co_filename.startswith("<string>") and name != "__annotate_func__"
    return not name.startswith(("__", "_abc_")) and not inspect.ismemberdescriptor(member)

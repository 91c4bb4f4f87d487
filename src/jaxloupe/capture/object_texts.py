"""Text for any Python object, such that equal text means equal behaviour and is equal in every process.

An installed library's functions and classes are known by name, and the user's by their code and all that it reads.
What cannot be looked into equals only itself.

Pins store digests of these texts, so their spelling is part of the format of pins.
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
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe._compat import equations
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe._compat.jits import jit_settings
from jaxloupe.call.frames import is_users, is_users_class, is_users_module
from jaxloupe.capture.code_reads import (
    Names,
    Namespace,
    factories,
    keyword_places,
    names_of,
    reads_of,
    take_unread_attributes,
)
from jaxloupe.capture.constants import array_digest
from jaxloupe.frameworks import equinox

UNSEEN = "?"
"""Ends the text of anything that has a part which could not be looked into."""

_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, type(...), range)
_METHOD_TYPES = (types.FunctionType, staticmethod, classmethod, property)
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_IMPLICIT_METHODS = ("__call__", "__getitem__", "__missing__")
_MAX_OBJECTS, _MAX_DEPTH = 200_000, 60
_PROCESS_TOKEN = os.urandom(8).hex()
_UNSEEN_DIGEST = re.compile(r"#[0-9a-f]{16,}\?")


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def unseen(value: object) -> str:
    """Returns a text that only this object has. The caller must keep it alive, so that its id is not reused."""
    return f"#{_PROCESS_TOKEN}{id(value):x}{UNSEEN}"


def has_unseen(text: str) -> bool:
    """Tells whether a text stands for something that has a part which could not be looked into."""
    return _UNSEEN_DIGEST.search(text) is not None


class PartlySeenText(str):
    """The text of a callback that reads an attribute, such as of a module, with a part that cannot be looked into."""

    seen_part: str
    """The text without such attributes, which is what pins hold."""

    def __new__(cls, seen_part: str, rest: str) -> PartlySeenText:
        text = super().__new__(cls, f"{seen_part} {rest}")
        text.seen_part = seen_part
        return text


class Reading(NamedTuple):
    """An object, and the text that it had when it was read."""

    value: object
    text: str
    names: tuple[Names, ...]
    """The names that the code inside it offers and reads."""


class ObjectTexts:
    """Makes the texts of objects, and caches them by id.

    Args:
        jaxpr_text: Returns the text of a Jaxpr inside an object. With None, such an object has no text.
        packages: The installed packages that count as the user's.
        earlier: Readings to use instead of reading those objects again.
    """

    def __init__(
        self, jaxpr_text: Callable[[AnyJaxpr], str] | None, packages: frozenset[str], earlier: Iterable[Reading] = ()
    ) -> None:
        self._jaxpr_text = jaxpr_text
        self._is_users: Callable[[str], bool] = lambda file: is_users(file, packages)
        self._cache = {id(reading.value): reading for reading in earlier}
        self._names: list[Names] = []
        """What has been met in the current parameter. One function may read the attributes that another holds."""
        self._depths: dict[int, int] = {}
        """The depth of each object that is being read, by its id."""
        self._visit_count = 0
        self._cycle_count = 0
        self._skipped_jaxpr_count = 0
        self.unseen_values: list[object] = []
        """The objects that texts name by their ids. They must live as long as the texts."""

    def of_parameter(self, value: Any) -> str | None:
        """Returns the text of an equation's parameter, or None if it holds a Jaxpr that has no text.

        This adds what no single function inside it shows: the attributes that one holds and another reads, and the
        names of the parameters that one passes to another by keyword.
        """
        self._names = []
        skipped_before = self._skipped_jaxpr_count
        text = self.of(value)
        attributes_read: set[tuple[str, str]] = set()
        partly_seen = []
        while True:  # An attribute may bring code that reads further attributes.
            attributes = take_unread_attributes(self._names, attributes_read)
            if not attributes:
                break
            for attribute in attributes:
                attribute_text = self.of(attribute)
                if not has_unseen(attribute_text):
                    text += f" {attribute_text}"
                elif not isinstance(attribute, _LOCK_TYPES):  # Which lock is held changes no result.
                    partly_seen.append(attribute_text)
        if self._skipped_jaxpr_count != skipped_before:
            return None
        keywords = keyword_places(list(dict.fromkeys(self._names))) if self._names else ()
        if keywords:
            text += f" #{digest(repr(keywords))}"
        return PartlySeenText(text, " ".join(partly_seen)) if partly_seen else text

    def readings(self) -> list[Reading]:
        return list(self._cache.values())

    def of(self, value: Any) -> str:
        """Returns plain data as it is written, and any other object as a digest."""
        if type(value) in _PLAIN_TYPES:
            return repr(value)
        if type(value) is tuple:
            return f"({','.join(map(self.of, value))})"
        if type(value) is list:  # Unlike a tuple, it can hold itself.
            return self._read_guarded(value, self._list_text, as_digest=False)
        # As a parameter a NumPy integer is only a number. Inside an object its dtype can matter.
        if isinstance(value, np.dtype) or (isinstance(value, np.integer) and not self._depths):
            return str(value)
        if isinstance(value, enum.Enum):
            return self._enum_text(value)
        if id(value) in self._cache:
            reading = self._cache[id(value)]
            self._names += reading.names
            return reading.text
        is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
        return self._read_guarded(value, self._object_text, as_digest=not is_array)

    def _read_guarded(self, value: object, read: Callable[[Any], str], *, as_digest: bool) -> str:
        """Returns `read(value)` and caches it, safe from cycles, from endless objects and from exceptions."""
        if id(value) in self._depths:
            self._cycle_count += 1
            return f"^{len(self._depths) - self._depths[id(value)]}"
        self._visit_count = self._visit_count + 1 if self._depths else 0
        cycles_before, skipped_before, names_before = self._cycle_count, self._skipped_jaxpr_count, len(self._names)

        text = None
        if self._visit_count < _MAX_OBJECTS and len(self._depths) < _MAX_DEPTH:
            self._depths[id(value)] = len(self._depths)
            with contextlib.suppress(Exception):  # Any object of the user's comes by here.
                text = read(value)
            del self._depths[id(value)]
        if text is None:
            text = unseen(value)
            self.unseen_values.append(value)
        elif as_digest:
            text = f"#{digest(text)}{UNSEEN if has_unseen(text) else ''}"

        names = tuple(dict.fromkeys(self._names[names_before:]))
        self._names[names_before:] = names
        # The text of a part of a cycle depends on where the cycle was entered.
        is_reusable = self._cycle_count == cycles_before or text.endswith(UNSEEN)
        if is_reusable and self._skipped_jaxpr_count == skipped_before:
            self._cache[id(value)] = Reading(value, text, names)
        return text

    def _list_text(self, items: list[Any]) -> str:
        return f"[{','.join(map(self.of, items))}]"

    def _enum_text(self, member: enum.Enum) -> str:
        name = f"{type(member).__name__}.{member.name}"
        if not self._is_users_class(type(member)):
            return name
        return name + self.of(member.value) + self._subclass_text(member, {})

    def _object_text(self, value: Any) -> str:
        if isinstance(value, AnyJaxpr):
            if self._jaxpr_text is not None:
                return self._jaxpr_text(value)
            self._skipped_jaxpr_count += 1
            return ""
        keywords = _keywords_of_call(value)
        if keywords:
            self._names.append(Names(keywords=keywords))
        stand_in = equations.stand_in(value)
        if stand_in is not value:
            return self.of(stand_in)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array_text(value) + self._container_extras(value)
        if isinstance(value, set | frozenset):
            return f"set{sorted(map(self.of, value))}{self._container_extras(value)}"
        if isinstance(value, dict | types.MappingProxyType):
            return f"{type(value).__name__}{self.of(tuple(value.items()))}{self._container_extras(value)}"
        return self._code_text(value) or self._pickle_text(value)

    def _is_users_class(self, cls: type) -> bool:
        return is_users_class(cls, self._is_users)

    def _subclass_text(self, value: Any, attributes: dict[str, Any]) -> str:
        """Returns the text of implicit methods, such as `__call__`. Other members count only where code names them."""
        methods: dict[str, Any] = {}
        for base in reversed(type(value).__mro__):
            if self._is_users_class(base):
                methods |= {name: member for name, member in vars(base).items() if isinstance(member, _METHOD_TYPES)}
        self._names.append(Names(space=Namespace(f"{id(value)}", methods | attributes)))
        return "".join(self.of(methods[name]) for name in _IMPLICIT_METHODS if name in methods)

    def _container_extras(self, container: Any) -> str:
        """Returns the text of what a subclass adds to an array, a set or a dict."""
        extras = []
        if isinstance(container, collections.defaultdict):
            extras = factories([container])
        elif isinstance(container, np.ma.MaskedArray):
            extras = [container.mask, container.fill_value]
        text = "".join(map(self.of, extras))
        if not self._is_users_class(type(container)):
            return text
        attributes = getattr(container, "__dict__", {})
        # A dict with attribute access may be its own `__dict__`.
        return text + self._subclass_text(container, {} if attributes is container else attributes)

    def _array_text(self, array: Any) -> str:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return f"{array.dtype}{array_digest(jax.random.key_data(array))}"
        return self.of(array.tolist()) if array.dtype.hasobject else array_digest(array)

    def _code_text(self, value: Any) -> str | None:
        """Returns the text of a module, a class or any kind of function, and None for other objects."""
        if isinstance(value, logging.Logger):
            return f"module {value.name}"
        if isinstance(value, types.ModuleType):
            if is_users_module(value, self._is_users):
                self._names.append(Names(space=Namespace(value.__name__, vars(value))))
            return f"module {value.__name__}"
        if isinstance(value, type):
            return self._class_text(value)
        if inspect.isfunction(value):
            return self._function_text(value)
        if isinstance(value, types.CodeType):
            self._names += [names_of(value), Names(code=value)]
            argument_counts = value.co_argcount, value.co_kwonlyargcount
            return self.of((value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, argument_counts))
        if isinstance(value, types.MethodType):
            return self.of((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return self.of(value.__func__)
        if isinstance(value, property):
            return self.of(value.fget)
        settings = jit_settings(value)
        return self.of(settings.fun) if settings else None

    def _class_text(self, cls: type) -> str:
        if not self._is_users_class(cls):
            return f"{cls.__module__}.{cls.__qualname__}"
        members = [(name, member) for name, member in vars(cls).items() if not _is_generated(name, member)]
        return self.of((cls.__bases__, tuple(members)))

    def _function_text(self, fun: types.FunctionType) -> str:
        code, closure = fun.__code__, equinox.closed_over(fun)
        if self._is_users(code.co_filename):
            closed_over, globals_read = reads_of(fun, self._is_users, self._names)
            return self.of((code, (closed_over, fun.__defaults__, fun.__kwdefaults__), globals_read, vars(fun)))
        name = f"{fun.__globals__.get('__name__')}.{code.co_qualname}"
        module = sys.modules.get(fun.__module__)
        # A library's decorator on the user's function has the library's code, and the user's module.
        if getattr(module, fun.__name__, None) is fun and not is_users_module(module, self._is_users):
            return f"{name} {fun.__module__}.{fun.__name__}"
        return name + self.of((closure, fun.__defaults__, fun.__kwdefaults__))

    def _pickle_text(self, value: Any) -> str:
        """Returns the text of what `pickle` would store: a constructor, its arguments, a state and any items."""
        reducer = copyreg.dispatch_table.get(type(value))
        recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(recipe, str):  # Pickled by name, as a ufunc or a cached function is.
            return f"{getattr(value, '__module__', '')}.{recipe}{self.of(getattr(value, '__wrapped__', None))}"
        state = recipe[2] if len(recipe) > 2 else None
        if isinstance(state, dict) and self._is_users_class(type(value)):
            # What a `__getstate__` leaves out counts where code names it.
            attributes = getattr(value, "__dict__", {})
            left_out = {name: attribute for name, attribute in attributes.items() if name not in state}
            if left_out:
                self._names.append(Names(space=Namespace(f"{id(value)}", left_out)))
        items = [tuple(iterator or ()) for iterator in recipe[3:5]]
        return self.of((*recipe[:3], *items))


def _keywords_of_call(value: object) -> frozenset[str]:
    """Returns the keywords of a partial, or of the structure in which JAX keeps a callback's `(args, kwargs)`."""
    if isinstance(value, functools.partial):
        return frozenset(value.keywords)
    if isinstance(value, jax.tree_util.PyTreeDef) and len(value.children()) == 2:
        args, kwargs = value.children()
        if (_node_class(value), _node_class(args), _node_class(kwargs)) == (tuple, tuple, dict):
            return frozenset(kwargs.node_data()[1])  # type: ignore[index]
    return frozenset()


def _node_class(treedef: Any) -> type | None:
    node_data = treedef.node_data()
    return None if node_data is None else node_data[0]


def _is_generated(name: str, member: object) -> bool:
    """Tells whether Python or `dataclasses` put a member into a class."""
    if inspect.isfunction(member):
        return member.__code__.co_filename.startswith("<string>") or name == "__annotate_func__"
    return name.startswith(("__", "_abc_")) or inspect.ismemberdescriptor(member)

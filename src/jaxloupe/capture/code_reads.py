"""What the user's code reads by name: globals, attributes of modules and other objects, keywords, the environment."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import os
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxloupe.capture.frames import is_users_class, is_users_module
from jaxloupe.core.functions import names_in

_ANY_KEYWORD = "**"
_DOTS = ("LOAD_ATTR", "LOAD_METHOD")


@dataclasses.dataclass(eq=False)
class Namespace:
    """Attributes that count only if some code reads one of their names."""

    name: str
    values: Mapping[str, Any]


class Names(NamedTuple):
    """What one function, call or module adds to the names of a callback."""

    parameters: tuple[str, ...] = ()
    keywords: frozenset[str] = frozenset()
    """Those that it passes to others."""
    code: types.CodeType | None = None
    space: Namespace | None = None
    taken: frozenset[tuple[str, str]] = frozenset()
    """The modules' attributes that have been read with the function."""


def names_of(code: types.CodeType) -> Names:
    # Python keeps the keywords of a call as a constant tuple.
    keywords = {name for own in code.co_consts if type(own) is tuple for name in own if type(name) is str}
    if dis.opmap["DICT_MERGE"] in code.co_code[::2]:
        keywords.add(_ANY_KEYWORD)
    return Names(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], frozenset(keywords))


def keyword_places(found: list[Names]) -> list[tuple[tuple[int, str], ...]]:
    """For each function, the parameters that another may pass by keyword. The names of the rest do not matter."""
    passed = Counter(keyword for names in found for keyword in names.keywords)

    def is_passed(name: str, names: Names) -> bool:
        return any(passed[keyword] > (keyword in names.keywords) for keyword in (name, _ANY_KEYWORD))

    places = (tuple((i, name) for i, name in enumerate(own.parameters) if is_passed(name, own)) for own in found)
    return list(filter(None, places))


def passed_on(found: Sequence[Names], taken: set[tuple[str, str]]) -> list[Any]:
    """The attributes of what one function holds and another may read. They are added to `taken`."""
    if not (spaces := {names.space.name: names.space.values for names in found if names.space}):
        return []
    taken.update(*(names.taken for names in found))
    steps = (step for names in found if names.code for step in dis.get_instructions(names.code))
    attributes = dict.fromkeys(step.argval for step in steps if step.opname in _DOTS)
    pairs = [(own, name) for own in spaces for name in attributes if name in spaces[own] and (own, name) not in taken]
    taken.update(pairs)
    return [spaces[own][name] for own, name in pairs]


def reads_of(
    fun: types.FunctionType, is_users: Callable[[str], bool], found: list[Names]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What it closes over, and what it reads of globals, modules and the environment. It adds to `found`."""
    code, names = fun.__code__, names_in(fun.__code__)
    held = list(zip(code.co_freevars, (cell.cell_contents for cell in fun.__closure__ or ()), strict=True))
    read = [(name, fun.__globals__[name]) for name in names if name in fun.__globals__]
    direct = [value for _, value in (*read, *held)]
    modules = [own for own in (*direct, *_imported_by(fun, names)) if is_users_module(own, is_users)]
    names += [constant for constant in code.co_consts if isinstance(constant, str)]  # For `getattr`.
    for module in modules:  # It grows by their submodules.
        taken = [(name, vars(module)[name]) for name in names if name in vars(module)]
        found.append(Names(taken=frozenset((module.__name__, name) for name, _ in taken)))
        modules += [own for _, own in taken if is_users_module(own, is_users) and own not in modules]
        read += taken
    whole = set(_passed_whole(code)) if modules else set()

    def values(pairs: list[tuple[str, Any]]) -> tuple[Any, ...]:
        """A module that it keeps to itself has nothing more to give."""
        return tuple(
            types.ModuleType(own.__name__) if is_users_module(own, is_users) and name not in whole else own
            for name, own in pairs
        )

    classes = (own for own in direct if isinstance(own, type) and is_users_class(own, is_users))
    fields = [field for cls in classes if dataclasses.is_dataclass(cls) for field in dataclasses.fields(cls)]
    return values(held), (*values(read), *factories(fields), *_environment_in(names))


def factories(holders: Iterable[Any]) -> list[Any]:
    """Of dataclass fields and defaultdicts, other than `list`, a lock and their kin."""
    found = (holder.default_factory for holder in holders)
    return [own for own in found if isinstance(own, types.FunctionType | types.MethodType | functools.partial)]


def _passed_whole(code: types.CodeType) -> Iterator[str]:
    """The names that are somewhere loaded with no dot after them, as `config` is in `helper(config)`."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for step, following in itertools.pairwise(steps):
        if isinstance(step.argval, types.CodeType):
            yield from _passed_whole(step.argval)
        elif step.opname in ("LOAD_DEREF", "LOAD_GLOBAL", *_DOTS) and following.opname not in _DOTS:
            yield step.argval


def _imported_by(fun: types.FunctionType, names: Sequence[str]) -> Iterator[types.ModuleType | None]:
    """The loaded modules that an import inside it may name."""
    yield from map(sys.modules.get, names)
    steps = list(dis.get_instructions(fun)) if dis.opmap["IMPORT_NAME"] in fun.__code__.co_code[::2] else []
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            package = (fun.__globals__.get("__package__") or "").rsplit(".", max(level.argval - 1, 0))[0]
            module = ".".join(filter(None, [package * bool(level.argval), step.argval]))
            inside = [f"{module}.{name}" for name in names]
            yield from map(sys.modules.get, [module, *inside] if level.argval else inside)


def _environment_in(names: Sequence[str]) -> list[str]:
    """`names` are a function's globals, attributes and strings."""
    return [os.environ[name] for name in names if name in os.environ] if {"environ", "getenv"} & {*names} else []

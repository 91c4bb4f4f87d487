"""What the user's code reads by name: globals, attributes of modules and other objects, keywords, the environment.

A callback may hold a module in one function and read `config.rate` in another. So each function, call and module that
is met adds a `Names`, and those of the whole callback are matched with each other at the end.
"""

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

from jaxloupe.call.frames import is_users_class, is_users_module
from jaxloupe.core.functions import closure_of, names_in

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
    keywords: set[str] = set()
    for constant in code.co_consts:
        if type(constant) is tuple:  # Python keeps the keywords of a call as a constant tuple.
            keywords.update(name for name in constant if type(name) is str)
    if _has_operation(code, "DICT_MERGE"):
        keywords.add(_ANY_KEYWORD)
    return Names(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], frozenset(keywords))


def _has_operation(code: types.CodeType, operation: str) -> bool:
    return dis.opmap[operation] in code.co_code[::2]  # An instruction is two bytes: the opcode and its argument.


def keyword_places(all_names: list[Names]) -> list[tuple[tuple[int, str], ...]]:
    """Returns each function's parameters that another may pass by keyword. The names of the rest do not matter."""
    use_counts = Counter(keyword for names in all_names for keyword in names.keywords)

    def is_passed_by_another(parameter: str, names: Names) -> bool:
        # The function's own use of a keyword does not count.
        return any(use_counts[keyword] > int(keyword in names.keywords) for keyword in (parameter, _ANY_KEYWORD))

    places = []
    for names in all_names:
        passed = tuple(place for place in enumerate(names.parameters) if is_passed_by_another(place[1], names))
        if passed:
            places.append(passed)
    return places


def take_unread_attributes(all_names: Sequence[Names], taken: set[tuple[str, str]]) -> list[Any]:
    """Returns the attributes that some code names after a dot, in any namespace that has them.

    `taken` holds the `(namespace, attribute)` pairs that have been read already, and gains these.
    """
    namespaces = {names.space.name: names.space.values for names in all_names if names.space}
    if not namespaces:
        return []
    attributes: dict[str, None] = {}
    for names in all_names:
        taken.update(names.taken)
        for instruction in dis.get_instructions(names.code) if names.code else ():
            if instruction.opname in _DOTS:
                attributes[instruction.argval] = None

    values = []
    for owner, namespace in namespaces.items():
        for attribute in attributes:
            if attribute in namespace and (owner, attribute) not in taken:
                taken.add((owner, attribute))
                values.append(namespace[attribute])
    return values


def reads_of(
    fun: types.FunctionType, is_users: Callable[[str], bool], all_names: list[Names]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns what a function closes over, and what it reads of globals, modules and the environment.

    The attributes that it takes from modules are noted in `all_names`.
    """
    code, names = fun.__code__, names_in(fun.__code__)
    closure = list(closure_of(fun, strict=True).items())
    reads = [(name, fun.__globals__[name]) for name in names if name in fun.__globals__]
    direct = [value for _, value in (*reads, *closure)]
    modules = [value for value in (*direct, *_imported_by(fun, names)) if is_users_module(value, is_users)]
    names += [constant for constant in code.co_consts if isinstance(constant, str)]  # For `getattr`.
    for module in modules:  # It grows by their submodules.
        taken = [(name, vars(module)[name]) for name in names if name in vars(module)]
        all_names.append(Names(taken=frozenset((module.__name__, name) for name, _ in taken)))
        modules += [value for _, value in taken if is_users_module(value, is_users) and value not in modules]
        reads += taken
    passed_whole = set(_passed_whole(code)) if modules else set()

    def emptied_if_module(name: str, value: Any) -> Any:
        """Returns an empty module for one that is not passed on, since its attributes are in `reads` already."""
        is_fully_read = is_users_module(value, is_users) and name not in passed_whole
        return types.ModuleType(value.__name__) if is_fully_read else value

    fields: list[dataclasses.Field[Any]] = []
    for value in direct:
        if isinstance(value, type) and is_users_class(value, is_users) and dataclasses.is_dataclass(value):
            fields += dataclasses.fields(value)
    closed_over = tuple(itertools.starmap(emptied_if_module, closure))
    return closed_over, (*itertools.starmap(emptied_if_module, reads), *factories(fields), *_environment_in(names))


def factories(holders: Iterable[Any]) -> list[Any]:
    """Returns the default factories of dataclass fields and defaultdicts, except built-in ones such as `list`."""
    python_callables = (types.FunctionType, types.MethodType, functools.partial)
    return [holder.default_factory for holder in holders if isinstance(holder.default_factory, python_callables)]


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


def _passed_whole(code: types.CodeType) -> Iterator[str]:
    """Yields the names that are somewhere loaded with no dot after them, as `config` is in `helper(config)`."""
    for instruction, following in itertools.pairwise(_instructions(code)):
        if isinstance(instruction.argval, types.CodeType):
            yield from _passed_whole(instruction.argval)
        elif instruction.opname in ("LOAD_DEREF", "LOAD_GLOBAL", *_DOTS) and following.opname not in _DOTS:
            yield instruction.argval


def _imported_by(fun: types.FunctionType, names: Sequence[str]) -> Iterator[types.ModuleType | None]:
    """Yields the loaded modules that an import inside it may name."""
    yield from map(sys.modules.get, names)
    instructions = _instructions(fun.__code__) if _has_operation(fun.__code__, "IMPORT_NAME") else []
    # The number of leading dots is loaded two instructions before the import.
    for dots, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname != "IMPORT_NAME":
            continue
        module = instruction.argval
        if dots.argval:
            package = (fun.__globals__.get("__package__") or "").rsplit(".", dots.argval - 1)[0]
            module = ".".join(filter(None, [package, module]))
            yield sys.modules.get(module)
        yield from (sys.modules.get(f"{module}.{name}") for name in names)


def _environment_in(names: Sequence[str]) -> list[str]:
    """Returns the environment variables that a function may read. `names` are its globals, attributes and strings."""
    if "environ" not in names and "getenv" not in names:
        return []
    return [os.environ[name] for name in names if name in os.environ]

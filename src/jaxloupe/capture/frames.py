"""Telling the user's files, modules and classes from those of libraries, and hiding JAX's and ours."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable
from typing import TypeGuard

import jax

from jaxloupe.core.origin import Frame

ENTRY_FUNCTION = "flat_fun"
"""The function of ours at which every trace starts."""

_HIDDEN_FOLDERS = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep)
_GENERATED = ("<frozen ", "<@beartype", "<jaxloupe>")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
# What models are made with, checked by and trained by. These are the user's only if asked for by name.
_TOOLKITS = frozenset(
    "beartype blackjax chex diffrax distrax einops equinox evermore flax haiku jax jaxlib jaxopt jaxtyping jmp jraph"
    " keras lineax ml_dtypes numpy numpyro opt_einsum optax optimistix orbax paramax penzai quax rlax scipy"
    " tensorflow tensorflow_probability toolz torch treescope typeguard wadler_lindig".split()
)


@functools.cache
def is_hidden(file: str) -> bool:
    # Without a virtual environment, site-packages lies inside the standard library's folder.
    in_standard_library = file.startswith(_STANDARD_LIBRARY) and not _INSTALLED.search(file)
    return in_standard_library or file.startswith(_HIDDEN_FOLDERS + _GENERATED)


@functools.cache
def is_users(file: str, packages: frozenset[str] = frozenset()) -> bool:
    """`packages` are the installed ones that count as the user's."""
    return (not is_hidden(file) and not _INSTALLED.search(file)) or is_in_packages(file, packages)


@functools.cache
def installed_module(file: str) -> str:
    """The dotted name of a file in site-packages, on this machine or another. Empty for any other file."""
    _, *inside = _INSTALLED.split(file)
    return re.sub(r"[/\\]", ".", inside[-1].removesuffix(".py")) if inside else ""


def may_be_users(file: str) -> bool:
    """Whether it is the user's, or of an installed package that could be their project."""
    return not is_hidden(file) and installed_module(file).partition(".")[0] not in _TOOLKITS


def is_in_packages(file: str, packages: Iterable[str]) -> bool:
    return any(f"{installed_module(file)}.".startswith(f"{package}.") for package in packages)


def is_users_module(value: object, is_users: Callable[[str], bool] = is_users) -> TypeGuard[types.ModuleType]:
    if not isinstance(value, types.ModuleType):
        return False
    return value.__name__ == "__main__" or is_users(vars(value).get("__file__") or "<frozen >")


def is_users_class(cls: type, is_users: Callable[[str], bool] = is_users) -> bool:
    """A class that was made by `exec`, as in a doctest, may name a module that is not loaded."""
    module = sys.modules.get(cls.__module__)
    is_heap_type = any(isinstance(member, types.FunctionType) for member in vars(cls).values())
    return is_heap_type if module is None else is_users_module(module, is_users)


def frame_at(file: str, line: int, function: str, packages: frozenset[str] = frozenset()) -> Frame:
    return Frame(file, line, function, _label(file), is_users(file, packages))


def _label(file: str) -> str:
    # A kernel compiles each cell under the name of a temporary file.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and (cell := shell.compile.format_code_name(file)):
        return str(cell[1])
    if file.startswith("<doctest "):
        return "<doctest " + re.split(r"[/\\]", file.removeprefix("<doctest "))[-1]
    return re.split(r"[/\\]", file)[-1]

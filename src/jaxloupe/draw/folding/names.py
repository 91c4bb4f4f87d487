"""Short names for functions and for sets of paths, and the steps of an origin that are worth a box."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from jaxloupe.core.graph import Node
from jaxloupe.core.origin import Frame, Scope, Step
from jaxloupe.core.units import runs_text

_NUMBER = re.compile(r"([0-9]{1,18})")
_COPY_NUMBER = re.compile(r"_[0-9]+$")
_PIECE = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[^\]]*)\]|\.?[^.\[]+|.""", re.DOTALL)
_PACKAGE = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_PLUMBING = re.compile(r"(?:^|\.)_[^_]|<lambda>$|\b(?:wrap\w*|inner\w*|\w*_wrappe[rd]|decorat\w*)$")
# These files hold nothing but module machinery and transformations.
_MACHINERY = re.compile(
    r"/equinox/(?!nn/|_update|_errors)|/flax/(?:core/|linen/module|\w+/transforms|nnx/(?:graph|pytreelib|object))"
    r"|/jaxtyping/"
)


@functools.lru_cache(maxsize=4096)
def pieces(path: str) -> tuple[str, ...]:
    """`model.blocks[2]` is `model`, `.blocks` and `[2]`."""
    return tuple(_PIECE.findall(path))


@functools.lru_cache(maxsize=4096)
def without_numbers(path: str) -> str:
    return _NUMBER.sub("0", path)


def merged_path(paths: Iterable[str]) -> str:
    """One name for several: `blocks[0..11].mlp`, or `heads[*]` where they differ in more than numbers."""
    distinct = list(dict.fromkeys(paths))
    if len(distinct) == 1:
        return distinct[0]
    if len(set(map(without_numbers, distinct))) == 1:
        columns = zip(*map(_NUMBER.split, distinct), strict=True)
        return "".join(_range(column) if i % 2 else column[0] for i, column in enumerate(columns))
    shared: list[str] = []
    for column in itertools.zip_longest(*map(pieces, distinct), fillvalue=""):
        if len(set(map(without_numbers, column))) > 1:
            return "".join(shared) + ("[*]" if column[0].startswith("[") else ".*" if shared else _ends(distinct))
        shared.append(merged_path(column))
    return "".join(shared)


def _ends(paths: Sequence[str]) -> str:
    return (", " if len(paths) == 2 else " … ").join(path for path in (paths[0], paths[-1]) if path)


def _range(column: Sequence[str]) -> str:
    if len(set(column)) == 1:
        return column[0]
    numbers = sorted(set(map(int, column)))
    return runs if (runs := runs_text(numbers)).count(",") < 3 else f"{numbers[0]},{numbers[1]},…,{numbers[-1]}"


def function_name(frame: Frame) -> str:
    """A library's closures keep the function that made them: `update_fn` alone says little."""
    outer, _, name = frame.function.rpartition(".<locals>.")
    name = name.removesuffix(".__call__")
    return name if frame.is_user or not outer else f"{outer.partition('.<locals>')[0]}.{name}"


def called_name(node: Node) -> str:
    """HLO numbers its copies of a function."""
    return _COPY_NUMBER.sub("", node.name) if node.op == "call" else node.name


@functools.cache
def package_of(file: str) -> str:
    found = _PACKAGE.search(file)
    return found[1] if found else os.path.basename(file)


def is_noise(step: Step) -> bool:
    """Comprehensions, libraries' private helpers and wrappers, and the scopes that Equinox gives its layers."""
    if type(step) is Frame:
        return step.function.endswith(_COMPREHENSIONS) or (not step.is_user and _is_plumbing(step))
    return type(step) is Scope and step.name.startswith(("eqx.nn.", "rematted_computation"))


def is_plumbing(function: str) -> bool:
    return _PLUMBING.search(function) is not None


@functools.cache
def _is_plumbing(frame: Frame) -> bool:
    return bool(is_plumbing(frame.function) or _MACHINERY.search(frame.file.replace("\\", "/")))

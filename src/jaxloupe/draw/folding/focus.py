"""Finding the part of a program that a name or a line refers to."""

from __future__ import annotations

import difflib
import functools
import re

from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.origin import Frame, ModuleRef, Origin, Scope, Step
from jaxloupe.core.paths import Path, is_index, is_position, path_text
from jaxloupe.draw.folding.box import Box
from jaxloupe.draw.folding.tree import BoxTree

_LINE = re.compile(r"(?:.*[/\\])?([^/\\]+:[0-9]+)")


def focus_name(focus: object) -> str | None:
    """Returns the name that a `focus=` argument stands for."""
    if focus is None or isinstance(focus, str):
        return focus
    while isinstance(focus, functools.partial):
        focus = focus.func
    # A jitted function has the name of the one that it wraps. A module has no name of its own.
    name = getattr(focus, "__qualname__", None) if callable(focus) else None
    if not isinstance(name, str):
        raise TypeError(
            f"focus takes a function or a name, not a {type(focus).__name__}."
            " Give a module by its path, such as 'blocks[2].mlp'."
        )
    return name.rpartition("<locals>.")[2]


def focused_cells(cells: Cells, focus: str) -> set[Cell]:
    """Returns the cells inside the function, module, scope or line that `focus` names.

    Raises:
        ValueError: Nothing has that name.
    """
    line = _LINE.fullmatch(focus)
    wanted = line[1] if line else focus
    names_of_step = functools.cache(_names)

    @functools.cache
    def is_wanted(origin: Origin) -> bool:
        return any(wanted in names_of_step(step) for step in origin.steps)

    matched: set[Cell] = set()
    for cell in reversed(cells.all):
        is_work = cell.node.kind in ("operation", "constant")
        calls_wanted = bool(wanted) and cell.node.name == wanted
        if cell.caller in matched or (is_work and (calls_wanted or is_wanted(cell.origin))):
            matched.add(cell)
    if matched:
        return matched

    all_names = {cell.node.name for cell in cells.all if cell.bodies and cell.node.name}
    for origin in {cell.origin for cell in cells.all}:
        all_names.update(*map(names_of_step, origin.steps))
    suggestions = _closest(wanted, sorted(all_names))
    if suggestions:
        advice = f"Did you mean {' or '.join(map(repr, suggestions))}?"
    else:
        advice = "Give a function, a scope, a module path such as 'blocks[2].mlp', or 'file.py:12'."
    raise ValueError(f"Nothing in {cells.name} is called {focus!r}. {advice}")


def is_named(step: Step, name: str) -> bool:
    """Returns whether `name` is that of this very step or of a list that it is in, and not of a module around it."""
    if not isinstance(step, ModuleRef):
        return name in _names(step)
    list_path = step.layer_path
    while list_path and is_position(list_path[-1]):
        list_path = list_path[:-1]
    return name == step.class_name or name in _endings(step.layer_path) or name in _endings(list_path)


def _closest(wanted: str, names: list[str]) -> list[str]:
    if _LINE.fullmatch(wanted):
        file, _, number = wanted.rpartition(":")
        lines = [name for name in names if name.rpartition(":")[0] == file and _LINE.fullmatch(name)]
        if lines:
            return sorted(lines, key=lambda name: abs(int(name.rpartition(":")[2]) - int(number)))[:3]
    return difflib.get_close_matches(wanted, names, cutoff=0.55)


def _names(step: Step) -> set[str]:
    """Returns every name that selects a step. A module is also selected by the names of all that contains it."""
    if isinstance(step, Scope):
        return {step.name}
    if isinstance(step, Frame):
        local_name = step.function.rpartition("<locals>.")[2]
        parts = [part for part in step.function.split(".") if part != "<locals>"]
        names = {str(step), step.function, local_name, parts[-1], ".".join(parts)}
        # A library's closure is known by the function that made it, such as `scale_by_adam`.
        return names if step.is_user else names.union(parts)
    path, names = step.layer_path, {step.class_name}
    for length in range(1, len(path) + 1):
        names.update(_endings(path[:length]))
    return names - {""}


def _endings(path: Path) -> list[str]:
    """Returns the ways to write a path, which may leave out its start up to any attribute."""
    return [path_text(path[start:]) for start, step in enumerate(path) if not is_index(step)]


def boxes_of(tree: BoxTree, cells: set[Cell]) -> list[Box]:
    """Returns the largest boxes that hold nothing but these cells."""
    full: set[Box] = set()
    for box in reversed(list(tree.root.boxes())):
        holds_any = bool(box.children) or any(cell in cells for cell in box.own_cells)
        # A constant is filed with one of the operations that share it, whichever line it is from.
        parts = [child for child in box.children if not _is_constant(child)] or box.children
        if holds_any and all(child in full for child in parts):
            full.add(box)
    return [box for box in tree.root.boxes() if box in full and tree.parents.get(box) not in full]


def _is_constant(box: Box) -> bool:
    return box.kind == "leaf" and (box.own_cells[0].is_literal or box.own_cells[0].node.kind == "constant")

"""What a box says and how it looks."""

from __future__ import annotations

import dataclasses

from jaxloupe.core.graph import Node, once
from jaxloupe.core.units import count_text
from jaxloupe.draw import style
from jaxloupe.draw.folding.arrays import title_of
from jaxloupe.draw.folding.box import NAMED, Box, Rank
from jaxloupe.draw.folding.names import function_name, is_noise, merged_path, without_numbers
from jaxloupe.draw.folding.operations import has_fusion, telling_operations
from jaxloupe.draw.labels import Line, shortened

_MAX_TITLE = 40


@once
def name_of(box: Box) -> str:
    if box.kind == "step":
        return name_of(box.children[0])
    if box.kind == "arrays" or (box.kind == "leaf" and not box.count):
        return box.title or title_of(list(box.cells())) or box_kind(box)
    if box.kind == "leaf":
        return style.title_of(_common(box))
    if box.title and box.title != "fusion":
        return box.title.lstrip("_") if box.is_builtin else box.title
    if box.kind == "run" and (layers := _layers_in(box)):
        return layers
    return _parts_in(box) or operations_in(box) or title_of(list(box.cells()))


def _layers_in(run: Box) -> str:
    """`layers[0..8]`, if it is mostly those modules."""
    parts = [part for child in run.children for part in (child.children if child.kind == "run" else [child])]
    paths = list(dict.fromkeys(path for part in parts for path in part.paths))
    if (
        len(paths) < 3
        or any(part.kind == "run" for part in parts)
        or 2 * sum(p.count for p in parts if p.paths) < run.count
    ):
        return ""
    return merged_path(paths) if len(set(map(without_numbers, paths))) == 1 else ""


def _parts_in(box: Box) -> str:
    """The names of its parts, if they make up most of it."""
    if box.is_builtin or not any(part.is_part for child in box.children for part in child.boxes()):
        return ""
    parts = [child for child in box.children if child.is_part or child.kind == "run"]
    if 2 * sum(part.count for part in parts) < box.count or any(part.kind == "body" for part in parts[:1]):
        return ""
    within = box.title if box.kind == "module" else ""
    names = (p.detail if box.is_library and p.kind == "module" else heading(p, within, box.repeat) for p in parts)
    return _listed(list(dict.fromkeys(name.removesuffix(", …") for name in names)))


def box_kind(box: Box) -> str:
    """The kind of its nodes, for a box that holds no operation."""
    return "operation" if box.count else next((cell.node.kind for cell in box.cells()), "constant")


def operations_in(box: Box) -> str:
    """The most telling few: `dot, tanh`, or of kernels `dot + gelu`."""
    listed = _listed(*telling_operations(box))
    return listed.replace(", ", " + ") if has_fusion(box) else listed


def _listed(names: list[str], more: bool = False) -> str:
    kept = names[:1]
    while len(kept) < len(names) and len(", ".join(names[: len(kept) + 1])) <= _MAX_TITLE:
        kept.append(names[len(kept)])
    return ", ".join(kept) + (", …" if more or len(kept) < len(names) else "")


@once
def _common(box: Box) -> Node:
    """What the repeats of a node agree on."""
    node, *others = dict.fromkeys(cell.node for cell in box.cells())
    if not others:
        return node

    def literals(node: Node) -> list[str | None]:
        return [operand if isinstance(operand, str) else None for operand in node.operands]

    types, operands = node.shown_types, literals(node)
    return dataclasses.replace(
        node,
        types=node.types if all(other.shown_types == types for other in others) else (),
        operands=node.operands if all(literals(other) == operands for other in others) else (),
        attributes=tuple(pair for pair in node.attributes if all(pair in other.attributes for other in others)),
    )


@once
def _result_type(box: Box) -> str:
    """The type of what it hands on, if that is one thing."""
    inside = set(box.cells())
    leaving = [cell for cell in inside if not cell.is_literal and any(user not in inside for user in cell.users)]
    # What is only kept for the backward pass is not the result.
    onward = [c for c in leaving if any(u not in inside and u.origin.backward == c.origin.backward for u in c.users)]
    types = {cell.node.shown_types for cell in onward or leaving}
    return style.types_text(*types) if len(types) == 1 and len(next(iter(types))) <= 2 else ""


@once
def users_function_in(box: Box) -> str:
    """The function of the user's that it is, or that a library calls in it."""
    if box.kind == "function" and box.rank == Rank.USER:
        return box.title
    for leaf in box.leaves():
        cell = leaf.own[0]
        # A fusion also holds operations of its neighbours.
        frames = (cell.caller if cell.caller and cell.caller.node.op == "fusion" else cell).origin.frames
        inner = frames[frames.index(box.line) + 1 :] if box.line in frames else []
        if users := [frame for frame in inner if frame.is_user and not is_noise(frame)]:
            return function_name(users[-1])
    return ""


def _where(box: Box) -> str:
    if box.kind == "run":
        lines = [part.line for part in box.boxes() if part.line and part.line.is_user]
        if not lines:
            return ""
        numbers = [line.line for line in lines if line.file == lines[0].file]
        return f"{lines[0].file_label}:{min(numbers)}" + (f"–{max(numbers)}" if max(numbers) > min(numbers) else "")
    return str(box.line) if box.line and box.line.is_user else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def heading(box: Box, within: str = "", repeat: int = 1) -> str:
    """Its name as seen from inside the module `within`, which is itself repeated `repeat` times."""
    name = name_of(box)
    if within and name.startswith((within + ".", within + "[")):
        name = name.removeprefix(within).removeprefix(".")
    name = shortened(name, _MAX_TITLE + 8)
    if box.repeat <= repeat or not box.count:
        return name
    times = box.repeat // repeat
    if box.is_uniform:
        return f"{name} ×{times:,}"
    return f"{name} ({counted(times, 'layer' if len(box.paths) == box.repeat else 'call' if box.is_part else 'time')})"


def node_lines(box: Box, title: str, says_backward: bool, parameters: int = 0) -> list[Line]:
    if not box.count:
        cells = list(box.cells())
        if not cells:
            return [Line("no operations", 10, style.MUTED)]
        node = _common(box)
        if len(cells) == 1:
            return style.lines_for(node) if node.name else [Line(title, bold=True), *style.lines_for(node)[1:]]
        return [
            Line(title, bold=True),
            Line(_joined(counted(len(cells), "array"), style.types_text(node.shown_types)), 10),
        ]
    main = box.children[0] if box.kind == "step" else box
    tally = _joined("backward" if says_backward else "", counted(box.count, "op") if box.count > 1 else "")
    weights = Line(_parameters_text(parameters), 9, style.INPUT.border)
    if main.kind == "leaf":
        lines = style.lines_for(_common(main))[1 : 6 if len(box.own) == 1 else 3]
        return [Line(title, bold=True), *lines, Line(tally, 9, style.MUTED), weights]
    if main.kind in NAMED:
        about = "fusion" if main.title == "fusion" else main.detail
        about = "" if about == title else about
        if main.is_library and (called := users_function_in(main)):
            about = _joined(about, f"calls {called}")
        elif main.kind == "module" and has_fusion(main):
            about = _joined(about, operations_in(main))
        elif main.kind == "module":
            about = _joined(about, _parts_in(main) if len(about) < 16 and main.repeat > 1 else "")
        elif not main.is_builtin:
            about = _joined(about, _parts_in(main) or operations_in(main))
    else:
        about = _where(box)
    return [
        Line(title, bold=True),
        Line(about, 10),
        Line(_joined(_result_type(box), tally or counted(1, "op")), 9, style.MUTED),
        weights,
    ]


def frame_lines(box: Box, title: str, says_backward: bool, parameters: int = 0) -> list[Line]:
    about = _joined("backward" if says_backward else "", box.detail, counted(box.count, "op"))
    return [
        Line(title, bold=True),
        Line(about, 9, style.MUTED),
        Line(_parameters_text(parameters), 9, style.INPUT.border),
    ]


def callback_lines(box: Box, function: str, title: str) -> list[Line]:
    """The first two lines of a box in which a library calls the user's `function`."""
    if title.startswith(function):
        return [Line(title, 14, bold=True), Line(_joined(box.detail, operations_in(box)), 10)]
    return [Line(function, 14, bold=True), Line(f"through {title}", 10)]


def _parameters_text(count: int) -> str:
    return f"{count_text(count)} parameter{'s' * (count > 1)}" if count else ""


def _joined(*parts: str) -> str:
    return " · ".join(filter(None, parts))


@once
def paint_of(box: Box) -> style.Paint:
    main = box.children[0] if box.kind == "step" else box
    if not box.count:
        cell = next(box.cells(), None)
        return style.paint_of(cell.node) if cell and cell.caller is None else style.QUIET
    if main.kind == "leaf":
        return style.paint_of(main.own[0].node)
    if all(style.is_quiet(leaf.own[0].node) for leaf in box.leaves()):
        return style.QUIET
    if any(style.is_heavy(leaf.own[0].node) for leaf in box.leaves() if leaf.own):
        return style.HEAVY
    return style.FOLDED if main.is_part else style.PLAIN

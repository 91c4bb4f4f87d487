"""Boxes for operations that have bodies, and the merging of a box with its only child."""

from __future__ import annotations

import dataclasses

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell
from jaxloupe.core.origin import Frame
from jaxloupe.draw.folding.box import NAMED, Box, Rank
from jaxloupe.draw.folding.names import called_name, is_plumbing

Contents = tuple[list[Box], list[Box]]
"""A body's inputs, and the rest of it."""


def caller_box(cells: list[Cell], bodies: list[Contents], line: Frame | None, is_uniform: bool = True) -> Box:
    """`cells` are one operation, or the same one from each repeat."""
    node, repeat = cells[0].node, len(cells)
    is_library = not any(has_users_code(work) for _, work in bodies)
    is_builtin = node.op not in traits.CONTROL_FLOW and (node.op == "fusion" or not _has_frames(cells[0]))
    name = "" if node.name in ("<lambda>", "_lambda_", "_lambda") else called_name(node)
    box = Box("body", repeat=repeat, line=line, is_library=is_library, is_builtin=is_builtin, is_uniform=is_uniform)
    if cells[0].is_wired_through:
        is_telling = name and not (is_library and not is_builtin and is_plumbing(name))
        rank = Rank.NONE if not is_telling else Rank.LIBRARY if is_library else Rank.USER
        detail = node.op if name and not is_builtin else ""
        box = dataclasses.replace(
            box, title=name or node.op, children=bodies[0][1], own=cells, detail=detail, rank=rank
        )
        return merged(box)

    parts, function = [], ""
    for body, (inputs, work) in zip(node.bodies, bodies, strict=True):
        is_users = has_users_code(work)
        if len(work) == 1 and work[0].kind == "function":
            function, work = work[0].title if work[0].rank == Rank.USER else "", work[0].children
        if inputs or work:
            parts.append(Box("body", body.role, inputs + work, [], function, repeat, is_library=not is_users))
            parts[-1].is_builtin, function = is_builtin, ""
    details = [f"{value} trips" for key, value in node.attributes if key == "length" and node.op == "scan"]
    if len(parts) == 1:
        details, parts = [parts[0].detail, *details], parts[0].children
    elif node.op == "while" and len(parts) == 2:
        details, parts = [parts[1].detail], [parts[0], *parts[1].children]
    return dataclasses.replace(
        box,
        title=f"{node.op} {name}".strip(),
        children=[*parts, Box("leaf", own=cells, repeat=repeat, line=line, is_uniform=is_uniform)],
        detail=" · ".join(filter(None, details)),
        rank=Rank.LOOP if node.op in traits.CONTROL_FLOW else Rank.NONE if is_builtin else Rank.LIBRARY,
    )


def has_users_code(boxes: list[Box]) -> bool:
    return any(box.is_users or (box.line and box.line.is_user) for box in boxes)


def _has_frames(caller: Cell) -> bool:
    return any(cell.origin.steps != caller.origin.steps for body in caller.bodies for cell in body)


def merged(box: Box) -> Box:
    """A box that holds nothing but another becomes one with it, under the more telling name."""
    if len(box.children) != 1 or (inner := box.children[0]).kind not in NAMED:
        return box
    if inner.is_builtin and not box.is_library:
        return box
    winner, loser = (inner, box) if inner.rank > box.rank or inner.rank == Rank.MODULE else (box, inner)
    detail = winner.detail
    is_said = f".{winner.title}".endswith(f".{loser.title}") or winner.title.startswith(f"{loser.title}.")
    if loser.rank in (Rank.LOOP, Rank.USER) and not is_said:
        detail = " · ".join(filter(None, [loser.title, loser.detail if loser.rank == Rank.LOOP else detail]))
    return dataclasses.replace(
        winner,
        children=inner.children,
        own=box.own + inner.own,
        detail=detail,
        line=box.line or inner.line,
        is_library=inner.is_library,
        is_builtin=inner.is_builtin and (winner is inner or box.is_builtin),
    )

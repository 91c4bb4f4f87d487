"""Cutting a library's call tree down to the parts that its user would know, and capping each box's children."""

from __future__ import annotations

import dataclasses

from jaxloupe.core.grouping import grouped
from jaxloupe.draw.folding.box import Box, Rank, at_most
from jaxloupe.draw.style import is_heavy

_DOMINANT = 0.6
_MINOR = 0.08
_MAJOR = 0.15
_FEW = 10


def tidy(boxes: list[Box], fanout: int) -> list[Box]:
    return at_most(fanout, [_tidied(box, fanout) for box in boxes])


def _tidied(box: Box, fanout: int) -> Box:
    if not box.children or box.kind == "arrays":
        return box
    if box.is_library and box.is_part:
        box = _without_wrappers(box)
        box.children = _with_glue(box)
    if box.kind == "step":
        box.children = [_tidied(box.children[0], fanout), *at_most(fanout - 1, box.children[1:])]
    else:
        box.children = tidy(box.children, fanout)
    return box


def _without_wrappers(box: Box) -> Box:
    """A library function that is mostly one other call, or most of a body, gives way to its contents."""
    children, own, pending = [], list(box.own), box.children[::-1]
    while pending:
        child = pending.pop()
        is_call = child.kind in ("function", "scope") or (child.kind == "body" and child.own)
        wraps = any(inner.is_part and inner.count >= _DOMINANT * child.count for inner in child.children)
        wraps |= box.kind == "body" and child.count >= _DOMINANT * box.count
        if child.rank <= Rank.LIBRARY and child.is_library and is_call and wraps and child.repeat <= box.repeat:
            own += child.own
            pending += reversed(child.children)
        else:
            children.append(child)
    return dataclasses.replace(box, children=children, own=own)


def _with_glue(box: Box) -> list[Box]:
    """A library's lines mean nothing to its user, so all that lies between two of its parts is one box."""
    calls_back = box.kind != "module" and any(part.is_users for part in box.boxes())
    kept = {child for child in box.children if _is_kept(child, box, calls_back)}
    if not any(child.is_part for child in kept):
        return box.children
    owner = {cell: child for child in box.children for cell in child.cells()}
    stages: dict[Box, int] = {}
    for child in sorted(box.children, key=lambda child: (child.count > 0, child.first)):
        used = {owner.get(wire.cell) for cell in child.cells() for wire in cell.wires if not wire.cell.is_literal}
        after = (stages[other] + (other in kept and other.count > 0) for other in used if other in stages)
        stages[child] = max(after, default=0)
    rest = grouped((child for child in box.children if child not in kept), lambda c: (stages[c], c.backward))
    glue = [g[0] if len(g) == 1 else Box("glue", children=g, is_library=True) for g in rest.values()]
    return sorted([*(child for child in box.children if child in kept), *glue], key=lambda child: child.first)


def _is_heavy(box: Box) -> bool:
    return any(is_heavy(leaf.own[0].node) for leaf in box.leaves() if leaf.own)


def _is_kept(child: Box, box: Box, calls_back: bool) -> bool:
    """Where a library calls the user's code, only its largest parts are shown beside that."""
    if not child.is_part:
        # The inputs of a loop, and its own node.
        first = next(child.cells())
        return first.node.kind == "input" if not child.count else child.kind == "leaf" and bool(first.bodies)
    is_branch = child.kind == "body" and child.rank == Rank.NONE and not child.own
    if is_branch or any(part.is_users for part in child.boxes()):
        return True
    if calls_back and not (child.paths and _is_heavy(child)):
        return child.repeat == box.repeat and child.count >= max(_MAJOR * box.count, _FEW * box.repeat)
    if child.kind == "module":
        return True
    return child.count >= max(_MINOR * box.count, _FEW * box.repeat) or child.repeat > box.repeat * _FEW

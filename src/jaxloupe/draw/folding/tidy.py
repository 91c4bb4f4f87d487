"""Cutting a library's call tree down to the parts that its user would know, and capping each box's children."""

from __future__ import annotations

import dataclasses

from jaxloupe.core.grouping import grouped
from jaxloupe.draw.folding.box import Box, Rank, at_most
from jaxloupe.draw.style import is_heavy

# Shares of a box's operations, and a number of operations in one instance.
_DOMINANT_SHARE = 0.6
_MAJOR_SHARE = 0.15
_MINOR_SHARE = 0.08
_FEW = 10


def tidy(boxes: list[Box], fanout: int) -> list[Box]:
    """Returns the boxes with libraries' insides simplified, and with at most `fanout` children at every level."""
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
    """Returns a box with each library function that only wraps other work replaced by its contents."""
    children, own_cells = [], list(box.own_cells)
    pending = box.children[::-1]
    while pending:
        child = pending.pop()
        if _is_wrapper(child, box):
            own_cells += child.own_cells
            pending += reversed(child.children)
        else:
            children.append(child)
    return dataclasses.replace(box, children=children, own_cells=own_cells)


def _is_wrapper(child: Box, parent: Box) -> bool:
    """Returns whether a child is a library's call that is mostly one other call, or is most of a body."""
    is_call = child.kind in ("function", "scope") or (child.kind == "body" and child.own_cells)
    if not is_call or not child.is_library or child.rank > Rank.LIBRARY or child.repeat > parent.repeat:
        return False
    if parent.kind == "body" and child.count >= _DOMINANT_SHARE * parent.count:
        return True
    return any(inner.is_part and inner.count >= _DOMINANT_SHARE * child.count for inner in child.children)


def _with_glue(box: Box) -> list[Box]:
    """Returns a library box's children, with all between two parts as one box, as its lines mean little."""
    calls_back = box.kind != "module" and any(part.is_users for part in box.boxes())
    kept = [child for child in box.children if _is_kept(child, box, calls_back)]
    if not any(child.is_part for child in kept):
        return box.children
    kept_set = set(kept)
    child_of = {cell: child for child in box.children for cell in child.cells()}
    # A child's level is the greatest number of kept parts on a way to it. Glue of one level makes no cycle.
    levels: dict[Box, int] = {}
    for child in sorted(box.children, key=lambda child: (child.count > 0, child.first)):
        used = {child_of.get(wire.cell) for cell in child.cells() for wire in cell.wires if not wire.cell.is_literal}
        level = 0
        for other in used:
            if other in levels:
                level = max(level, levels[other] + 1 if other in kept_set and other.count else levels[other])
        levels[child] = level
    others = [child for child in box.children if child not in kept_set]
    glue = []
    for group in grouped(others, lambda child: (levels[child], child.backward)).values():
        glue.append(group[0] if len(group) == 1 else Box("glue", children=group, is_library=True))
    return sorted([*kept, *glue], key=lambda child: child.first)


def _is_heavy(box: Box) -> bool:
    return any(is_heavy(leaf.own_cells[0].node) for leaf in box.leaves() if leaf.own_cells)


def _is_kept(child: Box, parent: Box, calls_back: bool) -> bool:
    """Returns whether a child of a library's box stays out of the glue."""
    if not child.is_part:
        # Of what is not a part, only a loop's inputs and its own node stay.
        first = next(child.cells())
        if not child.count:
            return first.node.kind == "input"
        return child.kind == "leaf" and bool(first.bodies)
    is_branch = child.kind == "body" and child.rank == Rank.NONE and not child.own_cells
    if is_branch or any(part.is_users for part in child.boxes()):
        return True
    # Where a library calls the user's code, only its largest parts are shown beside that.
    if calls_back and not (child.paths and _is_heavy(child)):
        return child.repeat == parent.repeat and child.count >= max(_MAJOR_SHARE * parent.count, _FEW * parent.repeat)
    if child.kind == "module":
        return True
    return child.count >= max(_MINOR_SHARE * parent.count, _FEW * parent.repeat) or child.repeat > parent.repeat * _FEW

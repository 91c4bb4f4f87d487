"""The operations that a function does itself, gathered by source line."""

from __future__ import annotations

import bisect
import itertools

from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Frame
from jaxloupe.draw.folding.box import Box
from jaxloupe.draw.style import is_quiet


def line_boxes(operations: list[Box], line: Frame | None, calls: list[Box]) -> list[Box]:
    """One box for a line's operations, or more if they come before and after one of its `calls`."""
    steps = _steps(operations)
    if line is None:
        return steps
    starts = sorted(call.first for call in calls)
    boxes = []
    for (_, repeat), group in itertools.groupby(steps, lambda step: (bisect.bisect(starts, step.first), step.repeat)):
        part = list(group)
        is_uniform = all(step.is_uniform for step in part)
        boxes.append(part[0] if len(part) == 1 else Box("line", "", part, [], "", repeat, line, is_uniform=is_uniform))
    return boxes


def bookkeeping_boxes(steps: list[Box], calls: list[Box]) -> list[Box]:
    """What a loop of HLO does around the calls in its body, as one box before them and one after."""
    inside = {cell for call in calls for cell in call.cells()}
    for cell in sorted((cell for step in steps for cell in step.cells()), key=lambda cell: cell.index):
        if any(wire.cell in inside and not wire.cell.is_literal for wire in cell.wires):
            inside.add(cell)
    sides = grouped(steps, lambda step: any(cell in inside for cell in step.cells())).values()
    return [side[0] if len(side) == 1 else Box("glue", children=side, is_library=True) for side in sides]


def step_of(main: Box, others: list[Box]) -> Box:
    children = [part for box in (main, *others) for part in (box.children if box.kind == "step" else [box])]
    step = Box("step", "", children, repeat=main.repeat, line=main.line, is_uniform=main.is_uniform)
    step.first, step.backward = main.first, main.backward
    return step


def _steps(operations: list[Box]) -> list[Box]:
    """A cast, reshape or constant joins the one operation that uses it, or else the one that it follows."""
    box_of = {cell: box for box in operations for cell in box.cells()}
    host: dict[Box, Box] = {}

    def find(box: Box) -> Box:
        found = box
        while found in host:
            found = host[found]
        while box in host:
            host[box], box = found, host[box]
        return found

    quiet = sorted((box for box in operations if not box.children and is_quiet(box.own[0].node)), key=_place)
    for box in reversed(quiet):
        users = [user for cell in box.own for user in cell.users]
        if box.own[0].is_literal:
            users = [user for user in users if user in box_of][:1]
        hosts = {find(box_of[user]) if user in box_of else None for user in users} - {box}
        if len(hosts) == 1 and (found := hosts.pop()) and found.repeat <= box.repeat:
            host[box] = found
    for box in quiet:
        used = [wire.cell for cell in box.own for wire in cell.wires]
        hosts = {find(box_of[cell]) if cell in box_of else None for cell in used} - {box}
        if box not in host and len(hosts) == 1 and (found := hosts.pop()) and found.repeat <= box.repeat:
            host[box] = found

    steps = [
        step_of(main, [member for member in members if member is not main]) if len(members) > 1 else main
        for main, members in grouped(operations, find).items()
    ]
    return sorted(steps, key=_place)


def _place(box: Box) -> int:
    return box.first

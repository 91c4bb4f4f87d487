"""The operations that a function does itself, gathered by source line."""

from __future__ import annotations

import bisect
import itertools

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Frame
from jaxloupe.draw.folding.box import Box
from jaxloupe.draw.style import is_quiet


def line_boxes(operations: list[Box], line: Frame | None, calls: list[Box]) -> list[Box]:
    """Returns one box for a line's operations, or more if they come before and after one of its `calls`."""
    steps = _steps(operations)
    if line is None:
        return steps
    call_starts = sorted(call.first for call in calls)
    boxes = []
    for _, group in itertools.groupby(steps, lambda step: (bisect.bisect(call_starts, step.first), step.repeat)):
        stretch = list(group)
        if len(stretch) == 1:
            boxes += stretch
        else:
            is_uniform = all(step.is_uniform for step in stretch)
            boxes.append(Box("line", "", stretch, repeat=stretch[0].repeat, line=line, is_uniform=is_uniform))
    return boxes


def bookkeeping_boxes(steps: list[Box], calls: list[Box]) -> list[Box]:
    """Returns what an HLO loop does around the calls in its body, as one box before them and one after."""
    downstream = {cell for call in calls for cell in call.cells()}
    for cell in sorted((cell for step in steps for cell in step.cells()), key=lambda cell: cell.index):
        if any(wire.cell in downstream and not wire.cell.is_literal for wire in cell.wires):
            downstream.add(cell)
    sides = grouped(steps, lambda step: any(cell in downstream for cell in step.cells())).values()
    return [side[0] if len(side) == 1 else Box("glue", children=side, is_library=True) for side in sides]


def step_of(main: Box, others: list[Box]) -> Box:
    """Returns one box for an operation and its casts and constants."""
    children = []
    for box in (main, *others):
        children += box.children if box.kind == "step" else [box]
    step = Box("step", "", children, repeat=main.repeat, line=main.line, is_uniform=main.is_uniform)
    step.first, step.backward = main.first, main.backward
    return step


def _steps(operations: list[Box]) -> list[Box]:
    """Joins each cast, reshape or constant to the one operation that uses it, or else to the one that it follows."""
    box_of = {cell: box for box in operations for cell in box.cells()}
    hosts: dict[Box, Box] = {}

    def main_of(box: Box) -> Box:
        """Finds the root of a box in the union-find forest `hosts`, and compresses the path to it."""
        root = box
        while root in hosts:
            root = hosts[root]
        while box in hosts:
            hosts[box], box = root, hosts[box]
        return root

    def join_if_sole(box: Box, neighbours: list[Cell]) -> None:
        candidates = {main_of(box_of[cell]) if cell in box_of else None for cell in neighbours} - {box}
        host = candidates.pop() if len(candidates) == 1 else None
        if host is not None and host.repeat <= box.repeat:
            hosts[box] = host

    quiet = [box for box in operations if not box.children and is_quiet(box.own_cells[0].node)]
    quiet.sort(key=lambda box: box.first)
    for box in reversed(quiet):
        users = [user for cell in box.own_cells for user in cell.users]
        if box.own_cells[0].is_literal:
            users = [user for user in users if user in box_of][:1]
        join_if_sole(box, users)
    for box in quiet:
        if box not in hosts:
            join_if_sole(box, [wire.cell for cell in box.own_cells for wire in cell.wires])

    steps = []
    for main, members in grouped(operations, main_of).items():
        others = [member for member in members if member is not main]
        steps.append(step_of(main, others) if others else main)
    return sorted(steps, key=lambda box: box.first)

"""The edges to draw. Where many would say the same, one that ends at a frame stands for them."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import in_order
from jaxloupe.draw.folding.box import Box
from jaxloupe.draw.folding.view import View, returning_edges

_Edge = tuple[Box, Box]
_Frames = Mapping[Box, tuple[Box, ...]]
"""The frames around each node, outermost first."""


class Role(enum.Enum):
    FLOW = enum.auto()
    ARRAYS = enum.auto()
    """From parameters, or from another set of arrays."""
    TIE = enum.auto()
    """From a parameter that several layers read."""
    SAVED = enum.auto()
    """From the forward pass to the backward pass."""
    GRADIENTS = enum.auto()
    """Out of the backward pass."""


class Link(NamedTuple):
    tail: Box
    head: Box
    role: Role
    tail_frame: Box | None = None
    """Where it is drawn from, if not from `tail`. That is then one of the boxes that it stands for."""
    head_frame: Box | None = None
    is_returning: bool = False
    """Whether it closes a cycle, and so runs against the rest."""
    is_carried: bool = False
    """Whether it only leads from one instance of a repeat to another."""
    label: str = ""


def links_of(view: View, frames: _Frames, has_both_passes: bool) -> Iterator[Link]:
    if all(box.count <= 1 for box in view.shut()):
        returning = returning_edges(view)  # With nothing folded, each edge is one operand.
        yield from (Link(*edge, Role.FLOW, is_returning=edge in returning) for edge in view.edges)
        return
    ties, carried = _ties(view), _carried(view, frames)
    roles = {edge: Role.TIE if edge in ties else _role(*edge, view, has_both_passes) for edge in view.edges}
    returning = returning_edges(view, carried)
    used: dict[Box, list[Box]] = {box: [] for box in sorted(frames, key=lambda box: box.first)}
    for tail, head in (edge for edge in view.edges if edge not in returning):
        used[head].append(tail)
    # The backward pass climbs, so its first boxes are the lowest.
    heights = {box: place if box.backward else -place for place, box in enumerate(in_order(used))}

    def ends(edge: _Edge) -> tuple[Box, Box, Role]:
        (tail, head), role = edge, roles[edge]
        if role in (Role.FLOW, Role.TIE):
            return tail, head, role
        return _outermost(tail, frames[head], frames), _outermost(head, frames[tail], frames), role

    for (start, end, role), edges in grouped(_without_implied(roles), ends).items():
        if len(edges) == 1:
            edge = edges[0]
            yield Link(*edge, role, None, None, edge in returning, edge in carried, ties.get(edge, ""))
            continue
        # Graphviz places the frames by this one edge. Two passes meet at the bottom, where the optimizer is.
        edges = [edge for edge in edges if edge not in returning] or edges
        order = -1 if role == Role.SAVED else 1
        edge = (min if has_both_passes else max)(edges, key=lambda edge: [heights[box] for box in edge[::order]])
        tail_frame, head_frame = (
            None if frame is box else frame for frame, box in zip((start, end), edge, strict=True)
        )
        yield Link(*edge, role, tail_frame, head_frame, edge in returning)


def _without_implied(roles: dict[_Edge, Role]) -> list[_Edge]:
    """It goes without saying that the backward pass reads the arrays that the forward pass did."""
    if Role.SAVED not in roles.values():
        return list(roles)
    saving = {tail for (tail, _), role in roles.items() if role == Role.SAVED}
    differentiated = {tail for (tail, head), role in roles.items() if role == Role.ARRAYS and head in saving}
    return [
        (tail, head) for tail, head in roles if not (tail in differentiated and head.backward and not tail.backward)
    ]


def _role(tail: Box, head: Box, view: View, has_both_passes: bool) -> Role:
    if not tail.count:
        is_parameter = any(cell in view.tree.parameters.all for cell in tail.own)
        if is_parameter or tail.kind == "arrays" or tail.repeat > 1:
            return Role.ARRAYS
    if has_both_passes and tail.backward != head.backward:
        return Role.GRADIENTS if tail.backward else Role.SAVED
    return Role.FLOW


def _outermost(box: Box, others: tuple[Box, ...], frames: _Frames) -> Box:
    return next((frame for frame in frames[box] if frame not in others), box)


def _ties(view: View) -> dict[_Edge, str]:
    """The edges from each parameter that several forward boxes read, with its name."""
    if view.tree.cells.has_fusions:
        return {}
    readers = defaultdict[Cell, list[Box]](list)
    for box in view.shut():
        for source in view.tree.parameters.tied(box):
            readers[source].append(box)
    ties: dict[_Edge, str] = {}
    for source in sorted(readers, key=lambda cell: cell.index):
        for head in readers[source] if len(readers[source]) > 1 else ():
            ties.setdefault((view.box_of.get(source, head), head), source.node.name)
    return ties


def _carried(view: View, frames: _Frames) -> set[_Edge]:
    repeated = {box: around for box, around in frames.items() if around and around[-1].repeat > 1 and box.count}
    leaves = (leaf for box in repeated for leaf in box.leaves() if leaf.count and len(leaf.own) == leaf.repeat)
    places = {cell: (i, leaf.repeat) for leaf in leaves for i, cell in enumerate(leaf.own) if not cell.is_literal}
    is_carried: dict[_Edge, bool] = {}
    for cell, (place, total) in places.items():
        head = view.box_of[cell]
        for source in (wire.cell for wire in cell.wires if wire.cell in places):
            tail = view.box_of[source]
            if tail is not head and is_carried.get((tail, head), True):
                times = max((frame.repeat for frame in frames[head] if frame in frames[tail]), default=1)
                other, others = places[source]
                is_carried[tail, head] = place * times // total != other * times // others
    return {edge for edge, found in is_carried.items() if found}

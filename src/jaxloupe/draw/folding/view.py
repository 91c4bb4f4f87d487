"""Choosing which boxes to open, and finding the edges between those that stay shut."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from jaxloupe.core.cells import Cell, Wire
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import in_order, strong_components
from jaxloupe.draw.folding.arrays import title_of
from jaxloupe.draw.folding.box import Box, at_most, with_ancestors
from jaxloupe.draw.folding.names import pieces, without_numbers
from jaxloupe.draw.folding.opening import boxes_to_open
from jaxloupe.draw.folding.tree import Tree

_MAX_NEIGHBOURS = 12


@dataclasses.dataclass(eq=False)
class View:
    tree: Tree
    targets: list[Box]
    """What it is a view of."""
    opened: set[Box]
    neighbours: list[Box]
    edges: dict[tuple[Box, Box], list[Wire]] = dataclasses.field(default_factory=dict)
    """From producer to consumer, with the wires where the consumer is a single operation."""
    box_of: dict[Cell, Box] = dataclasses.field(default_factory=dict)
    """The node that each cell is in."""

    def shut(self) -> Iterator[Box]:
        """The boxes of the targets that are drawn as nodes."""
        pending = self.targets[::-1]
        while pending:
            box = pending.pop()
            if box in self.opened:
                pending += reversed(box.children)
            else:
                yield box


def view_of(tree: Tree, targets: Sequence[Box], budget: int, urgent: Collection[Box] = ()) -> View:
    """At most `budget` nodes. The boxes in `urgent` are the first to be opened."""
    room = min(_MAX_NEIGHBOURS, (budget + 1) // 3)
    outside = {} if targets[0] is tree.root or not room else _neighbours(tree, targets, room)
    neighbours = list(dict.fromkeys(outside.values()))
    budget -= len(neighbours)
    targets = at_most(budget, targets)
    view = View(tree, targets, boxes_to_open(targets, budget, urgent), neighbours)
    _connect(view, outside)
    return view


def _neighbours(tree: Tree, targets: Sequence[Box], room: int) -> dict[Cell, Box]:
    """The box to draw for each cell that touches the targets."""
    inside = {cell for target in targets for cell in target.cells()}
    around = with_ancestors(map(tree.parents.get, targets), tree.parents.get)

    @functools.cache
    def outermost(leaf: Box) -> Box:
        found = box = leaf
        while (box := tree.parents[box]) not in around:
            found = found if box.kind == "run" else box
        return found

    touching = {wire.cell for cell in inside for wire in cell.wires if not wire.cell.is_literal}
    touching.update(user for cell in inside if not cell.is_literal for user in cell.users)
    kinds = grouped(sorted(touching - inside, key=lambda cell: cell.index), _is_argument_or_result)
    found = {cell: outermost(tree.box_of[cell]) for cell in kinds.get(False, ())}
    for cells in grouped(kinds.get(True, ()), _argument).values():
        found |= dict.fromkeys(cells, Box("leaf", title_of(cells), own=cells, repeat=len(cells)))
    boxes = sorted(dict.fromkeys(found.values()), key=lambda box: box.first)
    if len(boxes) > room:
        kept = set(sorted(boxes, key=lambda box: -box.count)[: room - 1])
        rest = Box("run", f"{len(boxes) - len(kept)} other parts", [box for box in boxes if box not in kept])
        found = {cell: box if box in kept else rest for cell, box in found.items()}
    return found


def _is_argument_or_result(cell: Cell) -> bool:
    return cell.caller is None and cell.node.kind in ("input", "output")


def _argument(cell: Cell) -> tuple[str, str]:
    return cell.node.kind, without_numbers("".join(pieces(cell.node.name)[:1]))


def _connect(view: View, outside: dict[Cell, Box]) -> None:
    inside = {cell: box for box in view.shut() for cell in box.cells()}
    view.box_of = inside | outside
    for cell, head in view.box_of.items():
        tail_of = (view.box_of if cell in inside else inside).get
        for wire in cell.wires:
            tail = tail_of(wire.cell)
            # HLO shares one zero among all who need one. As in a Jaxpr, a literal is no dependency.
            if tail is None or tail is head or (wire.cell.is_literal and tail.children):
                continue
            wires = view.edges.setdefault((tail, head), [])
            if len(head.own) == 1 and not head.children:
                wires.append(wire)


def returning_edges(view: View, weak: Collection[tuple[Box, Box]] = ()) -> set[tuple[Box, Box]]:
    """The edges that close a cycle, as the one from the end of a repeated layer to its start does.

    The `weak` ones are the first to be picked.
    """
    boxes = sorted([*view.shut(), *view.neighbours], key=lambda box: (not box.count, box.first))
    used: dict[Box, list[Box]] = {box: [] for box in boxes}
    for tail, head in view.edges:
        used[head].append(tail)
    returning: set[tuple[Box, Box]] = set()
    for component in map(set, strong_components(used)):
        inside = {
            head: [tail for tail in used[head] if tail in component and (tail, head) not in weak]
            for head in boxes
            if head in component
        }
        places = {box: place for place, box in enumerate(in_order(inside))}
        returning.update((tail, head) for head in inside for tail in used[head] if places.get(tail, -1) > places[head])
    return returning

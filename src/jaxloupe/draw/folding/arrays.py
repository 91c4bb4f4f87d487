"""Inputs and outputs, folded by pytree path."""

from __future__ import annotations

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.paths import Path, path_text
from jaxloupe.core.siblings import merged_path, pattern_of
from jaxloupe.draw.folding.box import Box, at_most
from jaxloupe.draw.folding.names import merged_name
from jaxloupe.draw.folding.repeats import paths_to_merge


def array_boxes(cells: list[Cell], fanout: int) -> list[Box]:
    """Returns a box for each argument or result."""
    boxes = []
    for family in grouped(cells, root_pattern).values():
        boxes += _boxes(family, 0, fanout)
    return at_most(fanout, boxes, "arrays")


def root_pattern(cell: Cell) -> Path:
    """Returns what is equal for the arrays of one argument, and for those of arguments such as `w1` and `w2`."""
    return pattern_of(cell.node.path[:1])


def title_of(cells: list[Cell]) -> str:
    """Returns one name for several arrays."""
    # A constant has a name but no path.
    path = merged_path((cell.node.path or (cell.node.name,) for cell in cells), brief=True)
    return path_text(path[:-1] if path[-1:] == (".*",) else path)


def _boxes(cells: list[Cell], depth: int, fanout: int) -> list[Box]:
    """Returns boxes for arrays whose paths are folded together up to `depth`."""
    by_step = grouped(cells, lambda cell: cell.node.path[depth : depth + 1])
    boxes: list[Box] = []
    for steps in paths_to_merge(list(by_step), at_least=3):
        subtrees = [by_step[step] for step in steps]
        if _are_alike(subtrees, depth):
            subtrees = [[cell for subtree in subtrees for cell in subtree]]
        boxes += (_box(subtree, depth + 1, fanout) for subtree in subtrees)
    return boxes


def _are_alike(subtrees: list[list[Cell]], depth: int) -> bool:
    """Returns whether numbered subtrees are mostly of one structure, unlike a model, a state and a loss."""
    layouts = set()
    for subtree in subtrees:
        layouts.add(tuple([cell.node.path[depth + 1 :] for cell in subtree]))
    return len(layouts) == 1 or len(layouts) * 4 <= len(subtrees)


def _box(cells: list[Cell], depth: int, fanout: int) -> Box:
    paths = [cell.node.path for cell in cells]
    if len(cells) == 1 or all(len(path) <= depth for path in paths):
        return Box("leaf", title_of(cells), own_cells=cells, repeat=len(cells))
    children = _boxes(cells, depth, fanout)
    title = merged_name(path[:depth] for path in paths)
    if len(children) > 1:
        return Box("arrays", title, at_most(fanout, children, "arrays"))
    # A chain of only children is one box, with the shortest name.
    if children[0].children and len({path[depth : depth + 1] for path in paths}) == 1:
        children[0].title = title
    return children[0]

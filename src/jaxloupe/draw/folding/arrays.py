"""Inputs and outputs, folded by pytree path."""

from __future__ import annotations

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.draw.folding.box import Box, at_most
from jaxloupe.draw.folding.names import merged_path, pieces, without_numbers
from jaxloupe.draw.folding.repeats import alike_names

_Named = tuple[tuple[str, ...], Cell]


def array_boxes(cells: list[Cell], fanout: int) -> list[Box]:
    """A box for each argument or result."""
    named = [(pieces(cell.node.name), cell) for cell in cells]
    families = grouped(named, lambda pair: without_numbers("".join(pair[0][:1])))
    return at_most(fanout, [box for family in families.values() for box in _boxes(family, 0, fanout)], "arrays")


def title_of(cells: list[Cell]) -> str:
    return merged_path(cell.node.name for cell in cells).removesuffix(".*")


def _boxes(named: list[_Named], depth: int, fanout: int) -> list[Box]:
    by_piece = grouped(named, lambda pair: "".join(pair[0][depth : depth + 1]))
    boxes = []
    for family in alike_names(list(by_piece)):
        if not _are_alike([by_piece[piece] for piece in family], depth):
            boxes += [_box(by_piece[piece], depth + 1, fanout) for piece in family]
        else:
            boxes.append(_box([pair for piece in family for pair in by_piece[piece]], depth + 1, fanout))
    return boxes


def _are_alike(members: list[list[_Named]], depth: int) -> bool:
    """`result[0]` to `result[2]` are not a repeat if they are a model, a state and a loss."""
    layouts = {tuple(path[depth + 1 :] for path, _ in member) for member in members}
    return len(layouts) * 4 <= len(members) or len(layouts) == 1


def _box(named: list[_Named], depth: int, fanout: int) -> Box:
    cells = [cell for _, cell in named]
    if len(named) == 1 or all(len(path) <= depth for path, _ in named):
        return Box("leaf", title_of(cells), own=cells, repeat=len(cells))
    children = _boxes(named, depth, fanout)
    title = merged_path("".join(path[:depth]) for path, _ in named)
    if len(children) > 1:
        return Box("arrays", title, at_most(fanout, children, "arrays"))
    if children[0].children and len({path[depth] for path, _ in named}) == 1:
        children[0].title = title
    return children[0]

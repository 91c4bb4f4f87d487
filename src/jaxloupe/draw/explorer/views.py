"""A picture of the inside of each box that can be entered."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from jaxloupe.draw.folding.box import Box
from jaxloupe.draw.folding.view import view_of
from jaxloupe.draw.folding.view_dot import Drawing, drawing_of
from jaxloupe.draw.page import Page

_BUDGET = 48

MAX_NODES = 15_000
"""Over all views. It bounds the time and the file; boxes past it list their operations instead of opening."""


def drawings_of(page: Page) -> Iterator[tuple[Box, Drawing]]:
    """Outer boxes first. They have no shading, which the page's script adds."""
    tree, found, left = page.tree, set[Box](), MAX_NODES
    pending = deque(_enterable(page.drawing))
    if page.drawing.view.targets != [tree.root]:
        pending.append(tree.root)
    while pending and left > 0:
        box = pending.popleft()
        if box not in found:
            view = view_of(tree, [box], max(_BUDGET, len(box.children) + _BUDGET // 3))
            drawing = drawing_of(view, "")
            yield box, drawing
            found.add(box)
            left -= len(drawing.nodes)
            pending += _enterable(drawing)


def _enterable(drawing: Drawing) -> list[Box]:
    """Nodes with something inside, and frames that a picture of their own would show more of."""
    shut = {box for box in drawing.view.shut() if box.children}
    frames = [frame for frame in drawing.frames if any(box in shut for box in frame.boxes())]
    return [*(box for box in drawing.nodes if box in shut), *frames]

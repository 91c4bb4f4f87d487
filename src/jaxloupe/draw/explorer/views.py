"""A picture of the inside of each box that can be entered."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator

from jaxloupe.core.grouping import Numbered
from jaxloupe.draw.explorer.privacy import keys_with_text, without_values
from jaxloupe.draw.folding import captions
from jaxloupe.draw.folding.box import NAMED, Box
from jaxloupe.draw.folding.view import view_of
from jaxloupe.draw.folding.view_dot import Drawing, drawing_of
from jaxloupe.draw.page import Page

_BUDGET = 48

MAX_NODES = 15_000
"""Over all views. It bounds the time and the file; boxes past it list their operations instead of opening."""


class Views:
    def __init__(self, page: Page, source_text: bool) -> None:
        self._page = page
        self.hidden_keys = set() if source_text else keys_with_text(page.tree.cells)
        self.first, self.around_first = _start(page)
        self.made: list[tuple[Box, Drawing, int]] = []
        """So far, each with the number of its picture."""

    def pictures(self) -> Iterator[str]:
        """Makes the views, and gives their distinct DOT texts."""
        first, number = (self.first, drawing_of(self._page.drawing.view, "")), Numbered()
        for box, drawing in itertools.chain([first], drawings_of(self._page)):
            if (source := without_values(drawing.source, self.hidden_keys)) not in number.rows:
                yield source
            self.made.append((box, drawing, number(source)))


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


def _start(page: Page) -> tuple[Box, Box]:
    """The box of the first view, and the one that it is in. A focus on several boxes gets one around them."""
    tree, targets = page.tree, page.drawing.view.targets
    if targets == [tree.root]:
        return tree.root, tree.root
    chains = []
    for target in targets:
        chain = [target]
        while chain[-1] is not tree.root:
            chain.append(tree.parents.get(chain[-1], tree.root))
        chains.append(chain[1:])
    if len(titles := {captions.heading(target) for target in targets}) == 1 and targets[0].kind in NAMED:
        return Box("run", titles.pop(), targets), chains[0][0]  # One part, in its forward and backward pass.
    title = page.folder.title.removesuffix(f" in {tree.root.title}")
    return Box("run", title, targets), next(box for box in chains[0] if all(box in chain for chain in chains))

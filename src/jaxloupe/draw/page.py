"""Folding a picture until Graphviz says that it fits a page."""

from __future__ import annotations

import re
from typing import NamedTuple, SupportsIndex

from jaxloupe.core.nesting import room_to_nest
from jaxloupe.draw.folding.fit import GraphFolder
from jaxloupe.draw.folding.tree import BoxTree
from jaxloupe.draw.folding.view_dot import Drawing
from jaxloupe.draw.layout import lay_out
from jaxloupe.errors import GraphvizMissingError

DEFAULT_BUDGET = 60
PAGE_WIDTH, PAGE_HEIGHT = 1800, 3000

_SIZE = re.compile(r'<svg width="([\d.]+)pt" height="([\d.]+)pt"')


class Page(NamedTuple):
    folder: GraphFolder
    tree: BoxTree
    drawing: Drawing
    svg: str | None
    """None if it has not been laid out."""


def checked_budget(max_nodes: int) -> int:
    if isinstance(max_nodes, bool) or not isinstance(max_nodes, SupportsIndex):
        raise TypeError(f"max_nodes must be an int, not {max_nodes!r}. `Program.graph` has the whole graph.")
    if max_nodes < 1:
        raise ValueError(f"max_nodes must be at least 1, not {max_nodes}.")
    return int(max_nodes)


@room_to_nest()
def fitted_page(folder: GraphFolder, budget: int) -> Page:
    """Returns a drawing that fits a page. Whoever asks for more than the default budget has asked for a larger page."""
    if budget > DEFAULT_BUDGET:
        return Page(folder, *folder.fit(budget), None)
    while True:
        tree, drawing = folder.fit_untangled(budget)
        try:
            svg = lay_out(drawing.source, "svg").decode()
        except GraphvizMissingError:
            return Page(folder, tree, drawing, None)  # The DOT text is still of use.
        pages = _size_in_pages(svg)
        if pages <= 1 or len(drawing.nodes) <= 1:
            return Page(folder, tree, drawing, svg)
        # Each try has 10% to 40% fewer nodes than the last.
        shrink = min(max(1 / pages, 0.6), 0.9)
        budget = max(1, int(len(drawing.nodes) * shrink))


def _size_in_pages(svg: str) -> float:
    size = _SIZE.search(svg)
    return max(float(size[1]) / PAGE_WIDTH, float(size[2]) / PAGE_HEIGHT) if size else 0

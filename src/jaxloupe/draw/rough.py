"""Setting aside the long edges of a large graph, since Graphviz spends a hidden node on each row that one crosses."""

from __future__ import annotations

import graphlib
import re
from collections import defaultdict

from jaxloupe.draw import style

_EDGE = re.compile(r'^[ \t]*(\w+|"[^"\n]*") -> (\w+|"[^"\n]*")(?: \[.*\])?;?$', re.MULTILINE)
_MAX_ROWS = 6


def without_long_edges(source: str) -> tuple[str, list[str]]:
    """Returns the text without its long edges, and their statements. Only an edge alone on its line is found."""
    rows = _rows(_EDGE.findall(source))
    long_edges: list[str] = []

    def kept(edge: re.Match[str]) -> str:
        if rows.get(edge[2], 0) - rows.get(edge[1], 0) <= _MAX_ROWS:
            return edge[0]
        long_edges.append(edge[0])
        return f"{edge[1]}; {edge[2]}"

    return _EDGE.sub(kept, source), long_edges


def with_edges(placed: str, edges: list[str]) -> str:
    """Returns the DOT text of a graph that is laid out, with the long edges put back as faint lines."""
    faint = f'edge [color="{style.FAINT_EDGE}80"]'
    return "\n".join([placed.rstrip().removesuffix("}"), faint, *edges, "}"])


def _rows(edges: list[tuple[str, str]]) -> dict[str, int]:
    """Returns roughly the row in which Graphviz would put each node, or nothing if the graph has a cycle."""
    tails, heads = defaultdict(list), defaultdict(list)
    for tail, head in edges:
        tails[head].append(tail)
        heads[tail].append(head)
    try:
        order = list(graphlib.TopologicalSorter(tails).static_order())
    except graphlib.CycleError:
        return {}
    rows: dict[str, int] = {}
    for node in order:
        rows[node] = max((rows[tail] + 1 for tail in tails[node]), default=0)
    for node in reversed(order):  # A node with no more inputs than users moves down to its first user.
        if len(heads[node]) >= len(tails[node]):
            rows[node] = min(rows[head] for head in heads[node]) - 1
    return rows

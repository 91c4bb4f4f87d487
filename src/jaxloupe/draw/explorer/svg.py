"""Graphviz's SVG, made fit to stand inside a page."""

from __future__ import annotations

import re
from typing import Any
from xml.etree import ElementTree

from jaxloupe.errors import JaxloupeError

_BALLAST = (re.compile("<!--.*?-->"), re.compile(r' id="\w+"'), re.compile(' font-family="[^"<>]*"'))
_TAGS = frozenset("svg g title text tspan path polygon polyline ellipse".split())
_ATTRIBUTES = frozenset(
    "class cx cy d fill fill-opacity font-family font-size font-style font-weight height points rx ry stroke "
    "stroke-dasharray stroke-opacity stroke-width text-anchor transform viewBox width x y".split()
)


def slimmed(svg: str) -> str:
    """For our own drawings. Graphviz has escaped every quote and bracket in their text."""
    svg = svg[svg.index("<svg") :]
    for pattern in _BALLAST:  # One pattern for all takes twice as long.
        svg = pattern.sub("", svg)
    return svg.replace("\n", "").replace(' text-anchor="start"', "").replace(' xml:space="preserve"', "")


def read_foreign(title: str, svg: str) -> tuple[str, dict[str, Any]]:
    """A drawing of someone's DOT text, without its links, images and styles; and data on its nodes."""
    try:
        root = ElementTree.fromstring(svg[svg.index("<svg") : svg.index("</svg>") + len("</svg>")])
    except (ElementTree.ParseError, ValueError) as error:
        raise JaxloupeError(f"Graphviz made invalid SVG of this DOT text: {error}.") from None
    for element in root.iter():
        tag = element.tag.rpartition("}")[2]
        element.tag = tag if tag in _TAGS else "g"
        element.attrib = {key: value for key, value in element.items() if key in _ATTRIBUTES and "url(" not in value}

    names: dict[str, int] = {}
    texts, edges = [], list[Any]()
    groups = [(group.get("class"), group, label) for group in root.iter("g") for label in group.findall("title")]
    for kind, group, label in groups:
        if kind == "node":
            texts.append([text.text or "" for text in group.iter("text")] or [label.text or ""])
            names[label.text or ""], label.text = len(texts) - 1, f"n{len(texts) - 1}"
    for kind, _, label in groups:
        if kind == "edge":
            ends = [names.get(end, names.get(end.partition(":")[0])) for end in re.split("->|--", label.text or "")]
            if len(ends) == 2 and None not in ends:
                edges.append(ends)
                label.text = f"n{ends[0]}->n{ends[1]}"
    count = len(texts)
    uses: list[list[int]] = [[] for _ in texts]
    for tail, head in edges:
        uses[head].append(head - tail)
    data = {
        "boxes": [[title, f"{count:,} nodes", -1], *([lines[0], "", 0] for lines in texts)],
        "views": [{"box": 0, "picture": 0, "nodes": [*range(1, count + 1)], "inside": count, "frames": []}],
        "factsOfCell": [*range(count)],
        "boxOfCell": [*range(1, count + 1)],
        "usesOfCell": uses,
        "facts": [[lines[0], " ".join(lines[1:]), [], [], [], 0, False] for lines in texts],
    }
    return ElementTree.tostring(root, encoding="unicode"), data

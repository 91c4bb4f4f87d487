"""Turning any text into a Graphviz label that shows exactly that text."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from jaxloupe.core.text import printable

MAX_LENGTH = 60

# Graphviz expands `\N` and its kin even inside HTML-like labels.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\\": "\\\\"})


class Line(NamedTuple):
    """One line of a label. With no size or colour, it has the graph's."""

    text: str
    size: int = 0
    color: str = ""
    bold: bool = False


def shortened(text: str, limit: int = MAX_LENGTH) -> str:
    """Cuts the middle, because both ends of a path tell it from its neighbours."""
    if len(text) <= limit:
        return text
    head = (limit - 1) // 2
    return f"{text[:head]}…{text[head + 1 - limit :]}"


def escaped(text: str) -> str:
    shown = shortened(printable(shortened(text)))  # Escapes make a text longer again.
    return shown.translate(_ESCAPES).encode("ascii", "xmlcharrefreplace").decode()


def label_with_legend(title: str, swatches: Iterable[tuple[str, str]]) -> str:
    """Returns a label with a title over a row of texts, each on its colour."""
    cells = [f'<td bgcolor="{fill}"><font point-size="9">{escaped(text)}</font></td>' for text, fill in swatches]
    legend = f'<table border="0" cellborder="1" color="#b8c1ca" cellpadding="4"><tr>{"".join(cells)}</tr></table>'
    rows = f"<tr><td><b>{escaped(title.strip() or '?')}</b></td></tr><tr><td>{legend}</td></tr>"
    return f'<<table border="0" cellspacing="0" cellpadding="2">{rows}</table>>'


@functools.lru_cache(maxsize=4096)
def label(lines: tuple[Line, ...], *, left: bool = False) -> str:
    """Returns an HTML-like label. Quoted labels will not do: Graphviz garbles entities past U+FFFF in them."""
    parts = []
    for text, size, color, bold in lines:
        if not text.strip():
            continue
        part = f"<b>{escaped(text)}</b>" if bold else escaped(text)
        style = (f' point-size="{size}"' if size else "") + (f' color="{color}"' if color else "")
        parts.append(f"<font{style}>{part}</font>" if style else part)
    if len(parts) < 2:
        return f"<{parts[0]}>" if parts else '""'
    # Lines separated by <br/> touch, and sit above the middle.
    cell = '<td align="left">' if left else "<td>"
    rows = "".join(f"<tr>{cell}{part}</td></tr>" for part in parts)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'

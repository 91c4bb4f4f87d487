"""A table's grid and notes as plain text, HTML and Markdown."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence

from jaxloupe.core.columns import Entry, Grid
from jaxloupe.core.text import printable

_GAP = "  "
_MIN_CUT_WIDTH = 12
# Translucent, so that it suits light and dark themes.
_BAR_COLOR = "#e8873a66"
# Brackets are markup only before a parenthesis, and underscores only at the edge of a word.
_MARKUP = re.compile(r"[\\`*|~$]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])")


def as_text(grid: Grid, notes: Sequence[str], max_width: int | None) -> str:
    if not grid.lines:
        return "\n".join(notes)
    rows = _texts(grid)
    widths = _column_widths(rows, grid.is_numeric, max_width)
    lines = []
    for row in rows:
        cells = []
        for text, width, is_numeric in zip(row, widths, grid.is_numeric, strict=True):
            cells.append(text.rjust(width) if is_numeric else _shortened(text, width).ljust(width))
        lines.append(_GAP.join(cells).rstrip())
    return "\n".join([*lines, *notes])


def _texts(grid: Grid) -> list[list[str]]:
    """Returns the text of each cell, from the titles down to the total."""
    lines = [*grid.lines, grid.total] if grid.total else grid.lines
    return [grid.titles, *([entry.text for entry in line] for line in lines)]


def _column_widths(rows: list[list[str]], is_numeric: list[bool], max_width: int | None) -> list[int]:
    """Narrows the widest columns of text until the table fits. Numbers are never cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text_columns = [position for position in range(len(widths)) if not is_numeric[position]]
    gaps = len(_GAP) * (len(widths) - 1)
    while max_width and sum(widths) + gaps > max_width:
        widest = max(text_columns, key=lambda position: widths[position])
        if widths[widest] <= _MIN_CUT_WIDTH:
            break
        widths[widest] -= 1
    return widths


def _shortened(text: str, width: int) -> str:
    """Cuts out the middle, since a path or a type tells most at its ends."""
    if len(text) <= width:
        return text
    head = width // 2
    tail = width - head - 1
    return f"{text[:head]}…{text[len(text) - tail :]}"


def as_html(grid: Grid, notes: Sequence[str], heading: Sequence[str]) -> str:
    def row(tag: str, entries: Sequence[Entry]) -> str:
        cells = (_html_cell(tag, *pair) for pair in zip(entries, grid.is_numeric, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    head = row("th", [Entry(title) for title in grid.titles])
    body = "".join(row("td", line) for line in grid.lines)
    foot = f"<tfoot>{row('th', grid.total)}</tfoot>" if grid.total else ""
    table = f"<table><thead>{head}</thead><tbody>{body}</tbody>{foot}</table>"
    # Without these classes, notebooks typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{_paragraphs(heading)}{table}{_paragraphs(notes)}</div>'


def _paragraphs(texts: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


def _html_cell(tag: str, entry: Entry, is_numeric: bool) -> str:
    style = "text-align:right;white-space:nowrap" if is_numeric else "text-align:left"
    if entry.text.startswith(" "):  # The indent of a row in a tree.
        style += ";white-space:pre"
    if entry.bar:
        end = f"{min(entry.bar, 1):.1%}"
        style += f";min-width:6em;background:linear-gradient(90deg,{_BAR_COLOR} {end},transparent {end})"
    title = f' title="{entry.exact}"' if entry.exact else ""
    return f'<{tag} style="{style}"{title}>{html.escape(entry.text)}</{tag}>'


def as_markdown(grid: Grid, notes: Sequence[str]) -> str:
    rows = [[_escaped_markdown(text) for text in row] for row in _texts(grid)]
    alignments = ["---:" if is_numeric else ":---" for is_numeric in grid.is_numeric]
    rows.insert(1, alignments)
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([table, *map(_escaped_markdown, notes)])


def _escaped_markdown(text: str) -> str:
    words = text.lstrip(" ")
    indent = len(text) - len(words)
    escaped = _MARKUP.sub(r"\\\g<0>", html.escape(printable(words), quote=False))
    return "&nbsp;" * (2 * indent) + escaped

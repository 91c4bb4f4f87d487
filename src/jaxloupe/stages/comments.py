"""Comments beside the lines of a listing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jaxloupe.core.graph import Region, source_lines
from jaxloupe.core.origin import Frame
from jaxloupe.core.text import printable

_MAX_LINES = 3
# A longer line does not move the column of comments, which it would push out of sight.
_MAX_ALIGNED_WIDTH = 72


def lines_text(lines: Sequence[Frame]) -> str:
    """Returns the first few distinct source lines, and a count of the rest."""
    distinct = list(dict.fromkeys(map(str, lines)))
    more = f" and {len(distinct) - _MAX_LINES} more" if len(distinct) > _MAX_LINES else ""
    return ", ".join(distinct[:_MAX_LINES]) + more


def lines_by_key(main: Region) -> dict[Hashable, str]:
    """Maps the key of each operation to the text of its source lines."""
    return {node.key: lines_text(lines) for node, lines in source_lines(main) if node.kind == "operation"}


def with_comments(listing: list[tuple[str, str]], marker: str) -> str:
    """Joins pairs of code and comment into one text, with the comments lined up after `marker`."""
    widths = [len(code) for code, comment in listing if comment and len(code) <= _MAX_ALIGNED_WIDTH]
    column = max(widths, default=0)
    return "\n".join(
        f"{code:{column}}  {marker} {printable(comment)}" if comment else code for code, comment in listing
    )

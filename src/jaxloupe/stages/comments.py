"""Comments beside the lines of a listing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jaxloupe.core.graph import Region, source_lines
from jaxloupe.core.origin import Frame
from jaxloupe.core.text import printable

_MAX_LINES = 3


def lines_text(lines: Sequence[Frame]) -> str:
    distinct = list(dict.fromkeys(map(str, lines)))
    more = f" and {len(distinct) - _MAX_LINES} more" if len(distinct) > _MAX_LINES else ""
    return ", ".join(distinct[:_MAX_LINES]) + more


def lines_by_key(main: Region) -> dict[Hashable, str]:
    return {node.key: lines_text(lines) for node, lines in source_lines(main) if node.kind == "operation"}


def with_comments(listing: list[tuple[str, str]], marker: str) -> str:
    """Comments line up, except after lines so long that they would push the rest out of sight."""
    column = max((len(code) for code, comment in listing if comment and len(code) <= 72), default=0)
    return "\n".join(
        f"{code:{column}}  {marker} {printable(comment)}" if comment else code for code, comment in listing
    )

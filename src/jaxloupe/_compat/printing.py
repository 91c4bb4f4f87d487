"""Finding out which equations each line of JAX's listing of a Jaxpr shows.

JAX's printer reports the traceback of the equation behind each span of text. So a caller puts a `Comment` in place of
each traceback, and gets it back with the line.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe._compat.private import guarded

_COMMENT_FILE = "<comment>"


@dataclasses.dataclass(frozen=True)
class Comment:
    """Text that takes the place of an equation's traceback."""

    equation: int
    """A number that keeps apart the comments of different equations."""
    text: str

    def raw_frames(self) -> tuple[list[Any], list[int]]:
        """Poses as a traceback of one frame, whose function name holds the comment.

        Before JAX 0.10, the printer reports a frame of the traceback instead of the traceback itself.
        """
        name = f"{self.equation} {self.text}"
        code = (lambda: None).__code__.replace(co_filename=_COMMENT_FILE, co_name=name, co_qualname=name)
        return [code], [0]


class _Span(NamedTuple):
    start: int
    end: int
    source: Any


@guarded
def printed_with_sources(jaxpr: AnyJaxpr) -> Iterator[tuple[str, list[Any]]]:
    """Yields each line of JAX's listing with the tracebacks of the equations that it shows.

    The printer puts a short Jaxpr on one line. Such a line is split, so that each equation has room for a comment.
    """
    source_map: list[list[tuple[int, int, Any]]] = []
    text = jaxpr.pretty_print(use_color=False, source_map=source_map)
    for index, line in enumerate(text.split("\n")):
        reported = source_map[index] if index < len(source_map) else []
        spans = [_Span(start, end, _comment_or_source(source)) for start, end, source in reported]
        spans.sort(key=lambda span: span.start)
        yield from _one_equation_per_line(line, spans)


def _comment_or_source(source: Any) -> Any:
    """Recovers the comment from a frame that `Comment.raw_frames` made."""
    if getattr(source, "file_name", None) != _COMMENT_FILE:
        return source
    equation, _, text = source.function_name.partition(" ")
    return Comment(int(equation), text)


def _one_equation_per_line(line: str, spans: list[_Span]) -> Iterator[tuple[str, list[Any]]]:
    equations = [span for span in spans if line[: span.start].endswith((" let ", "; "))]
    are_nested = any(left.end > right.start for left, right in itertools.pairwise(equations))
    if len(equations) < 2 or are_nested:
        yield line, [span.source for span in spans]
        return
    indent = " " * (len(line) - len(line.lstrip()))
    yield line[: equations[0].start].rstrip(), [span.source for span in spans if span not in equations]
    for span in equations:
        yield f"{indent}    {line[span.start : span.end]}", [span.source]
    yield f"{indent} {line[equations[-1].end :]}", []

"""`Picture` and `write_graph`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxloupe.graph.model import Graph
from jaxloupe.render.files import check_writable, write_atomically
from jaxloupe.render.layout import DEFAULT_TIMEOUT, lay_out

if TYPE_CHECKING:
    import graphviz

_TEXT_SUFFIXES = (".gv", ".dot")
_DRAWN_SUFFIXES = (".svg", ".png", ".pdf")


class Picture:
    """A drawing of a program, which shows itself in a notebook. `show` and `Program.draw` make one."""

    def __init__(self, source: str, title: str) -> None:
        self._source = source
        self._title = title

    @property
    def source(self) -> str:
        """The DOT text."""
        return self._source

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the picture in the format that the suffix names, as `write_graph` does."""
        return write_graph(self, path)

    def to_graphviz(self) -> graphviz.Source:
        """The same DOT text as an object of the `graphviz` package."""
        import graphviz

        return graphviz.Source(self.source)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return {"image/svg+xml": lay_out(self.source, "svg").decode(), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Picture of {self._title}>"


def write_graph(
    graph: str | Graph | Picture, path: str | os.PathLike[str], *, timeout: float | None = DEFAULT_TIMEOUT
) -> Path:
    """Writes a graph to a file, as DOT text or drawn. If that fails, an older file stays as it was.

    Args:
        graph: DOT text, such as `dump_hlo_graph` returns, or a `Graph` or a `Picture`.
        path: Its suffix picks the format: `.gv` or `.dot` for text; `.svg`, `.png` or `.pdf`.
        timeout: Seconds that the layout may take, or None for no limit.

    Returns:
        The path written.

    Raises:
        ValueError: The suffix is none of those.
        JaxloupeError: Graphviz is missing, refuses the text or runs out of time; or the file cannot be written.

    Examples:
        >>> jl.write_graph(jl.dump_hlo_graph(jnp.sin, 1.0), "sin.svg").name
        'sin.svg'
    """
    if not isinstance(graph, str | Graph | Picture):
        raise TypeError(
            f"write_graph takes DOT text, a Graph or a Picture, not a {type(graph).__name__}."
            " For a Program, pass `program.draw()` or `program.graph()`."
        )
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
    timeout = None if timeout == math.inf else timeout
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _TEXT_SUFFIXES + _DRAWN_SUFFIXES:
        choices = ", ".join(_TEXT_SUFFIXES + _DRAWN_SUFFIXES)
        raise ValueError(f"Cannot tell a format from the name {path.name!r}. End it in one of {choices}.")
    check_writable(path)

    source = graph if isinstance(graph, str) else graph.to_dot() if isinstance(graph, Graph) else graph.source
    write_atomically(path, source.encode() if suffix in _TEXT_SUFFIXES else lay_out(source, suffix[1:], timeout))
    return path

"""Which lines of Python are in a loop. A stack alone cannot tell ten calls from one call that loops ten times."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings

from jaxloupe.core.origin import Frame

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def is_in_loop(frame: Frame) -> bool:
    """False if its source is not at hand."""
    if frame.file not in linecache.cache and os.path.exists(frame.file) and not os.path.isfile(frame.file):
        return False
    return frame.line in _looped_lines("".join(linecache.getlines(frame.file)))


@functools.lru_cache(maxsize=64)
def _looped_lines(source: str) -> frozenset[int]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(module):  # Outer nodes come first.
        if isinstance(node, _LOOPS):
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        elif isinstance(node, ast.FunctionDef):
            lines.difference_update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return frozenset(lines)

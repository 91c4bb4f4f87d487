"""The text of source files as it was when a function was traced."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import tokenize
import warnings
from importlib.machinery import SourceFileLoader
from types import CodeType

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.capture.frames import may_be_users
from jaxloupe.core.functions import with_inner_code
from jaxloupe.core.origin import Frame


class SourceFile(str):
    """A file's name that carries its text, so that every stage's frames have it."""

    lines: list[str]
    codes: dict[int, CodeType]
    """What ran of it, by `id`."""

    def line_of(self, frame: Frame) -> str:
        is_known = 0 < frame.line <= len(self.lines) and frame.function not in self.outdated
        return self.lines[frame.line - 1].strip() if is_known else ""

    @functools.cached_property
    def outdated(self) -> set[str]:
        """The functions that ran as they were imported, while the file had other text for them already."""
        if not os.path.isfile(self) or _is_rewritten(self):
            return set()
        try:
            with warnings.catch_warnings(action="ignore"):
                fresh = set(with_inner_code(compile("".join(self.lines), self, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            fresh = set()
        return {code.co_qualname for code in self.codes.values() if code not in fresh}


def source_files(jaxpr: jaxprs.AnyJaxpr) -> dict[str, SourceFile]:
    """The files on the stacks of its equations that may be the user's, read now."""
    tracebacks = {stacks.source_of(eqn)[0] for eqn in jaxprs.equations_in(jaxpr)}
    files: dict[str, SourceFile] = {}
    for code in stacks.codes_in(tracebacks):
        if may_be_users(name := code.co_filename):
            if name not in files:
                files[name] = file = SourceFile(name)
                file.lines, file.codes = _lines(name), {}
            files[name].codes[id(code)] = code
    return files


def quoted(frame: Frame) -> str:
    """The line that ran, or nothing if that is not known."""
    file = frame.file
    if not isinstance(file, SourceFile):
        return "" if may_be_users(file) else linecache.getline(file, frame.line).strip()
    return file.line_of(frame)


def _lines(name: str) -> list[str]:
    try:
        stat = os.stat(name)
        return _read(name, stat.st_mtime_ns, stat.st_size)
    except (OSError, SyntaxError, ValueError):
        return linecache.getlines(name)  # Notebooks and doctests keep their text there.


@functools.lru_cache(maxsize=256)
def _read(name: str, *version: int) -> list[str]:
    with tokenize.open(name) as file:
        return file.readlines()


def _is_rewritten(file: str) -> bool:
    """pytest and type checkers change a module's code as they import it, so it differs from its text anyway."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get("__file__") == file:
            return type(names.get("__loader__")) not in (SourceFileLoader, type(None))
    return False

"""Text that is safe to show, and the same in every process and on every machine."""

from __future__ import annotations

import re

# The addresses in `<function f at 0x7f>`, `<weakref at 0x7f; dead>` and NumPy's `Generator(PCG64) at 0x7F`.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-FX]+(?=>|[,; ][^<>\n]*>|[,;] [^\n]*>)|(?<=\)) at 0x[0-9A-FX]+\b")
# An absolute path to a Python file. The group is its bare name.
_SOURCE_FILE = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^/\\\n'"=,]+[/\\])*([^/\\\s]+\.py\b)""")
# What shows such a path to be a source position, as in `source_file="...`, `...:12` or `...", line 12`.
_BEFORE_SOURCE_FILE = re.compile(r"""(?:\b(?:source_file|file_?name|co_filename)=|\b[Ff]ile )\\?['"]?$""")
_AFTER_SOURCE_FILE = re.compile(r"""['"]?(?::\d|, (?:line )?\d|>)""")


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text) if "0x" in text else text


def stable(text: str) -> str:
    """Removes the addresses of objects, and the folders of source positions.

    A path or a number that stands alone is the user's own text, and stays.
    """
    text = without_addresses(text)
    return _SOURCE_FILE.sub(_bare_if_position, text) if ".py" in text else text


def _bare_if_position(path: re.Match[str]) -> str:
    before = path.string[max(path.start() - 20, 0) : path.start()]
    is_position = _AFTER_SOURCE_FILE.match(path.string, path.end()) or _BEFORE_SOURCE_FILE.search(before)
    return path[1] if is_position else path[0]


def printable(text: str) -> str:
    """Replaces control characters, which SVG cannot hold, by their Python escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def check_choice(what: str, value: object, choices: tuple[str, ...], hint: str = "") -> None:
    """Raises a `ValueError` that lists the choices, unless `value` is one of them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {what} {value!r}. Choose from {', '.join(map(repr, choices))}.{hint}")

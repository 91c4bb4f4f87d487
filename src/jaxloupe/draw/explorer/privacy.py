"""Leaving out the strings that a program's author wrote, such as the format of a `debug.print`."""

from __future__ import annotations

import re

from jaxloupe.core.cells import Cells
from jaxloupe.draw.labels import escaped

LEFT_OUT = "…"

_WITH_TEXT = ("fmt", "static_args", "attributes")
"""A string of one word is shown without quotes, so these count whatever they hold."""
_TEXT = re.compile(rf"""['"]|\b(?:{"|".join(_WITH_TEXT)})\b""")
_KEY_IN_PATH = re.compile(r"\['[^']*'\]")


def holds_text(value: str) -> bool:
    """Returns whether a printed value may quote a string. The keys in a path are names, and do not count."""
    return _TEXT.search(_KEY_IN_PATH.sub("", value)) is not None


def keys_with_text(cells: Cells) -> set[str]:
    """Returns the names of the attributes whose values are to be left out."""
    attributes = {pair for cell in cells.all for pair in cell.node.attributes}
    return {key for key, value in attributes if key in _WITH_TEXT or (key and holds_text(value))}


def without_values(dot: str, keys: set[str]) -> str:
    """Returns DOT text without the values of these attributes, each of which is the whole text of an element."""
    for key in keys:
        dot = re.sub(f"(?<=>)({re.escape(escaped(key))}=)[^<]*", rf"\1{escaped(LEFT_OUT)}", dot)
    return dot

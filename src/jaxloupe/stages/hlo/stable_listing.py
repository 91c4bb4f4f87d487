"""Making a listing of StableHLO or HLO the same on every machine, apart from the strings that the user put there."""

from __future__ import annotations

import re

from jaxloupe.core.text import stable

_STRING = r'"(?:[^"\\\n]|\\.)*"'
# The name of an attribute that holds the user's text. Strings match too, so that a name inside one is skipped.
_USERS_ATTRIBUTE = re.compile(
    rf'\b(?:backend_config|frontend_attributes|composite_attributes|result_info) ?= ?(?=["{{])|{_STRING}'
)
_STRING_OR_BRACE = re.compile(rf"{_STRING}|[{{}}]")


def stable_listing(text: str) -> str:
    """Returns the listing without addresses and folders, except in the values of the user's attributes."""
    return "\n".join(map(_stable_line, text.split("\n"))).rstrip()


def _stable_line(line: str) -> str:
    if ".py" not in line and "0x" not in line:
        return line
    pieces: list[str] = []
    copied_to = position = 0
    while match := _USERS_ATTRIBUTE.search(line, position):
        position = match.end()
        if match[0].startswith('"'):
            continue
        value_start = match.end()
        position = _end_of_value(line, value_start)
        pieces += [stable(line[copied_to:value_start]), line[value_start:position]]
        copied_to = position
    return "".join([*pieces, stable(line[copied_to:])])


def _end_of_value(line: str, start: int) -> int:
    """Returns the position after the string or the balanced braces that begin at `start`."""
    depth = 0
    for token in _STRING_OR_BRACE.finditer(line, start):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return token.end()
    return len(line)

"""Putting the user's lines beside a StableHLO listing."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxloupe.graph.origin import Frame, lines_of
from jaxloupe.tracing.comments import lines_text, with_comments
from jaxloupe.tracing.hlo_graph import OriginOfFrames

_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)$")
_LOCATION_OF_LINE = re.compile(r" loc\((#loc\d*)\)$")
_CALL_SITE = re.compile(r"callsite\((#loc\d*) at (#loc\d*)\)$")
_NAMED = re.compile(r'"(.*)"\((#loc\d*)\)$')
_FILE = re.compile(r'"(.*)":(\d+):\d+')
_FUNCTION = re.compile(r'\s*func\.func \w+ @("[^"]*"|[^(]+)\(')
_CALLEE = re.compile(r'(?:\bcall |decomposition = )@("[^"]*"|[\w$.]+)')


def with_source_lines(plain: str, located: str, origin_of: OriginOfFrames) -> str:
    """`located` is the same listing, with MLIR's locations."""
    aliases = dict(match.groups() for line in located.split("\n") if (match := _ALIAS.match(line)))
    codes = plain.split("\n")
    located_codes = [line for line in located.split("\n") if not _ALIAS.match(line)]

    # An operation with regions has its location after its last brace, but is named before its first.
    locations: dict[int, str] = {}
    opened: dict[int, int] = {}
    for index, line in enumerate(located_codes[: len(codes)]):
        depth = len(line) - len(line.lstrip())
        if not line.lstrip().startswith(("}", "^", "cond {", "reducer(")):
            opened[depth] = index
        if location := _LOCATION_OF_LINE.search(line):
            start = opened.get(depth, index) if line.lstrip().startswith("}") else index
            locations[start] = location[1]

    origins = {location: origin_of(_frames(location, aliases)) for location in set(locations.values())}
    callers: dict[str, dict[Frame, None]] = {}
    comments: dict[int, str] = {}
    # A function may be listed before one of its callers, so go round until its lines are all known.
    while True:
        known = sum(map(len, callers.values()))
        inherited: Sequence[Frame] = ()
        for index, code in enumerate(codes):
            if function := _FUNCTION.match(code):
                inherited = tuple(callers.get(function[1], ()))
            elif index in locations and not code.lstrip().startswith(
                ("module ", "return", "stablehlo.return")
            ):
                lines = lines_of(origins[locations[index]], inherited)
                comments[index] = lines_text(lines)
                for callee in _CALLEE.findall(code):
                    callers.setdefault(callee, {}).update(dict.fromkeys(lines))
        if sum(map(len, callers.values())) == known:
            return with_comments([(code, comments.get(index, "")) for index, code in enumerate(codes)], "//")


def _frames(location: str, aliases: dict[str, str]) -> list[tuple[str, int, str]]:
    """Outermost first. A frame is a name around a file position; names around anything else are scopes."""
    frames, pending = [], [location]
    while pending:
        text = aliases.get(pending.pop(), "")
        if site := _CALL_SITE.match(text):
            pending += site.groups()
        elif named := _NAMED.match(text):
            if position := _FILE.match(aliases.get(named[2], "")):
                frames.append((position[1], int(position[2]), named[1]))
            else:
                pending.append(named[2])
    return frames

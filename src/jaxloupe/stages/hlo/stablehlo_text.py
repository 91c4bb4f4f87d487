"""Puts the user's lines beside a StableHLO listing.

MLIR ends an operation with `loc(#loc7)`, and defines that alias on a line of its own: `#loc7 = loc(...)`.
"""

from __future__ import annotations

import collections
import functools
import graphlib
import re

from jaxloupe.core.origin import Frame, Origin, lines_of
from jaxloupe.stages.comments import lines_text, with_comments
from jaxloupe.stages.hlo.carrier import Callers, OriginCarrier, RawFrame

_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)$")
_LOCATION_OF_LINE = re.compile(r" loc\((#loc\d*)\)$")
_CALL_SITE = re.compile(r"callsite\((#loc\d*) at (#loc\d*)\)$")
_NAMED = re.compile(r'"(.*)"\((#loc\d*)\)$')
_FILE = re.compile(r'"(.*)":(\d+):\d+')
_FUNCTION = re.compile(r'\s*func\.func \w+ @("[^"]*"|[^(]+)\(')
_CALLEE = re.compile(r'(?:\bcall |decomposition = )@("[^"]*"|[\w$.]+)')


def with_source_lines(plain: str, located: str, carrier: OriginCarrier) -> str:
    """Returns the listing `plain` with source lines as comments. `located` is the same one with MLIR's locations."""
    lines = plain.split("\n")
    aliases, located_lines = {}, []
    for line in located.split("\n"):
        alias = _ALIAS.match(line)
        if alias:
            aliases[alias[1]] = alias[2]
        else:
            located_lines.append(line)
    locations = _locations(located_lines[: len(lines)])
    functions = _operations_by_function(lines, locations)

    @functools.cache
    def read(location: str, callers: Callers) -> tuple[Origin, Callers]:
        return carrier.read(_frames(location, aliases), callers)

    # An operation in a library function has no line of the user's, so it inherits those of its callers.
    callers: dict[str, Callers] = collections.defaultdict(frozenset)
    called_from: dict[str, dict[Frame, None]] = collections.defaultdict(dict)
    comments: dict[int, str] = {}
    for name in _callers_first(functions, lines):
        inherited = tuple(called_from[name])
        for index in functions.get(name, ()):
            origin, inner_callers = read(locations[index], callers[name])
            source_lines = lines_of(origin, inherited)
            comments[index] = lines_text(source_lines)
            for callee in _CALLEE.findall(lines[index]):
                callers[callee] |= inner_callers
                called_from[callee].update(dict.fromkeys(source_lines))
    return with_comments([(line, comments.get(index, "")) for index, line in enumerate(lines)], "//")


def _locations(located_lines: list[str]) -> dict[int, str]:
    """Maps the index of each operation's first line to the alias of its location.

    An operation with regions has its location after its last brace, which is indented as its first line is.
    """
    locations: dict[int, str] = {}
    latest_start_by_indent: dict[int, int] = {}
    for index, line in enumerate(located_lines):
        code = line.lstrip()
        indent = len(line) - len(code)
        if not code.startswith(("}", "^", "cond {", "reducer(")):
            latest_start_by_indent[indent] = index
        location = _LOCATION_OF_LINE.search(line)
        if location:
            start = latest_start_by_indent.get(indent, index) if code.startswith("}") else index
            locations[start] = location[1]
    return locations


def _operations_by_function(lines: list[str], locations: dict[int, str]) -> dict[str, list[int]]:
    """Maps the name of each function to the indices of its lines that get a comment."""
    functions: dict[str, list[int]] = {}
    name = None
    for index, line in enumerate(lines):
        header = _FUNCTION.match(line)
        if header:
            name = header[1]
            functions[name] = []
        elif name is not None and index in locations and not line.lstrip().startswith(("return", "stablehlo.return")):
            functions[name].append(index)
    return functions


def _callers_first(functions: dict[str, list[int]], lines: list[str]) -> list[str]:
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, indices in functions.items():
        sorter.add(name)
        for index in indices:
            sorter.add(name, *_CALLEE.findall(lines[index]))
    return list(sorter.static_order())[::-1]


def _frames(location: str, aliases: dict[str, str]) -> list[RawFrame]:
    """Returns the call stack in a location, outermost first.

    A frame is a name around a file position. A name around anything else is a scope, and is skipped.
    """
    frames, pending = [], [location]
    while pending:
        text = aliases.get(pending.pop(), "")
        call_site = _CALL_SITE.match(text)
        named = _NAMED.match(text)
        if call_site:
            pending += call_site.groups()  # The callee and then the caller, so that the caller is taken first.
        elif named:
            name, inner_location = named.groups()
            position = _FILE.match(aliases.get(inner_location, ""))
            if position:
                frames.append((position[1], int(position[2]), name))
            else:
                pending.append(inner_location)
    return frames

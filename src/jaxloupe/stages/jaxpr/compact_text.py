"""A short listing of a Jaxpr's graph, which leaves out what differs between JAX versions."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxloupe.core.graph import Node, Operand, Port, Region
from jaxloupe.core.text import printable
from jaxloupe.stages.comments import with_comments

_WIDTH = 88
_INDENT = "  "


class _BodyRef(NamedTuple):
    title: str
    listing: int
    """The number of the body's listing."""
    is_function: bool = False
    """A function is listed once. Loop bodies and branches are listed wherever they run."""


class _Statement(NamedTuple):
    code: str
    comment: str = ""
    bodies: tuple[_BodyRef, ...] = ()


class _Listing(NamedTuple):
    inputs: tuple[str, ...]
    statements: tuple[_Statement, ...]


def compact_text(
    main: Region, lines: Mapping[Any, str], constant_text: Callable[[Any], str] | None = None, shardings: bool = False
) -> str:
    """Returns the compact listing of a graph.

    `lines` has the source lines to show, by the id of the equation. `constant_text` gives the value of a constant.
    """
    return _Printer(main, lines, constant_text, shardings).text()


def _fresh_names(taken: set[str]) -> Iterator[str]:
    """Yields `a`, `b`, ..., `aa`, `ab`, ..., without the names that are taken or would read as numbers."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            name = "".join(letters)
            if name not in taken and name not in ("inf", "nan"):
                yield name


class _Printer:
    """Lists each region, and then prints the listings from the main one down.

    Which equal bodies JAX shares depends on its caches, so bodies count as the same if their listings are equal.
    """

    def __init__(
        self, main: Region, lines: Mapping[Any, str], constant_text: Callable[[Any], str] | None, shardings: bool
    ) -> None:
        self._main = main
        self._lines = lines
        self._constant_text = constant_text
        self._shardings = shardings
        self._listings: list[_Listing] = []
        self._number_by_listing: dict[_Listing, int] = {}
        self._number_by_region: dict[Region, int] = {}
        self._printed_titles: dict[_BodyRef, str] = {}
        self._title_counts: Counter[str] = Counter()

    def text(self) -> str:
        number = self._listing_number(self._main)
        self._listings = list(self._number_by_listing)
        return with_comments(list(self._print(_BodyRef(printable(self._main.name), number), "")), "#")

    def _listing_number(self, region: Region) -> int:
        if region not in self._number_by_region:
            listing = self._listing(region)
            self._number_by_region[region] = self._number_by_listing.setdefault(listing, len(self._number_by_listing))
        return self._number_by_region[region]

    def _listing(self, region: Region) -> _Listing:
        is_main = region is self._main
        used = set(region.results)
        for node in region.nodes:
            used.update(node.operands)
        argument_names = {region.nodes[index].name for index in region.inputs} if is_main else set()
        fresh = _fresh_names(argument_names)
        names: dict[Operand, str] = {}
        inputs, statements = [], []
        for index, node in enumerate(region.nodes):
            if node.kind == "output":
                continue
            results = []
            for position, result_type in enumerate(node.types):
                port = Port(index, position)
                if node.kind == "constant" or (node.kind == "input" and is_main):
                    names[port] = printable(node.name)
                else:
                    names[port] = next(fresh) if port in used else "_"
                results.append(f"{names[port]}: {result_type.sharded_text if self._shardings else result_type}")
            if node.kind == "input":
                inputs += results
            else:
                statements.append(self._statement(node, results, names))
        returned = ", ".join(names.get(result, str(result)) for result in region.results)
        return _Listing(tuple(inputs), (*statements, _Statement(f"return {returned}".rstrip())))

    def _statement(self, node: Node, results: list[str], names: dict[Operand, str]) -> _Statement:
        name = node.name if node.kind == "operation" else ""
        details = [printable(name)] if name else []
        details += [f"{key}={value}" for key, value in node.attributes]
        words = [f"{node.op}[{' '.join(details)}]" if details else node.op]
        words += [names.get(operand, str(operand)) for operand in node.operands]
        if node.kind == "constant" and self._constant_text:
            words.append(self._constant_text(node.params["value"]))
        code = " ".join(words)
        if results:
            code = f"{', '.join(results)} = {code}"
        is_function = bool(name) and len(node.bodies) == 1
        bodies = tuple(
            _BodyRef(printable(name) if is_function else body.role, self._listing_number(body.region), is_function)
            for body in node.bodies
        )
        return _Statement(code, self._lines.get(node.key, ""), bodies)

    def _print(self, body: _BodyRef, indent: str) -> Iterator[tuple[str, str]]:
        """Yields the code and the comment of each line of a body."""
        title, listing = body.title, self._listings[body.listing]
        if body in self._printed_titles:
            yield f"{indent}{self._printed_titles[body]} as above", ""
            return
        if body.is_function:
            self._title_counts[title] += 1
            count = self._title_counts[title]
            if count > 1:
                title = f"{title} #{count}"
            self._printed_titles[body] = title

        header = f"{indent}{title}({', '.join(listing.inputs)}):"
        if len(header) <= _WIDTH:
            yield header, ""
        else:
            yield f"{indent}{title}(", ""
            for entry in listing.inputs:
                yield f"{indent}{_INDENT * 2}{entry},", ""
            yield f"{indent}):", ""
        for code, comment, bodies in listing.statements:
            yield indent + _INDENT + code, comment
            for inner in bodies:
                yield from self._print(inner, indent + _INDENT * 2)

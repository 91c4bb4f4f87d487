"""From the text of a pin to terms. Every later release must go on reading format 1."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from jaxloupe.analysis.diff.terms import Block, Constant, Described, Result, Term, Value
from jaxloupe.analysis.pins.constants import read_array, read_owners_comment, read_scalar
from jaxloupe.analysis.pins.words import (
    DIGEST,
    EFFECT,
    FORMAT,
    INDENT,
    TITLE,
    WEAK,
    WORD,
    Pin,
    implied_parameters,
    text_of,
)
from jaxloupe.core.text import printable
from jaxloupe.errors import LoadError
from jaxloupe.pytree.leaves import shortened
from jaxloupe.version import __version__

_REMEDY = "Restore it, or write it again with JAXLOUPE_UPDATE_PINS=1."
_MARKER = re.compile(r"([<=>|])\1{6}")
_VERSIONS = re.compile(r"written with JAX (\S+) on Python (\S+)")
_END = re.compile(r"end of (\d+) statements, (about )?(\d+) FLOPs")

_TYPES = rf"({WORD}(?: {WORD})*)"
_BLOCK = re.compile(rf"in {_TYPES}:")
_CONSTANT = re.compile(rf"const (%\w+): ({WORD}) = ({DIGEST}|\[.*\])")
_INPUT_OR_OUTPUT = re.compile(rf"(input|output) ({WORD}): {_TYPES}(?: = (.+))?")
_OPERATION = re.compile(rf"(?:do|(%\w+|_): {_TYPES} =) ({WORD})(?: (.+))?")
_ARGUMENT = re.compile(
    rf"(?:(?P<effect>{re.escape(EFFECT)})"
    rf"|(?P<key>{WORD})=(?=\S)(?P<text>{WORD})?(?P<digest>{DIGEST})?"
    rf"|(?P<number>{WORD}):(?P<dtype>\w+)"
    rf"|(?:(?P<value>%\w+)(?:\.(?P<position>\d+))?|(?P<input>{WORD}))(?:\^(?P<depth>\d+))?(?P<done>!)?)(?: |$)"
)


def read_pin(path: Path) -> Pin:
    try:
        return parsed_pin(path.read_bytes(), path)
    except OSError as error:
        raise LoadError(f"Cannot read the pin {path}: {error.strerror or error}.") from error


def parsed_pin(content: bytes, path: Path) -> Pin:
    def refusal(cause: str, remedy: str = _REMEDY) -> LoadError:
        return LoadError(f"Cannot read the pin {path}: {cause}. {remedy}")

    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise refusal("it is damaged, or was saved in another encoding than UTF-8") from None
    # Line ends of every kind are escaped inside names and strings.
    lines = [(number, line.rstrip()) for number, line in enumerate(text.splitlines(), 1)]
    row_digests = _row_digests(lines)
    lines = [(number, line) for number, line in lines if line and not line.lstrip().startswith("#")]
    if marked := next((number for number, line in lines if _MARKER.match(line)), None):
        raise refusal(f"line {marked} has a merge conflict marker", "Write it again with JAXLOUPE_UPDATE_PINS=1.")
    if not lines:
        raise refusal("it is empty")
    if not (title := re.fullmatch(rf"{TITLE} ([1-9]\d{{0,8}})", lines[0][1])):
        raise refusal(f"it is damaged or is not a pin, since its first line is not `{TITLE} {FORMAT}`")
    if int(title[1]) > FORMAT:
        cause = f"it has the newer format {title[1]}, and jaxloupe {__version__} reads up to format {FORMAT}"
        raise refusal(cause, "Upgrade jaxloupe.")
    if not (end := _END.fullmatch(lines[-1][1])):
        raise refusal("it is truncated or damaged, since its last line is not `end of ...`")
    if not (versions := _VERSIONS.fullmatch(lines[1][1])):
        raise refusal(f"it is damaged, since line {lines[1][0]} is not `written with JAX ...`")
    reader = _Reader()
    for number, line in lines[2:-1]:
        try:
            reader.read(line, row_digests.get(number))
        except ValueError as error:
            raise refusal(f"line {number} is damaged ({printable(shortened(str(error), 120))})") from None
    if reader.count != int(end[1]):
        raise refusal(f"it is damaged, since it has {reader.count} statements and its last line says {end[1]}")
    return Pin(reader.terms, versions[1], versions[2], int(end[3]), not end[2])


def _row_digests(lines: list[tuple[int, str]]) -> dict[int, dict[int, str]]:
    """Returns what the comments say of each member, by the number of the line that they follow."""
    found: dict[int, dict[int, str]] = {}
    statement = 0
    for number, line in lines:
        if digests := read_owners_comment(line):
            found.setdefault(statement, {}).update(digests)
        elif line:
            statement = number
    return found


class _Reader:
    def __init__(self) -> None:
        self.terms: list[Term] = []
        self.count = 0
        self._stacks: defaultdict[str, list[Term | Constant]] = defaultdict(list)
        self._open = [Block()]
        self._ownerless: defaultdict[Block, list[Block]] = defaultdict(list)
        self._ends = Counter[str]()
        self._last_effect: Term | None = None

    def read(self, line: str, row_digests: dict[int, str] | None) -> None:
        code = line.lstrip(" ")
        depth, rest = divmod(len(line) - len(code), len(INDENT))
        if rest or depth >= len(self._open):
            raise ValueError("its indentation is wrong")
        del self._open[depth + 1 :]
        if found := _BLOCK.fullmatch(code):
            outer = self._open[-1]
            self._open.append(Block(f"{outer.place}/{' '.join(map(text_of, re.findall(WORD, found[1])))}"))
            self._ownerless[outer].append(self._open[-1])
            return
        self.count += 1
        if found := _CONSTANT.fullmatch(code):
            self._stacks[found[1]].append(read_array(found[3], text_of(found[2]))._replace(row_digests=row_digests))
        elif found := _INPUT_OR_OUTPUT.fullmatch(code):
            op, name = found[1], text_of(found[2])
            term = self._term(op, found[3], found[4], implied_parameters(op, self._ends[op], name), name)
            if len(term.operands) != (op == "output") or len(term.types) != 1:
                raise ValueError(f"this is no {op}: {code}")
            self._ends[op] += 1
            if op == "input":
                self._stacks[found[2]].append(term)
        elif (found := _OPERATION.fullmatch(code)) and text_of(found[3]) not in ("input", "output"):
            term = self._term(text_of(found[3]), found[2] or "", found[4], {})
            if found[1] not in (None, "_"):
                self._stacks[found[1]].append(term)
            for block in self._ownerless.pop(term.scope, ()):
                block.owner = term
        else:
            raise ValueError(f"this is no statement: {code}")

    def _term(self, op: str, written_types: str, arguments: str | None, params: dict[str, str], name: str = "") -> Term:
        types = tuple(text_of(own) + weak for own, weak in re.findall(rf"({WORD})( {re.escape(WEAK)})?", written_types))
        operands: list[Value] = []
        done: set[tuple[int, str]] = set()
        has_effects, start = False, 0
        while arguments and start < len(arguments):
            if not (found := _ARGUMENT.match(arguments, start)):
                raise ValueError(f"this is no operand or parameter: {arguments[start:]}")
            start = found.end()
            if found["effect"]:
                has_effects = True
            elif found["key"]:
                text = text_of(found["text"] or "")
                params[text_of(found["key"])] = Described(found["digest"] or text, text)
            elif found["number"]:
                operands.append(read_scalar(found["number"], found["dtype"]))
            else:
                key, depth = found["value"] or found["input"], int(found["depth"] or 0)
                operands.append(self._value(key, depth, int(found["position"] or 0)))
                done |= {(depth, key)} if found["done"] else set()
        for depth, key in sorted(done, reverse=True):
            del self._stacks[key][-1 - depth]
        after = self._last_effect if has_effects else None
        params = dict(sorted(params.items()))
        term = Term(op, params, types, operands, self._open[-1], name=name, has_effects=has_effects, after=after)
        self._last_effect = term if has_effects else self._last_effect
        self.terms.append(term)
        return term

    def _value(self, name: str, depth: int, position: int) -> Value:
        if depth >= len(self._stacks[name]):
            raise ValueError(f"no line before it makes {name}")
        made = self._stacks[name][-1 - depth]
        if isinstance(made, Constant):
            return made
        if position >= len(made.types):
            raise ValueError(f"{name} has no result {position}")
        return Result(made, position)

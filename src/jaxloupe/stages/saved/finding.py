"""Finding the one module in a text, among whatever else a program printed."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple, cast

TextFormat = Literal["hlo", "stablehlo", "dot"]

KINDS = "jaxloupe opens HLO text and protos, StableHLO and DOT."

# Fragments of the patterns below. Quantifiers are possessive (`*+`, `++`), so that a huge log takes linear time.
_COMMENT = r"//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_GAP = rf"(?:\s+|{_COMMENT})*+"
_STRING = r'"(?:[^"\\\n]+|\\.)*+"'
# The header of an HLO computation, and its first instruction up to the shape: `%f (a: f32[]) -> f32[] { %a = f32[`.
_COMPUTATION = r"(?:ENTRY\s+)?%?[\w.\-]++\s*+(?:\([^{\n]*\{[^\n]*+|\{)\s*+(?:ROOT )?%?[\w.\-]+ = \(*\w+\["
# The start of an MLIR alias: `#loc1 = loc(`.
_ALIAS = r"[#!][\w.]+ = (?:loc\(|#|!|[\w.]+<)"
# What follows `digraph` in DOT: an optional name, and a brace that does not open a printed dict.
_GRAPH = r'\s*+(?:\w++|"[^"\n]*")?\s*+\{(?!\')'

# The start of a module anywhere in a log. The name of the group is the format. Each has two alternatives: a short
# one for the start of a line, and a stricter one for the middle, as after `print("IR:", text)`.
_START = re.compile(
    rf"(?P<hlo>^[ \t]*+HloModule [\w.\-]++(?:,|:?$)"
    rf"|HloModule [\w.\-]++(?:, \w+=(?:(?!HloModule)[^\n])*+)?\s*+(?:FileNames\n|{_COMPUTATION}))"
    rf'|(?P<stablehlo>^[ \t]*+(?:{_ALIAS}|module\s*+(?:attributes\s*)?\{{|"builtin\.module"\()'
    rf"|#loc\d* = loc\(|module @(?:[\w.$\-]++|{_STRING})\s*+(?:attributes\s*)?\{{)"
    rf"|(?P<dot>^[ \t]*+(?i:(?:strict\s+)?(?:di)?graph){_GRAPH}|(?:strict )?digraph {_GRAPH})",
    re.MULTILINE,
)
# Looser starts, for the top of a file only. Further down, they would be part of a module that has lost its beginning.
_START_OF_FILE = re.compile(
    rf"(?P<hlo>HloModule\b|ENTRY\s+%?[\w.\-]+\s*[({{]|%[\w.\-]+ [({{])"
    r"|(?P<stablehlo>module\s*(?:@|\{|attributes)|#\w+ = (?=[^\n]*+\s*(?:#\w+ = |module|func))"
    r'|func\.func\b|"builtin\.module")'
    rf"|(?P<dot>(?i:(?:strict\s+)?(?:di)?graph){_GRAPH})"
)
# A line that can only be inside a module.
_MIDDLE = re.compile(r"^[ \t]*+(?:ENTRY |func\.func |ROOT %?[\w.\-]+ = )", re.MULTILINE)
_ENTRY = re.compile(r"^[ \t]*+(?:(?P<entry>ENTRY\s)|HloModule )", re.MULTILINE)
_ALIASES = re.compile(rf"(?:{_GAP}[#!][A-Za-z_][\w.]* = [^\n]*)*+")
_LOCATIONS = re.compile(rf"(?:{_GAP}{_ALIAS}[^\n]*|{_GAP}#loc\d*[ =lo]*\Z)*+")
_SPACE = re.compile(_GAP)
_BRACE = re.compile(r"^[ \t]*+(?P<first_on_line>\})|[{}]", re.MULTILINE)
_CLOSERS = {"{": "}", "(": ")", "<": ">"}

# What matters for matching brackets: the brackets, and the strings and comments that may hide some.
# A string that is left open ends with its line, so that one lost quote does not turn the rest inside out.
_TOKEN = re.compile(rf'(?<==)"(?s:[^"\\]+|\\.)*+"(?=[,\s}}])|{_STRING}?|{_COMMENT}|(?:attributes\s*|<)?\{{|[}}()]')
_DOT_TOKEN = re.compile(rf'(?s:"(?:[^"\\]+|\\.)*+"?)|{_COMMENT}|^#[^\n]*|[{{}}<]', re.MULTILINE)
_HTML_TOKEN = re.compile("[<>]")
# Braces around MLIR attributes or properties, or around the layout in an HLO shape.
_NOT_A_BODY = re.compile(r"attributes|<|(?<=\])\{[\d:}]")
# What may follow a closing brace and still belong to its block.
_REST_OF_BLOCK = re.compile(rf"(?: loc\([^\n]*|\s*:\s*\(\) -> \(\)[^\n]*|,\s*execution_thread={_STRING}|\s*#-\}})?")
_NEXT_BLOCK = {
    "hlo": re.compile(rf"{_GAP}{_COMPUTATION}"),
    "stablehlo": re.compile(rf"{_GAP}(?:func\.func\b|\{{-#)"),
}


class ModuleText(NamedTuple):
    format: TextFormat
    text: str
    first_line: int


def find_module(content: str) -> ModuleText:
    """Returns the module in a text. Raises LookupError with the cause, unless there is exactly one whole module."""
    return _Finder(content).module()


class _Finder:
    def __init__(self, content: str) -> None:
        # Windows adds carriage returns, a byte order mark and, when files are joined, an end-of-file mark.
        content = re.sub(r"\r(?<!\r\r)\r*+\n", "\n", content).lstrip("\ufeff").rstrip("\x1a")
        self._text = content.replace("\r", "\n")
        # A progress bar returns to the start of its line, and editors count no new line for that.
        self._text_for_numbering = content if "\n" in content else self._text

    def _line_at(self, position: int) -> int:
        return self._text_for_numbering.count("\n", 0, position) + 1

    def module(self) -> ModuleText:
        text = self._text
        first = self._skip(_SPACE, 0)
        match = _START_OF_FILE.match(text, first) or _START.search(text, first)
        if match is None:
            raise LookupError(self._why_no_module(first))
        kind, start = cast(TextFormat, match.lastgroup), match.start()
        end = self._module_end(kind, start)
        other = _START.search(text, end)
        if other:
            raise LookupError(
                f"it holds more than one module, on lines {self._line_at(start)} and {self._line_at(other.start())}."
                " Save each in a file of its own."
            )
        self._check_no_stray_brace(end)
        # Comments are part of the module, unless log lines stand with them.
        if start == first:
            start = 0
        if self._skip(_SPACE, end) == len(text):
            module = text[start:]
        else:
            module = text[start:end] + "\n"
        return ModuleText(kind, module, self._line_at(start))

    def _skip(self, pattern: re.Pattern[str], position: int) -> int:
        """Returns the position after `pattern` if that matches here, and otherwise `position`."""
        match = pattern.match(self._text, position)
        return match.end() if match else position

    def _line_end(self, position: int) -> int:
        newline = self._text.find("\n", position)
        return len(self._text) if newline < 0 else newline

    def _why_no_module(self, first: int) -> str:
        """Says what the text is instead. `first` is the first position that is neither space nor comment."""
        text = self._text
        if not text or text.isspace():
            return "it is empty."
        middle = _MIDDLE.search(text)
        if middle:
            return f"line {self._line_at(middle.start())} is inside a module whose beginning is truncated or damaged."
        if text.startswith("let ", first) or "{ lambda " in text:
            return f"it is a Jaxpr listing, which JAX cannot read back. {KINDS}"
        return f"it is not a saved module: it starts with {text[first : first + 30]!a}, and none follows. {KINDS}"

    def _module_end(self, kind: TextFormat, position: int) -> int:
        """Returns the position after the module that starts at `position`."""
        if kind == "dot":
            return self._block_end(position, _DOT_TOKEN)
        if kind == "stablehlo":
            position = self._skip(_ALIASES, position)
        elif not self._text.startswith("ENTRY", position):
            # Cut between two computations, the text would parse, with the last of them as the program.
            entry = _ENTRY.search(self._text, self._line_end(position))
            if entry is None or not entry["entry"]:
                raise LookupError("it is truncated: it has no ENTRY computation.")
            position = entry.start()
        while True:
            position = self._block_end(position, _TOKEN)
            position = self._skip(_REST_OF_BLOCK, position)
            if kind == "stablehlo":
                position = self._skip(_LOCATIONS, position)
            if not _NEXT_BLOCK[kind].match(self._text, position):
                return position

    def _block_end(self, start: int, tokens: re.Pattern[str]) -> int:
        """Returns the position after the body of the computation, module or graph that starts at `start`."""
        text, position = self._text, start
        open_brackets: list[re.Match[str]] = []
        while True:
            in_html_label = bool(open_brackets) and open_brackets[-1][0] == "<"
            match = (_HTML_TOKEN if in_html_label else tokens).search(text, position)
            if match is None:
                break
            token, position = match[0], match.end()
            if token[0] in '"/#':  # A string or a comment.
                continue
            if token[-1] in _CLOSERS:
                open_brackets.append(match)
                continue
            opener = open_brackets.pop() if open_brackets else None
            if opener is None or _CLOSERS[opener[0][-1]] != token:
                return len(text)  # It is damaged, and the parser can best say how.
            if open_brackets:
                continue
            closes_body = token == "}" and not _NOT_A_BODY.match(text, opener.start())
            ends_generic_mlir = text.startswith(" : () -> ()", position)
            if closes_body or ends_generic_mlir:
                return position
        unclosed = open_brackets[0].start() if open_brackets else self._skip(_SPACE, start)
        raise LookupError(f"it is truncated: what opens on line {self._line_at(unclosed)} has no closing brace.")

    def _check_no_stray_brace(self, end: int) -> None:
        """Refuses a module that one brace too many has ended early. The rest of it would pass for log lines."""
        depth = 0
        line_end = self._line_end(end)
        for brace in _BRACE.finditer(self._text, end):
            if brace[0] == "{":
                depth += 1
            elif depth > 0:
                depth -= 1
            elif brace["first_on_line"] or brace.start() < line_end:
                raise LookupError(
                    f"it is damaged: the module ends on line {self._line_at(end - 1)}, so the brace on line"
                    f" {self._line_at(brace.start())} closes nothing."
                )

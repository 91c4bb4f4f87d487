"""From terms to the text of a pin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from jaxloupe.analysis.diff.terms import Block, Constant, Described, Result, Term, Value
from jaxloupe.analysis.pins.constants import constant_text, owners_comments
from jaxloupe.analysis.pins.names import Named, Stacks, give_names
from jaxloupe.analysis.pins.words import EFFECT, FORMAT, INDENT, TITLE, WEAK, Pin, implied_parameters, word
from jaxloupe.core.text import printable

_NO_LAYER = "outside the layers"


def pin_text(pin: Pin, layer_of: Callable[[Term], str]) -> str:
    writer = _Writer(pin.terms, layer_of)
    lines = [
        f"{TITLE} {FORMAT}",
        f"written with JAX {pin.jax_version} on Python {pin.python_version}",
        "",
        *writer.lines(),
        "",
        f"end of {writer.count} statements, {'' if pin.is_exact else 'about '}{pin.flops} FLOPs",
    ]
    return "\n".join(lines) + "\n"


def _key(value: Value) -> Hashable:
    """Arrays that merely have equal values get a line each, so that changing one leaves the others alone."""
    return value.term if isinstance(value, Result) else id(value)


def _is_inline(value: Value) -> bool:
    return isinstance(value, Constant) and value.is_scalar


class _Writer:
    def __init__(self, terms: list[Term], layer_of: Callable[[Term], str]) -> None:
        self._statements: list[tuple[Named, Term, Constant | None]] = []
        self._named: dict[Hashable, Named] = {}
        for term in terms:
            layer = layer_of(term)
            for operand in term.operands:
                # An array has a line of its own, so that it changes one line however many operations read it.
                if isinstance(operand, Constant) and not operand.is_scalar and _key(operand) not in self._named:
                    self._named[_key(operand)] = line = Named("const", (operand.text,), layer)
                    self._statements.append((line, term, operand))
            sources = tuple(self._named[_key(operand)] for operand in term.operands if not _is_inline(operand))
            is_input = term.op == "input"
            line = Named(word(term.name) if is_input else term.op, term.types, layer, sources, is_input)
            self._named[term] = line
            self._statements.append((line, term, None))
        give_names([line for line, _, _ in self._statements])
        self.count = len(self._statements)
        self._stacks, self._ends = Stacks(), Counter[str]()

    def lines(self) -> Iterator[str]:
        opened: list[Block] = []
        layer = ""
        for line, term, constant in self._statements:
            blocks = _blocks_around(term)
            for depth, block in enumerate(blocks):
                if opened[depth : depth + 1] != [block]:
                    title = block.place[len(blocks[depth - 1].place) * bool(depth) + 1 :]
                    opened[depth:] = [block]
                    yield f"{INDENT * depth}in {' '.join(map(word, title.split(' ')))}:"
            opened, indent = blocks, INDENT * len(blocks)
            if line.layer != layer and term.op != "output":
                layer = line.layer
                yield f"{indent}# {printable(layer) or _NO_LAYER}"
            marks = self._stacks.marks(line)
            if constant is None:
                yield indent + self._statement(line, term, marks)
            else:
                yield f"{indent}const {line.name}: {_types(line.types)} = {constant_text(constant)}"
                yield from (indent + comment for comment in owners_comments(constant))

    def _statement(self, line: Named, term: Term, marks: dict[Named, str]) -> str:
        params, words = dict(term.params), [self._operand(operand, marks) for operand in term.operands]
        is_end = term.op in ("input", "output")
        if is_end:
            implied = implied_parameters(term.op, self._ends[term.op], term.name)
            params = {key: value for key, value in params.items() if implied.get(key) != value}
            self._ends[term.op] += 1
        words += [f"{word(key)}={_parameter(value)}" for key, value in params.items()]
        words += [EFFECT] * term.has_effects
        if is_end:
            return f"{term.op} {word(term.name)}: {_types(term.types)}" + f" = {' '.join(words)}" * bool(words)
        call = " ".join([word(term.op), *words])
        return f"{line.name}: {_types(term.types)} = {call}" if term.types else f"do {call}"

    def _operand(self, value: Value, marks: dict[Named, str]) -> str:
        if isinstance(value, Constant) and value.is_scalar:
            return constant_text(value)
        line = self._named[_key(value)]
        position = f".{value.position}" if isinstance(value, Result) and len(line.types) > 1 else ""
        return line.name + position + marks[line]


def _blocks_around(term: Term) -> list[Block]:
    blocks = []
    while term.scope.owner is not None:
        blocks.append(term.scope)
        term = term.scope.owner
    return blocks[::-1]


def _types(types: tuple[str, ...]) -> str:
    return " ".join(word(own.removesuffix(f" {WEAK}")) + f" {WEAK}" * own.endswith(f" {WEAK}") for own in types)


def _parameter(value: str) -> str:
    if isinstance(value, Described):
        return (word(value.description) if value.description else "") + value
    return word(value)

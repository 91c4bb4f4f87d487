"""The ways in which a term can differ from its partner. Each holds data, and is put into words only to be shown."""

from __future__ import annotations

import dataclasses
from typing import Protocol

from jaxloupe._compat import jaxprs
from jaxloupe.analysis.diff.captured import MAX_NAMED_MEMBERS, MemberRows, UnequalElement
from jaxloupe.analysis.diff.terms import BODY_INPUTS, Block, Constant, Term, Value
from jaxloupe.core.units import first_few
from jaxloupe.pytree.leaves import shortened
from jaxloupe.pytree.members import place

_EXCERPT_MARGIN = 16


class Detail(Protocol):
    def in_words(self, arrow: str) -> str:
        """Returns a short phrase, with `arrow` between what was and what is."""


@dataclasses.dataclass(frozen=True)
class OtherOperation:
    before: str
    after: str

    def in_words(self, arrow: str) -> str:
        return f"{self.before} {arrow} {self.after}"


@dataclasses.dataclass(frozen=True)
class OtherParameter:
    key: str
    values: tuple[str, str] | None = None
    """Its value before and after, or None if only digests tell them apart."""
    is_comparable: bool = True
    """False if it holds something that cannot be looked into, and so may be the same after all."""

    def in_words(self, arrow: str) -> str:
        if not self.is_comparable:
            return f"its {self.key} could not be compared"
        if self.values is None:
            return f"its {self.key} differs"
        before, after = _excerpts(*self.values)
        return f"{self.key}: {before} {arrow} {after}"


@dataclasses.dataclass(frozen=True)
class OtherInSpecs:
    """An operand of a `shard_map` is split in another way."""

    def in_words(self, arrow: str) -> str:
        return "its in_specs differ"


@dataclasses.dataclass(frozen=True)
class OtherDestination:
    """An output is returned under another key, or updates another NNX argument."""

    old_name: str

    def in_words(self, arrow: str) -> str:
        return f"it was {self.old_name}"


@dataclasses.dataclass(frozen=True)
class OtherTypes:
    before: tuple[str, ...]
    after: tuple[str, ...]

    def in_words(self, arrow: str) -> str:
        return f"{', '.join(self.before)} {arrow} {', '.join(self.after)}"


@dataclasses.dataclass(frozen=True)
class OtherOperandCount:
    before: int
    after: int

    def in_words(self, arrow: str) -> str:
        return f"{self.before} {arrow} {self.after} operands"


@dataclasses.dataclass(frozen=True)
class SwappedOperands:
    def in_words(self, arrow: str) -> str:
        return "its operands are swapped"


@dataclasses.dataclass(frozen=True)
class OtherOperand:
    position: int | None
    """None for a term's only operand."""
    before: Value
    after: Value

    def in_words(self, arrow: str) -> str:
        before, after = _operand_name(self.before), _operand_name(self.after)
        if before == after:
            after = f"another {after}"
        return _at_operand(self.position, f"{before} {arrow} {after}")


@dataclasses.dataclass(frozen=True)
class OtherArrayType:
    """An operand is a captured array of another type."""

    position: int | None
    before: Constant
    after: Constant

    def in_words(self, arrow: str) -> str:
        words = f"captured {self.before.text} {arrow} {self.after.text}"
        if self.after.owners is not None:
            words += f", {place(self.after.owners.field)} of each {self.after.owners.noun}"
        return _at_operand(self.position, words)


@dataclasses.dataclass(frozen=True)
class OtherArrayValues:
    """An operand is a captured array of the same type, with other values."""

    position: int | None
    array_type: str
    element: UnequalElement | None
    members: MemberRows | None

    def in_words(self, arrow: str) -> str:
        subject = f"captured {self.array_type}" if self.members is None else _member_names(self.members)
        if self.element is None:
            return _at_operand(self.position, f"{subject}: other values")
        words = f"{subject}: {self.element.before!s} {arrow} {self.element.after!s}"
        if self.members is None:  # An index into a stack of members would only mislead.
            if self.element.position:
                words += f" at {list(self.element.position)}"
            if self.element.others:
                words += f" and {self.element.others:,} more"
        return _at_operand(self.position, words)


@dataclasses.dataclass(frozen=True)
class IncomparableArray:
    """An operand is captured, and cannot be looked into."""

    position: int | None
    array_type: str

    def in_words(self, arrow: str) -> str:
        return _at_operand(self.position, f"the captured {self.array_type} could not be compared")


@dataclasses.dataclass(frozen=True)
class OutlyingMembers:
    """A few members of a `Groups` no longer have the number that all of them shared."""

    members: MemberRows

    def in_words(self, arrow: str) -> str:
        return f"{_member_names(self.members)} now differs from the others"


@dataclasses.dataclass(frozen=True)
class OtherBlock:
    before: Block
    after: Block

    def in_words(self, arrow: str) -> str:
        return f"moved from {self.before.title or 'the top level'} to {self.after.title or 'the top level'}"


@dataclasses.dataclass(frozen=True)
class ReorderedEffect:
    def in_words(self, arrow: str) -> str:
        return "its effect comes in another order"


@dataclasses.dataclass(frozen=True)
class OtherWiring:
    """The two terms differ, and no more specific detail says how."""

    before: Term
    after: Term

    def in_words(self, arrow: str) -> str:
        if self.before.full_types == self.after.full_types:
            return "it is wired otherwise"
        return f"{signature_of(self.before)} {arrow} {signature_of(self.after)}"


def signature_of(term: Term) -> str:
    """Returns a whole term in a few words, such as `f32[3] = add(sub, 1.0)`."""
    types = shortened(", ".join(term.full_types))
    if term.name:
        return f"{term.name}: {types}"
    # The site of a body's input is the equation that has the body.
    bodies = jaxprs.bodies_of(term.site.eqn) if term.site and term.op not in BODY_INPUTS else []
    if bodies:
        call = f"{term.op} of {jaxprs.traced_name(bodies[-1].jaxpr) or 'a function'}"
    else:
        operands = ", ".join(map(_operand_name, term.operands))
        call = f"{term.op}({shortened(operands)})"
    return f"{types} = {call}" if types else call


def _operand_name(value: Value) -> str:
    if isinstance(value, Constant):
        return value.text
    term = value.term
    if term.name:
        return term.name
    return f"{term.op} #{value.position}" if len(term.types) > 1 else term.op


def _at_operand(position: int | None, words: str) -> str:
    return words if position is None else f"operand {position}: {words}"


def _member_names(members: MemberRows) -> str:
    """Returns words such as "`.effect.up` of member 3"."""
    field, noun = place(members.owners.field), members.owners.noun
    if not members.numbers:
        return f"{field} of some {noun}"
    if len(members.numbers) > 1:
        noun += "s"
    return f"{field} of {noun} {first_few(map(str, members.numbers), MAX_NAMED_MEMBERS)}"


def _excerpts(before: str, after: str) -> tuple[str, str]:
    """Shortens two values so that they can still be told apart."""
    if shortened(before) != shortened(after):
        return shortened(before), shortened(after)
    pairs = enumerate(zip(before, after, strict=False))
    first_difference = next((i for i, (old, new) in pairs if old != new), 0)
    start = max(first_difference - _EXCERPT_MARGIN, 0)
    end = start + 2 * _EXCERPT_MARGIN
    return f"...{before[start:end]}...", f"...{after[start:end]}..."

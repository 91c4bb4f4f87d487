"""Finding the edits between two programs, without what merely follows from them."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from jaxloupe._compat import jaxprs
from jaxloupe.analysis.diff import details
from jaxloupe.analysis.diff.alignment import pair_terms
from jaxloupe.analysis.diff.captured import changed_members, first_unequal_element, outlying_members
from jaxloupe.analysis.diff.details import Detail
from jaxloupe.analysis.diff.scalars import is_same_number_recast
from jaxloupe.analysis.diff.terms import (
    DERIVATIVE_RULE,
    INPUTS_AND_OUTPUTS,
    Constant,
    DescribedText,
    Result,
    Term,
    Value,
    fingerprint_of,
)
from jaxloupe.analysis.diff.updates import UPDATED_INPUT
from jaxloupe.capture.object_texts import has_unseen
from jaxloupe.stages.jaxpr.attributes import attributes_of

EditKind = Literal["added", "removed", "changed"]

_MAX_DETOUR = 2000


class Change(NamedTuple):
    """One edit, as data."""

    kind: EditKind
    term: Term
    """The term of the old program if it was removed, and otherwise that of the new."""
    details: tuple[Detail, ...] = ()
    """How a changed term differs."""
    first_user: Term | None = None
    """For a removed term: the first term of the new program that used it."""

    def in_words(self, arrow: str = "->") -> str:
        """Returns what was added or removed, or how the term has changed."""
        if self.kind != "changed":
            return details.signature_of(self.term)
        words = "; ".join(detail.in_words(arrow) for detail in self.details)
        return f"{self.term.name}: {words}" if self.term.name else words

    @property
    def detail(self) -> str:
        """The text of a diff's `detail` column."""
        return self.in_words()


def changes_between(old: list[Term], new: list[Term]) -> list[Change]:
    """Returns the edits in the order of the new program. There are none exactly if the fingerprints are equal."""
    if fingerprint_of(old) == fingerprint_of(new):
        return []
    comparison = _Comparison(old, new)
    # Leaving out what follows from an edit is a guess, which must not make different programs look the same.
    return comparison.changes(causes_only=True) or comparison.changes(causes_only=False)


class _Comparison:
    def __init__(self, old: list[Term], new: list[Term]) -> None:
        self._old, self._new = old, new
        self._partners = pair_terms(old, new)
        self._reported_arrays: set[tuple[str, str]] = set()
        """The old and the new digest of each captured array whose change has been listed."""
        self._has_same_outputs = all(term in self._partners for term in (*old, *new) if term.op == "output")
        self._reordered_effects = self._find_reordered_effects()
        self._old_inputs = {term.params["position"]: term for term in old if term.op == "input"}

    def changes(self, *, causes_only: bool) -> list[Change]:
        first_users = self._first_surviving_users()
        changes = []
        for term in self._old:
            if self._is_added_or_removed(term, causes_only):
                changes.append(Change("removed", term, first_user=first_users.get(term)))
        for term in self._new:
            partner = self._partners.get(term)
            if self._is_added_or_removed(term, causes_only):
                changes.append(Change("added", term))
            elif partner is not None and partner.digest != term.digest:
                find_details = self._details if causes_only else self._fallback_details
                term_details = tuple(find_details(partner, term))
                if term_details:
                    changes.append(Change("changed", term, term_details))
        if not changes:
            return []
        positions = {term: position for position, term in enumerate(self._new)}
        changes.sort(key=lambda change: positions.get(change.first_user or change.term, len(positions)))
        return [*self._newly_stacked_numbers(), *changes]

    def _newly_stacked_numbers(self) -> Iterator[Change]:
        """Yields a change where a number that all members of a `Groups` shared has become an array."""
        explained: set[str] = set()
        for term in self._old:
            explained.update(constant.digest for constant in term.constants() if not constant.is_scalar)
        explained |= {after for before, after in self._reported_arrays if before in explained}
        for term in self._new:
            for constant in term.constants():
                if constant.owners is None or constant.digest in explained:
                    continue
                explained.add(constant.digest)
                members = outlying_members(constant)
                if members is not None:
                    yield Change("changed", term, (details.OutlyingMembers(members),))

    def _is_added_or_removed(self, term: Term, causes_only: bool) -> bool:
        return term not in self._partners and not (causes_only and self._is_in_unpaired_body(term))

    def _is_in_unpaired_body(self, term: Term) -> bool:
        return term.block.owner is not None and term.block.owner not in self._partners

    def _first_surviving_users(self) -> dict[Term, Term]:
        """Returns, for each removed term, the first term of the new program whose partner depended on it."""
        first_users: dict[Term, Term] = {}
        for term in reversed(self._old):
            survivor = self._partners.get(term) or first_users.get(term)
            if survivor is not None:
                first_users.update((source, survivor) for source in term.sources() if source not in self._partners)
        return first_users

    def _find_reordered_effects(self) -> set[Term]:
        def is_paired_effect(term: Term) -> bool:
            return term.has_effects and term in self._partners and self._partners[term].has_effects

        old_order = [self._partners[term] for term in self._old if is_paired_effect(term)]
        new_order = [term for term in self._new if is_paired_effect(term)]
        reordered = set(new_order)
        for match in difflib.SequenceMatcher(None, old_order, new_order, autojunk=False).get_matching_blocks():
            reordered.difference_update(new_order[match.b : match.b + match.size])
        return reordered

    def _details(self, old: Term, new: Term) -> Iterator[Detail]:
        """Yields the differences between two partners that do not follow from a difference in their operands."""
        is_operation = new.op not in INPUTS_AND_OUTPUTS
        has_other_operand_types = list(map(_type_of, old.operands)) != list(map(_type_of, new.operands))

        if old.op != new.op:
            yield details.OtherOperation(old.op, new.op)
        elif is_operation and old.params != new.params:
            yield from _parameter_details(old, new, has_other_operand_types)
        elif new.op == "shard" and old.params != new.params:
            yield details.OtherInSpecs()
        elif new.op == "output" and self._has_same_outputs and self._has_other_destination(old, new):
            yield details.OtherDestination(old.name)

        is_same_operation = is_operation and old.op == new.op and old.params == new.params
        is_type_a_cause = (new.op == "input" or is_same_operation) and not has_other_operand_types
        if is_type_a_cause and old.full_types != new.full_types:
            yield details.OtherTypes(old.full_types, new.full_types)

        if len(old.operands) == len(new.operands):
            yield from self._operand_details(old, new)
        elif old.op == new.op and all(source in self._partners for source in (*old.sources(), *new.sources())):
            yield details.OtherOperandCount(len(old.operands), len(new.operands))

        if is_operation and self._has_moved(old, new):
            yield details.OtherBlock(old.block, new.block)
        if new in self._reordered_effects:
            yield details.ReorderedEffect()

    def _has_other_destination(self, old: Term, new: Term) -> bool:
        if old.params["path"] != new.params["path"]:
            return True
        if UPDATED_INPUT not in old.params:
            return UPDATED_INPUT in new.params
        # The input may have another position now, if arguments were added before it.
        new_input = self._partners.get(self._old_inputs[old.params[UPDATED_INPUT]])
        return new_input is not None and new_input.params["position"] != new.params.get(UPDATED_INPUT)

    def _has_moved(self, old: Term, new: Term) -> bool:
        if self._is_in_unpaired_body(old) or self._is_in_unpaired_body(new):
            return False  # The body's own addition or removal explains it.
        if old.block.owner is None:
            return new.block.owner is not None
        return self._partners[old.block.owner] is not new.block.owner or old.block.title != new.block.title

    def _operand_details(self, old: Term, new: Term) -> Iterator[Detail]:
        pairs = list(zip(old.operands, new.operands, strict=True))
        unequal = [i for i, (before, after) in enumerate(pairs) if not self._corresponds(before, after)]
        if len(unequal) == len(pairs) == 2 and all(map(self._corresponds, old.operands, reversed(new.operands))):
            if new.op != "add_any":
                yield details.SwappedOperands()
            return
        for i in unequal:
            before, after = pairs[i]
            position = i if len(pairs) > 1 else None
            if type(before) is not Constant or type(after) is not Constant or after.is_scalar:
                yield details.OtherOperand(position, before, after)
            elif (before.digest, after.digest) not in self._reported_arrays:
                # One captured array is one edit, however many operations read it.
                self._reported_arrays.add((before.digest, after.digest))
                yield _array_detail(position, before, after)

    def _corresponds(self, old: Value, new: Value) -> bool:
        """Tells whether two operands are the same, or differ only because of an edit that is listed elsewhere."""
        if old.digest == new.digest:
            return True
        if type(old) is Constant and type(new) is Constant:
            return is_same_number_recast(old, new)
        if type(old) is Result and type(new) is Result:
            if self._partners.get(old.term) is new.term:
                return old.position == new.position or len(old.term.types) != len(new.term.types)
            if old.term not in self._partners and new.term not in self._partners:
                return True
        return self._is_detour(old, new) or self._is_detour(new, old)

    def _is_detour(self, longer: Value, direct: Value) -> bool:
        """Tells whether added or removed terms lead from `longer` back to `direct`. A long search says yes."""
        goal = self._partners.get(direct.term) if type(direct) is Result else None
        pending = [longer]
        visited: set[Term] = set()
        while pending and len(visited) < _MAX_DETOUR:
            value = pending.pop()
            if value.digest == direct.digest or (type(value) is Result and value.term is goal):
                return True
            if type(value) is Result and value.term not in self._partners and value.term not in visited:
                visited.add(value.term)
                pending += value.term.operands
        return bool(pending)

    def _fallback_details(self, old: Term, new: Term) -> Iterator[Detail]:
        """Yields a detail for two partners that differ although none of their paired sources do."""
        paired_sources = (source for source in new.sources() if source in self._partners)
        if all(self._partners[source].digest == source.digest for source in paired_sources):
            yield details.OtherWiring(old, new)


def _type_of(operand: Value) -> str | None:
    """Returns None for a scalar constant, whose dtype follows from the other operands."""
    if isinstance(operand, Result):
        return operand.term.full_types[operand.position]
    return None if operand.is_scalar else operand.text


def _parameter_details(old: Term, new: Term, has_other_operand_types: bool) -> Iterator[Detail]:
    for key in {**old.params, **new.params}:
        before, after = old.params.get(key, "None"), new.params.get(key, "None")
        if before == after:
            continue
        is_comparable = not has_unseen(before) and not has_unseen(after)
        if key == DERIVATIVE_RULE and has_other_operand_types and is_comparable:
            continue  # The same rule has been traced for other types.
        if isinstance(before, DescribedText) or isinstance(after, DescribedText):
            before, after = getattr(before, "description", before), getattr(after, "description", after)
        elif not is_comparable:
            yield details.OtherParameter(key, is_comparable=False)
            continue
        elif "#" in before or "#" in after:  # A digest would tell a reader nothing.
            before, after = _listed_value(old, key), _listed_value(new, key)
        is_informative = before and after and before != after
        yield details.OtherParameter(key, (before, after) if is_informative else None)


def _listed_value(term: Term, key: str) -> str:
    """Returns a parameter as a compact listing shows it."""
    attributes = attributes_of(term.op, jaxprs.parameters_of(term.site.eqn)) if term.site else ()
    return dict(attributes).get(key, "None")


def _array_detail(position: int | None, old: Constant, new: Constant) -> Detail:
    if has_unseen(old.digest) or has_unseen(new.digest):
        return details.IncomparableArray(position, new.text)
    if old.text != new.text:
        return details.OtherArrayType(position, old, new)
    return details.OtherArrayValues(position, new.text, first_unequal_element(old, new), changed_members(old, new))

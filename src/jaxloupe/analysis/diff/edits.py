"""The edits between two programs, without what merely follows from them."""

from __future__ import annotations

import cmath
import difflib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from jaxloupe._compat import jaxprs
from jaxloupe.analysis.diff.alignment import aligned
from jaxloupe.analysis.diff.flatten import RULE
from jaxloupe.analysis.diff.members import changed_members, odd_members
from jaxloupe.analysis.diff.terms import BOUND, Constant, Described, Result, Term, Value, fingerprint_of
from jaxloupe.capture.object_texts import has_unseen
from jaxloupe.pytree.diff import differences
from jaxloupe.pytree.leaves import shortened
from jaxloupe.pytree.members import place
from jaxloupe.stages.jaxpr.attributes import attributes_of

Kind = Literal["added", "removed", "changed"]

_MAX_DETOUR = 2000


class Change(NamedTuple):
    kind: Kind
    term: Term
    """Of the old program if it was removed, and otherwise of the new."""
    detail: str
    near: Term | None = None
    """For a removed term: the first of the new program that used it."""


def changes_between(old: list[Term], new: list[Term]) -> list[Change]:
    if fingerprint_of(old) == fingerprint_of(new):
        return []
    comparison = _Comparison(old, new)
    # Whatever is left unsaid must follow from something that is said.
    return comparison.changes(brief=True) or comparison.changes(brief=False)


class _Comparison:
    def __init__(self, old: list[Term], new: list[Term]) -> None:
        self._old, self._new, self._partners = old, new, aligned(old, new)
        self._reported_arrays: set[tuple[str, str]] = set()
        self._has_same_outputs = all(term in self._partners for term in (*old, *new) if term.op == "output")
        self._out_of_order = self._reordered_effects()

    def changes(self, *, brief: bool) -> list[Change]:
        partners, near = self._partners, self._nearest_survivors()
        places = {term: place for place, term in enumerate(self._new)}
        found = [Change("removed", t, _signature(t), near.get(t)) for t in self._old if self._is_unpaired(t, brief)]
        for term in self._new:
            if self._is_unpaired(term, brief):
                found.append(Change("added", term, _signature(term)))
            elif term in partners and partners[term].digest != term.digest:
                details = self._details(partners[term], term) if brief else self._any_difference(partners[term], term)
                if detail := "; ".join(details):
                    found.append(Change("changed", term, f"{term.name}: {detail}" if term.name else detail))
        found.sort(key=lambda change: places.get(change.near or change.term, len(places)))
        return [*self._newly_stacked(), *found] if found else []

    def _newly_stacked(self) -> Iterator[Change]:
        """A number that all members of a `Groups` had alike becomes an array when one of them changes it."""
        operands = (operand for term in self._old for operand in term.operands)
        known = {operand.digest for operand in operands if type(operand) is Constant and not operand.is_scalar}
        known |= {after for before, after in self._reported_arrays if before in known}
        for term in self._new:
            for operand in term.operands:
                if type(operand) is Constant and operand.owners is not None and operand.digest not in known:
                    known.add(operand.digest)
                    if members := odd_members(operand):
                        yield Change("changed", term, f"{members} now differs from the others")

    def _is_unpaired(self, term: Term, brief: bool) -> bool:
        owner = term.scope.owner
        comes_with_its_body = brief and owner is not None and owner not in self._partners
        return term not in self._partners and not comes_with_its_body

    def _nearest_survivors(self) -> dict[Term, Term]:
        near: dict[Term, Term] = {}
        for term in reversed(self._old):
            if survivor := self._partners.get(term) or near.get(term):
                near.update((source, survivor) for source in term.sources() if source not in self._partners)
        return near

    def _reordered_effects(self) -> set[Term]:
        partners = self._partners
        after = [term for term in self._new if term.has_effects and term in partners and partners[term].has_effects]
        before = [partners[t] for t in self._old if t.has_effects and t in partners and partners[t].has_effects]
        blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
        return set(after).difference(*(after[start : start + size] for _, start, size in blocks))

    def _details(self, old: Term, new: Term) -> Iterator[str]:
        is_end = new.op in ("input", "output", *BOUND)
        is_retyped = list(map(_type_of, old.operands)) != list(map(_type_of, new.operands))
        if old.op != new.op:
            yield f"{old.op} -> {new.op}"
        elif old.params != new.params and not is_end:
            yield from _parameter_details(old, new, follows=[RULE] * is_retyped)
        elif old.params != new.params and new.op == "shard":
            yield "its in_specs differ"
        elif new.op == "output" and _target(old) != _target(new) and self._has_same_outputs:
            yield f"it was {old.name}"
        is_cause = new.op in ("input",) or (not is_end and (old.op, old.params) == (new.op, new.params))
        if old.types != new.types and is_cause and not is_retyped:
            yield f"{', '.join(old.types)} -> {', '.join(new.types)}"
        if len(old.operands) == len(new.operands):
            yield from self._operand_details(old, new)
        elif old.op == new.op and all(term in self._partners for term in (*old.sources(), *new.sources())):
            yield f"{len(old.operands)} -> {len(new.operands)} operands"
        owners = old.scope.owner, new.scope.owner
        is_explained = any(owner is not None and owner not in self._partners for owner in owners)
        if not is_explained and not is_end and self._has_moved(old, new):
            yield f"moved from {_place(old)} to {_place(new)}"
        if new in self._out_of_order:
            yield "its effect comes in another order"

    def _has_moved(self, old: Term, new: Term) -> bool:
        owner = old.scope.owner and self._partners[old.scope.owner]
        return owner is not new.scope.owner or (owner is not None and _role(old) != _role(new))

    def _operand_details(self, old: Term, new: Term) -> Iterator[str]:
        pairs = list(zip(old.operands, new.operands, strict=True))
        unequal = [i for i, pair in enumerate(pairs) if not self._corresponds(*pair)]
        if len(unequal) == len(pairs) == 2 and all(map(self._corresponds, old.operands, reversed(new.operands))):
            yield from () if new.op == "add_any" else ["its operands are swapped"]
            return
        for position in unequal:
            before, after = pairs[position]
            lead = f"operand {position}: " if len(pairs) > 1 else ""
            if type(before) is Constant and type(after) is Constant and not after.is_scalar:
                # One captured array is one edit, however many operations read it.
                if (before.digest, after.digest) not in self._reported_arrays:
                    self._reported_arrays.add((before.digest, after.digest))
                    yield lead + _array_detail(before, after)
            else:
                texts = _name_of(before), _name_of(after)
                yield f"{lead}{texts[0]} -> {'another ' * (texts[0] == texts[1])}{texts[1]}"

    def _corresponds(self, old: Value, new: Value) -> bool:
        if old.digest == new.digest:
            return True
        if type(old) is not Result or type(new) is not Result:
            if type(old) is Constant and type(new) is Constant:
                return old.is_scalar and new.is_scalar and _is_recast(old.value, new.value)
            return self._is_detour(old, new) or self._is_detour(new, old)
        if self._partners.get(old.term) is new.term:
            return old.position == new.position or len(old.term.types) != len(new.term.types)
        is_replaced = old.term not in self._partners and new.term not in self._partners
        return is_replaced or self._is_detour(old, new) or self._is_detour(new, old)

    def _is_detour(self, longer: Value, direct: Value) -> bool:
        """Whether added or removed terms lead from `longer` back to what `direct` is."""
        wanted = self._partners.get(direct.term) if type(direct) is Result else None
        pending, seen = [longer], set[Term]()
        while pending and len(seen) < _MAX_DETOUR:
            value = pending.pop()
            if value.digest == direct.digest or (type(value) is Result and value.term is wanted):
                return True
            if type(value) is Result and value.term not in self._partners and value.term not in seen:
                seen.add(value.term)
                pending += value.term.operands
        return bool(pending)

    def _any_difference(self, old: Term, new: Term) -> Iterator[str]:
        if all(
            source not in self._partners or self._partners[source].digest == source.digest for source in new.sources()
        ):
            yield f"{_signature(old)} -> {_signature(new)}" if old.types != new.types else "it is wired otherwise"


def _target(output: Term) -> tuple[str, str | None]:
    return output.params["path"], output.params.get("model")


def _is_recast(old: Any, new: Any) -> bool:
    """A number takes the dtype of what it is combined with."""
    return old.dtype != new.dtype and (old == new or cmath.isclose(complex(old), complex(new), rel_tol=2**-7))


def _type_of(value: Value) -> str:
    return value.term.types[value.position] if isinstance(value, Result) else value.text * (not value.is_scalar)


def _name_of(value: Value) -> str:
    if isinstance(value, Constant):
        return value.text
    term = value.term
    return term.name or term.op + (f" #{value.position}" if len(term.types) > 1 else "")


def _signature(term: Term) -> str:
    types = shortened(", ".join(term.types))
    if term.name:
        return f"{term.name}: {types}"
    if term.site and term.op not in BOUND and (bodies := jaxprs.bodies_of(term.site.eqn)):
        call = f"{term.op} of {jaxprs.function_name(bodies[-1].jaxpr) or 'a function'}"
    else:
        call = f"{term.op}({shortened(', '.join(map(_name_of, term.operands)))})"
    return f"{types} = {call}" if types else call


def _role(term: Term) -> str:
    return term.scope.place.rpartition("/")[2]


def _place(term: Term) -> str:
    return _role(term) or "the top level"


def _parameter_details(old: Term, new: Term, follows: list[str]) -> Iterator[str]:
    """The parameters that `follows` names differ because the operands do."""
    readable = [
        dict(attributes_of(term.op, jaxprs.parameters_of(term.site.eqn))) if term.site else {} for term in (old, new)
    ]
    for key in {**old.params, **new.params}:
        texts = [term.params.get(key, "None") for term in (old, new)]
        if texts[0] == texts[1] or (key in follows and not any(map(has_unseen, texts))):
            continue
        if any(isinstance(text, Described) for text in texts):
            before, after = (getattr(text, "description", text) for text in texts)
            is_telling = before and after and before != after
            yield f"{key}: {_contrast(before, after)}" if is_telling else f"its {key} differs"
        elif any(map(has_unseen, texts)):
            yield f"its {key} could not be compared"
        elif not any("#" in text for text in texts):
            yield f"{key}: {_contrast(*texts)}"
        elif readable[0].get(key) != readable[1].get(key):
            yield f"{key}: {readable[0].get(key)} -> {readable[1].get(key)}"
        else:
            yield f"its {key} differs"


def _contrast(before: str, after: str) -> str:
    if shortened(before) == shortened(after):  # They differ in the middle.
        start = next((max(i - 16, 0) for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), 0)
        before, after = (f"...{text[start : start + 32]}..." for text in (before, after))
    return f"{shortened(before)} -> {shortened(after)}"


def _array_detail(old: Constant, new: Constant) -> str:
    if has_unseen(old.digest + new.digest):
        return f"the captured {new.text} could not be compared"
    if old.text != new.text:
        field = f", {place(new.owners.field)} of each {new.owners.noun}" if new.owners else ""
        return f"captured {old.text} -> {new.text}{field}"
    is_known = old.value is not None and new.value is not None  # A pin has only the digest of a large array.
    found = next(differences(old.value, new.value, ["value"]), None) if is_known else None
    members = changed_members(old, new)
    if members:  # The index in a stack would only mislead.
        values = " -> ".join(text.partition(" at ")[0] for text in (found.left, found.right)) if found else ""
        return f"{members}: {values or 'other values'}"
    values = f"{found.left.partition(' at ')[0]} -> {found.right}" if found else "other values"
    return f"captured {new.text}: {values}"

"""Pairing the terms of two programs, so that what is left over, or differs within a pair, is an edit.

What depends on no edit is paired by its ancestry, and what has a neighbourhood like no other by that. From these pairs
and the outputs the walk goes up the operands. Where the two sides part, it looks for the nearest place at which
they meet again.
"""

from __future__ import annotations

import difflib
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable

from jaxloupe._compat import jaxprs
from jaxloupe.analysis.diff.terms import BOUND, Constant, Result, Term
from jaxloupe.core import traits
from jaxloupe.core.grouping import grouped, side_by_side

_WITH_BODIES = traits.LOOPS | traits.BRANCHES | traits.REMATS | traits.CUSTOM_DERIVATIVES | {"shard_map"}
_NEIGHBOURHOOD = 3
_WIDE_SEARCH, _NARROW_SEARCH = 2000, 8
"""In terms on each side. Wide ones stop when they have cost as much as a few passes over the programs."""


def aligned(old: list[Term], new: list[Term]) -> dict[Term, Term]:
    """Each paired term's partner, in both directions."""
    return _Alignment(old, new).partners


class _Alignment:
    def __init__(self, old: list[Term], new: list[Term]) -> None:
        self._old, self._new = old, new
        self.partners: dict[Term, Term] = {}
        self._pending: deque[tuple[Term, Term]] = deque()
        self._effort_left = 10 * (len(old) + len(new)) + 100_000

        for op in ("input", "output"):
            self._pair_ends(*([term for term in side if term.op == op] for side in (old, new)))
        self._labels = {term: self._label(term) for term in (*old, *new)}
        self._pair_by(self._ancestries().__getitem__, only_unique=True)
        self._looks = self._neighbourhoods()
        self._pair_by(self._looks.__getitem__, only_unique=True)
        self._walk_up()
        # The walk does not reach effects, or what is unused.
        self._pair_by(self._looks.__getitem__)
        self._walk_up()
        self._walk_down(self._labels.__getitem__)
        self._walk_down(lambda term: term.op)
        self._pair_by(lambda term: self._labels[term] if term.has_effects else term)
        self._walk_up()

    def _ancestries(self) -> dict[Term, int]:
        """Like digests, but of labels, so that an input is the same after another is put before it."""
        found: dict[Term, int] = {}
        for term, label in self._labels.items():
            operands = ((found[o.term], o.position) if isinstance(o, Result) else o.digest for o in term.operands)
            found[term] = hash((label, term.scope.place, *operands))
        return found

    def _neighbourhoods(self) -> dict[Term, int]:
        """Of the labels a few steps up. A term that is paired already is a landmark, like no other."""
        fixed = {term: hash(frozenset([term, partner])) for term, partner in self.partners.items()}
        free = {term: label for term, label in self._labels.items() if term not in fixed}
        looks = fixed | free
        for _ in range(_NEIGHBOURHOOD):
            looks |= {term: hash((label, *map(looks.__getitem__, term.sources()))) for term, label in free.items()}
        return looks

    def _pair(self, old: Term, new: Term) -> None:
        if old not in self.partners and new not in self.partners:
            self.partners[old], self.partners[new] = new, old
            self._pending.append((old, new))

    def _pair_ends(self, old: list[Term], new: list[Term]) -> None:
        """By position, since names do not count. If some were added or removed, names tell which."""
        if len(old) != len(new):
            keys: tuple[Callable[[Term], Hashable], ...] = (
                lambda term: term.operands[0].digest if term.operands else term,
                lambda term: term.name,
                lambda term: term.types,
            )
            for key in keys:
                self._pair_among(old, new, key)
        self._pair_among(old, new, lambda term: None)

    def _label(self, term: Term) -> int:
        """Types and places are left out, since one edit can change them all the way down."""
        if term.op == "input":
            return hash(frozenset([term, self.partners.get(term)]))
        constants = [(o.text if o.is_scalar else "array") if type(o) is Constant else None for o in term.operands]
        return hash((term.op, *term.params.items(), *constants))

    def _walk_down(self, key: Callable[[Term], Hashable]) -> None:
        free = (term for term in reversed(self._old) if term not in self.partners)
        waiting: dict[Hashable, list[Term]] = grouped(free, lambda term: (key(term), *term.sources()))
        for term in self._new:
            if term not in self.partners and (
                found := waiting.get((key(term), *map(self.partners.get, term.sources())))
            ):
                self._pair(found.pop(), term)

    def _pair_by(self, key: Callable[[Term], Hashable], *, only_unique: bool = False) -> None:
        self._pair_among(self._old, self._new, key, only_unique)

    def _pair_among(
        self, old: Iterable[Term], new: Iterable[Term], key: Callable[[Term], Hashable], only_unique: bool = False
    ) -> None:
        old, new = ([term for term in side if only_unique or term not in self.partners] for side in (old, new))
        for left, right in side_by_side(old, new, key):
            if not only_unique or len(left) == len(right) == 1:
                for pair in zip(left, right, strict=False):
                    self._pair(*pair)

    def _walk_up(self) -> None:
        while self._pending:
            old, new = self._pending.pop()
            left, right = list(old.sources()), list(new.sources())
            if len(left) > 1 and any(self._looks[a] != self._looks[b] for a, b in zip(left, right, strict=False)):
                self._pair_among(left, right, self._looks.__getitem__)  # They may have changed places.
            if len(left) != len(right):
                left, right = ([term for term in side if term not in self.partners] for side in (left, right))
            for a, b in zip(left, right, strict=False):
                if a not in self.partners or b not in self.partners:
                    self._rejoin(a, b)

    def _rejoin(self, old: Term, new: Term) -> None:
        is_free = old not in self.partners and new not in self.partners
        if is_free and self._labels[old] == self._labels[new] and not self._is_one_step_off(old, new):
            self._pair(old, new)
        elif paths := self._paths_to_a_meeting(old, new):
            self._pair(paths[0].pop(), paths[1].pop())
            self._pair_along(*paths)
        elif old.op == new.op:
            self._pair(old, new)

    def _is_one_step_off(self, old: Term, new: Term) -> bool:
        """An addition put after an addition looks like it, but the true partner is the one before."""
        looks = self._looks

        def follows(term: Term, other: Term) -> bool:
            return any(looks[source] == looks[other] for source in term.sources())

        # In a long sum each addition follows one like itself, and that tells nothing.
        pairs = (old, new), (new, old)
        return looks[old] != looks[new] and any(follows(a, b) and not follows(b, b) for a, b in pairs)

    def _paths_to_a_meeting(self, old: Term, new: Term) -> tuple[list[Term], list[Term]] | None:
        limit = _WIDE_SEARCH if self._effort_left > 0 else _NARROW_SEARCH
        users: tuple[dict[Term, Term | None], ...] = ({old: None}, {new: None})
        met: tuple[dict[Hashable, tuple[int, Term]], ...] = ({}, {})
        fronts, best = [[old], [new]], None
        for distance in itertools.count():
            if not any(fronts) or max(map(len, users)) > limit or (best and best[0] <= distance):
                break
            for side in (0, 1):
                for term in fronts[side]:
                    key = frozenset([term, self.partners[term]]) if term in self.partners else self._looks[term]
                    met[side].setdefault(key, (distance, term))
                    if (other := met[1 - side].get(key)) and (best is None or distance + other[0] < best[0]):
                        best = (distance + other[0], *((term, other[1]) if side == 0 else (other[1], term)))
                fronts[side] = self._next_front(fronts[side], users[side])
        self._effort_left -= sum(map(len, users))
        return None if best is None else (_path(best[1], users[0]), _path(best[2], users[1]))

    def _next_front(self, front: list[Term], users: dict[Term, Term | None]) -> list[Term]:
        found = []
        for term in front:
            for source in () if term in self.partners else term.sources():
                if source not in users:
                    users[source] = term
                    found.append(source)
        return found

    def _pair_along(self, old: list[Term], new: list[Term]) -> None:
        matcher = difflib.SequenceMatcher(None, [self._labels[t] for t in old], [self._labels[t] for t in new])
        for _, i, i_end, j, j_end in matcher.get_opcodes():
            left, right = old[i:i_end], new[j:j_end]
            self._pair_among(left, right, lambda term: term.op)
            if len(left) == len(right) == 1 and _is_plain(left[0]) and _is_plain(right[0]):
                self._pair(left[0], right[0])


def _is_plain(term: Term) -> bool:
    """One such operation in the place of another is a change. Any other is a removal and an addition."""
    if term.op in ("input", "output", *BOUND):
        return False
    return not jaxprs.bodies_of(term.site.eqn) if term.site else term.op not in _WITH_BODIES  # A pin has no equations.


def _path(end: Term, users: dict[Term, Term | None]) -> list[Term]:
    """From where the search began, up to `end`."""
    path = [end]
    while (user := users[path[-1]]) is not None:
        path.append(user)
    return path[::-1]

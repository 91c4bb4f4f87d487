"""Choosing which of a box's parts to draw as one."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import in_order, reached, strong_components, users_in
from jaxloupe.draw.folding.likeness import Form, Likeness
from jaxloupe.draw.folding.names import without_numbers

MANY = 8
"""From this many on, things share a box even if their names or sizes differ."""

_SUBSTANTIAL = 10
_PERIODS_TRIED = 16


@dataclasses.dataclass(slots=True, eq=False)
class Instance:
    """One call, one stay in a scope, or one operation."""

    key: Hashable
    """Only those with one key can be repeats of each other."""
    cells: list[Cell]
    """With their bodies, in the program's order."""
    is_operation: bool = False
    may_vary: bool = False
    """Whether it joins others of its structure even if they are few, and their types or literals differ."""
    form: Form = dataclasses.field(init=False)
    """Only of those that share their key."""


Family = list[Instance]


def alike_names(names: Sequence[str], least: int = 3) -> list[list[str]]:
    """Sets of names to show as one: `least` or more that differ only in numbers, or all if there are many."""
    families = list(grouped(names, without_numbers).values())
    if len(families) >= MANY:
        return [list(names)]
    return [part for family in families for part in ([family] if len(family) >= least else [[n] for n in family])]


def families_of(instances: list[Instance], likeness: Likeness) -> list[Family]:
    """The members of a family have one structure, and families that feed each other take turns, as in a loop."""
    instances = sorted(instances, key=lambda instance: instance.cells[-1].index)
    families = [
        family for same in grouped(instances, lambda one: one.key).values() for family in _alike(same, likeness)
    ]
    if len(families) == len(instances):
        return families
    owner = {cell: instance for instance in instances for cell in instance.cells}
    used = {
        one: {owner[wire.cell] for cell in one.cells for wire in cell.wires if wire.cell in owner} - {one}
        for one in instances
    }
    number = {instance: i for i, family in enumerate(families) for instance in family}
    between = {i: {number[other] for one in family for other in used[one]} for i, family in enumerate(families)}
    found: list[Family] = []
    for component in strong_components(between):
        members = sorted((one for i in component for one in families[i]), key=lambda one: one.cells[-1].index)
        for loop in [[members]] if len(component) == 1 else _loops(members, used, number):
            found += loop if _is_worth_merging(loop) else [[one] for family in loop for one in family]
    return sorted(found, key=lambda family: family[0].cells[-1].index)


def _alike(instances: list[Instance], likeness: Likeness) -> Iterable[Family]:
    if len(instances) == 1:
        return [instances]
    for instance in instances:
        instance.form = likeness.form(instance.cells)
    equal = grouped(instances, lambda one: (one.form.structure, one.form.details))
    if len(equal) < MANY and not instances[0].may_vary:
        return equal.values()
    return grouped(instances, lambda one: one.form.structure).values()


def _is_worth_merging(loop: list[Family]) -> bool:
    """Twice is a repeat only for something big: `f(g(f(x)))` reads better spelled out."""
    times = len(loop[0])
    return times > 2 or (times == 2 and sum(cell.count for own in loop for cell in own[0].cells) >= _SUBSTANTIAL)


def _loops(
    members: list[Instance], used: dict[Instance, set[Instance]], number: dict[Instance, int]
) -> Iterator[list[Family]]:
    """Parts families that feed each other into sets of equally large ones."""
    places = {instance: place for place, instance in enumerate(members)}
    inside = {one: [other for other in used[one] if other in places] for one in members}
    strands = [
        in_order({one: inside[one] for one in sorted(strand, key=places.__getitem__)})
        for strand in reached(members, inside, users_in(inside))
    ]
    for kinds, parallel in grouped(strands, lambda strand: tuple(number[one] for one in strand)).items():
        for start, period, end in _periods(kinds):
            phases = range(start, start + period)
            yield [[one for strand in parallel for one in strand[phase:end:period]] for phase in phases]


def _periods(kinds: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cuts a sequence into stretches that repeat: the start, period and end of each."""
    places = grouped(range(len(kinds)), kinds.__getitem__)

    def longest(start: int) -> tuple[int, int]:
        same, best = places[kinds[start]], (1, 1)
        after = bisect.bisect(same, start)
        for period in (place - start for place in same[after : after + _PERIODS_TRIED]):
            end = start + period
            while end < len(kinds) and kinds[end] == kinds[end - period]:
                end += 1
            length = (end - start) // period * period
            if length > max(period, best[1]):
                best = period, length
        return best

    start = 0
    while start < len(kinds):
        period, length = longest(start)
        yield start, period, start + length
        start += length

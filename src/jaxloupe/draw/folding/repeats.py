"""Choosing which of a box's parts to draw as one."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import reached, strong_components, topological_order, users_in
from jaxloupe.core.paths import Path
from jaxloupe.core.siblings import fold_siblings, pattern_of
from jaxloupe.draw.folding.likeness import Form, Likeness

MANY = 8
"""With this many different names or sizes among siblings, they share a box in spite of the differences."""

_MIN_OPERATIONS_OF_A_PAIR = 10
_PERIODS_TRIED = 16


@dataclasses.dataclass(slots=True, eq=False)
class Instance:
    """One call, one run of code inside a named scope, or one operation."""

    key: Hashable
    """Only instances with equal keys can be repeats of each other."""
    cells: list[Cell]
    """Its cells with those of their bodies, in the program's order."""
    is_operation: bool = False
    may_vary: bool = False
    """Whether it joins others of its structure even if they are few, and their types or literals differ."""
    form: Form = dataclasses.field(init=False)
    """Set only if another instance has the same key."""


Family = list[Instance]
"""The instances that one box stands for."""


def paths_to_merge(paths: Sequence[Path], at_least: int) -> list[list[Path]]:
    """Returns the sets of paths to show as one: numbered siblings, or all paths if there are many different names."""
    if len(paths) == 1 or len(set(map(pattern_of, paths))) >= MANY:
        return [list(paths)]
    return fold_siblings(paths, lambda path: path, at_least=at_least)


def families_of(instances: list[Instance], likeness: Likeness) -> list[Family]:
    """Groups instances into families of one structure. Families that feed each other must take turns, as in a loop."""
    instances = sorted(instances, key=_end)
    families: list[Family] = []
    for same_key in grouped(instances, lambda instance: instance.key).values():
        families += _by_form(same_key, likeness)
    if len(families) == len(instances):
        return families

    uses = _dependencies(instances)
    family_of = {instance: number for number, family in enumerate(families) for instance in family}
    family_uses: dict[int, set[int]] = {number: set() for number in range(len(families))}
    for instance, used in uses.items():
        family_uses[family_of[instance]].update(family_of[other] for other in used)

    result: list[Family] = []
    for component in strong_components(family_uses):
        members = sorted((instance for number in component for instance in families[number]), key=_end)
        loops = [[members]] if len(component) == 1 else _loops(members, uses, family_of)
        for loop in loops:
            if _is_worth_merging(loop):
                result += loop
            else:
                result += ([instance] for family in loop for instance in family)
    return sorted(result, key=lambda family: _end(family[0]))


def _end(instance: Instance) -> int:
    return instance.cells[-1].index


def _dependencies(instances: list[Instance]) -> dict[Instance, set[Instance]]:
    """Returns the other instances that each one uses."""
    instance_of = {cell: instance for instance in instances for cell in instance.cells}
    uses = {}
    for instance in instances:
        used = {instance_of[wire.cell] for cell in instance.cells for wire in cell.wires if wire.cell in instance_of}
        uses[instance] = used - {instance}
    return uses


def _by_form(instances: list[Instance], likeness: Likeness) -> Iterable[Family]:
    """Groups equal instances. If there would be many groups, or they `may_vary`, only their structure counts."""
    if len(instances) == 1:
        return [instances]
    for instance in instances:
        instance.form = likeness.form(instance.cells)
    equal = grouped(instances, lambda instance: (instance.form.structure, instance.form.details))
    if len(equal) < MANY and not instances[0].may_vary:
        return equal.values()
    return grouped(instances, lambda instance: instance.form.structure).values()


def _is_worth_merging(loop: list[Family]) -> bool:
    """Returns whether to draw a loop's trips as one. Two trips must be large, as `f(g(f(x)))` reads better whole."""
    trips = len(loop[0])
    if trips != 2:
        return trips > 2
    return sum(cell.count for family in loop for cell in family[0].cells) >= _MIN_OPERATIONS_OF_A_PAIR


def _loops(
    members: list[Instance], uses: dict[Instance, set[Instance]], family_of: dict[Instance, int]
) -> Iterator[list[Family]]:
    """Splits families that feed each other into loops. A loop has a family for each step, with a member per trip."""
    positions = {instance: position for position, instance in enumerate(members)}
    inner_uses = {instance: [other for other in uses[instance] if other in positions] for instance in members}
    chains = []
    for connected in reached(members, inner_uses, users_in(inner_uses)):
        connected.sort(key=positions.__getitem__)
        chains.append(topological_order({instance: inner_uses[instance] for instance in connected}))
    # Independent chains that go through the same families are instances of the same loops.
    for sequence, parallel in grouped(chains, lambda chain: tuple(map(family_of.__getitem__, chain))).items():
        for start, period, end in _periods(sequence):
            loop = []
            for phase in range(start, start + period):
                loop.append([instance for chain in parallel for instance in chain[phase:end:period]])
            yield loop


def _periods(sequence: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cuts a sequence into stretches that repeat, and yields the start, period and end of each."""
    positions = grouped(range(len(sequence)), sequence.__getitem__)

    def longest_from(start: int) -> tuple[int, int]:
        best_period, best_length = 1, 1
        recurrences = positions[sequence[start]]
        first_later = bisect.bisect(recurrences, start)
        for recurrence in recurrences[first_later : first_later + _PERIODS_TRIED]:
            period, end = recurrence - start, recurrence
            while end < len(sequence) and sequence[end] == sequence[end - period]:
                end += 1
            length = (end - start) // period * period
            if length > max(period, best_length):
                best_period, best_length = period, length
        return best_period, best_length

    start = 0
    while start < len(sequence):
        period, length = longest_from(start)
        yield start, period, start + length
        start += length

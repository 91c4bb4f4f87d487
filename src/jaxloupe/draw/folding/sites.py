"""Cells that share an origin, and how they part at each step of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable

from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import NOWHERE, Frame, ModuleRef, Origin, Scope
from jaxloupe.core.python_loops import is_in_loop
from jaxloupe.draw.folding.names import is_noise

_MAX_STEPS = 48


@dataclasses.dataclass(slots=True, eq=False)
class Site:
    steps: tuple[Frame | ModuleRef, ...]
    """From the start of the body that it is in."""
    scopes: tuple[tuple[int, str], ...]
    """Each scope's name, after the least number of steps that can come before it."""
    backward: bool
    cells: list[Cell]

    def line_at(self, depth: int) -> Frame | None:
        """The line that it is at in the function reached by `depth` steps."""
        step = self.steps[depth - 1] if depth else None
        return step if type(step) is Frame else None

    def next_call(self, depth: int) -> Hashable:
        """Equal for sites that go on from one line into one function, or into modules of one class."""
        if depth == len(self.steps):
            return self.line_at(depth), None
        step = self.steps[depth]
        return self.line_at(depth), (step.file, step.function) if isinstance(step, Frame) else step.class_name

    def next_scope(self, depth: int, entered: int) -> str | None:
        if entered < len(self.scopes) and self.scopes[entered][0] <= depth:
            return self.scopes[entered][1]
        return None


def sites_of(cells: Iterable[Cell]) -> list[Site]:
    sites: dict[Hashable, Site] = {}
    by_origin: dict[tuple[Origin, Origin], Site] = {}
    for cell in cells:
        key = cell.origin, cell.caller.origin if cell.caller else NOWHERE
        if cell.caller and cell.caller.node.op == "fusion":
            key = key[1], key[1]  # A fusion is one kernel, from however many places its operations came.
        if key not in by_origin:
            site = _site(*key)
            # Anchors are left out: two references to one module can go by different arrays.
            steps = tuple(step if isinstance(step, Frame) else step.path for step in site.steps)
            by_origin[key] = sites.setdefault((steps, site.scopes, site.backward), site)
        by_origin[key].cells.append(cell)
    return list(sites.values())


def _site(origin: Origin, caller: Origin) -> Site:
    # What the caller has said already is left out. Scopes are matched apart, as their place is a guess.
    said = {is_scope: group[::-1] for is_scope, group in grouped(caller.steps, lambda s: type(s) is Scope).items()}
    steps: list[Frame | ModuleRef] = []
    scopes: list[tuple[int, str]] = []
    for step in origin.steps:
        outer = said.get(type(step) is Scope)
        if outer and outer.pop() == step:
            continue
        said.pop(type(step) is Scope, None)
        if is_noise(step):
            continue
        if isinstance(step, Scope):
            scopes.append((len(steps), step.name))
        elif len(steps) < _MAX_STEPS:
            steps.append(step)
    return Site(tuple(steps), tuple(scopes[:_MAX_STEPS]), origin.backward, [])


def by_pass(sites: list[Site], depth: int) -> list[list[Site]]:
    """Parts a function into its forward and backward passes, unless it is the one that takes the gradient."""
    passes = grouped(sites, lambda site: site.backward)
    if len(passes) == 1:
        return [sites]
    start = min(site.cells[0].index for site in passes[True])
    differentiated = {site.next_call(depth) for site in passes[True]}
    others = (site for site in passes[False] if site.next_call(depth) not in differentiated)
    # XLA can make a forward kernel use a backward one, but that is still inside the differentiation.
    inside = min(site.cells[0].origin.passes.count("jvp") for site in passes[True]) or math.inf
    outside = (cell for site in others for cell in site.cells if cell.origin.passes.count("jvp") < inside)
    uses_gradient = any(_last_backward(cell) >= start for cell in outside)
    return [sites] if uses_gradient else list(passes.values())


def _last_backward(cell: Cell) -> int:
    """A plain call has no wires of its own."""
    inside = cell.bodies[0] if cell.is_wired_through else ()
    return max([cell.last_backward, *map(_last_backward, inside)])


def calls_in(sites: list[Site], depth: int, label: Callable[[Cell], Hashable]) -> list[list[Site]]:
    """Parts what one line calls at step `depth` into its calls. It stays one where their number is not clear."""
    alike = grouped(sorted((cell for site in sites for cell in site.cells), key=lambda cell: cell.index), label)
    times = _times([len(cells) for cells in alike.values()])
    line = sites[0].line_at(depth)
    if times == 1 or line is None or not is_in_loop(line):
        return [sites]
    own_lines = {next((step for step in site.steps[depth:] if isinstance(step, Frame)), None) for site in sites}
    if all(own is None or is_in_loop(own) for own in own_lines):
        return [sites]
    regular = (cells for cells in alike.values() if len(cells) % times == 0)
    call_of = {cell: i * times // len(cells) for cells in regular for i, cell in enumerate(cells)}
    for cell in sorted((c for cells in alike.values() for c in cells if c not in call_of), key=lambda c: c.index):
        near = (*cell.users, *(wire.cell for wire in cell.wires))
        call_of[cell] = next((call_of[other] for other in near if other in call_of), 0)
    calls: list[list[Site]] = [[] for _ in range(times)]
    for site in sites:
        for number, cells in grouped(site.cells, call_of.__getitem__).items():
            calls[number].append(Site(site.steps, site.scopes, site.backward, cells))
    return calls


def _times(counts: list[int]) -> int:
    """How often some code ran, given how often each of its operations did."""
    least, found = min(counts), math.gcd(*counts)
    # The first trip of a backward loop lacks a few operations.
    for near in (least + 1, least) if found < least and least >= 4 else ():
        if all(-count % near <= -(-count // near) for count in counts) and any(count % near == 0 for count in counts):
            return near
    return found

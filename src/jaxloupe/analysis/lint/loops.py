"""`unrolled-loop`: a Python loop that traces the same operations again and again."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.origin import Frame, ModuleRef, Origin
from jaxloupe.core.python_loops import PythonLoop, loops_around

# Below these, a loop over layers is idiomatic, and a scan would gain little.
MIN_REPEATS = 16
MIN_SAVED = 30
_MIN_SHARE_ALIKE = 0.75

_TypeCounts = Counter[tuple[str, ...]]
"""How many operations have each list of result types."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnrolledLoop(Mistake):
    rule = "unrolled-loop"

    repeats: int
    saved_equations: int
    is_over_modules: bool

    def message(self) -> str:
        if self.is_over_modules:
            remedy = "Stack its members with jl.tree_stack and use jax.lax.scan, or if they are independent"
        else:
            remedy = "Use jax.lax.scan, or if the trips are independent jax.vmap or"
        return (
            f"A Python loop traces the same operations {self.repeats:,} times. {remedy} jl.tree_group,"
            f" to save {self.saved_equations:,} equations."
        )


class _CallSite:
    """The operations of one pass, forward or backward, that have the same call stack."""

    def __init__(self, frames: Sequence[Frame], backward: bool) -> None:
        self.frames, self.backward = frames, backward
        self.cells: list[Cell] = []
        self.counts_by_op: dict[str, _TypeCounts] = {}
        self.modules_by_depth: dict[int, set[str]] = {}
        """The paths of the module instances that were entered at each depth of the stack."""

    def add(self, cell: Cell) -> None:
        self.cells.append(cell)
        if cell.node.op not in self.counts_by_op:
            self.counts_by_op[cell.node.op] = Counter()
        self.counts_by_op[cell.node.op][cell.node.type_texts] += 1

    def add_modules(self, origin: Origin) -> None:
        depth = 0
        for step in origin.steps:
            if type(step) is Frame:
                depth += 1
            elif type(step) is ModuleRef:
                self.modules_by_depth.setdefault(depth, set()).add(step.path)

    def counts_of_calls(self) -> _TypeCounts:
        """Returns the counts of the rarest operation, since one call into JAX may make another one twice."""
        return min(self.counts_by_op.values(), key=lambda counts: (max(counts.values()), counts.total()))

    def changeable_frames(self) -> Sequence[Frame]:
        """Returns the frames whose loops the user can replace: those that run the user's code or many layers."""
        depths = [depth for depth, frame in enumerate(self.frames, 1) if frame.is_user]
        depths += [depth for depth, paths in self.modules_by_depth.items() if len(paths) >= MIN_REPEATS]
        return self.frames[: max(depths, default=0)]


class _CalledLoop(NamedTuple):
    """A loop, as one chain of calls reaches it."""

    callers: tuple[Frame, ...]
    loop: PythonLoop


def unrolled_loops(cells: Cells, frames: Mapping[tuple[int, int], tuple[CodeType, Frame]]) -> Iterator[UnrolledLoop]:
    """Yields one mistake for each line, the greatest saving first. Of nested loops, it reports the outermost."""
    sites_by_loop = _sites_by_loop(cells, loops_around(frames))
    reported: set[_CallSite] = set()
    by_line: dict[str, UnrolledLoop] = {}
    for called in sorted(sites_by_loop, key=lambda called: (len(called.callers), called.loop.start)):
        sites, depth = sites_by_loop[called], len(called.callers)
        if sites[0] in reported:
            continue
        repeats, saved = _repeats_and_saving(sites)
        if repeats < MIN_REPEATS or saved < MIN_SAVED or _goes_over_leaves(sites, depth):
            continue
        reported.update(sites)
        line = Origin(tuple(sites[0].frames[: depth + 1])).line_text
        looped: list[Cell] = []
        for site in sites:
            looped += site.cells
        if line in by_line:  # The function with the loop is called from several places.
            saved += by_line[line].saved_equations
            looped += by_line[line].cells
        is_over_modules = any(len(site.modules_by_depth.get(depth + 1, ())) > 1 for site in sites)
        by_line[line] = UnrolledLoop(
            line=line, cells=tuple(looped), repeats=repeats, saved_equations=saved, is_over_modules=is_over_modules
        )
    yield from sorted(by_line.values(), key=lambda mistake: -mistake.saved_equations)


def _sites_by_loop(cells: Cells, loops_by_frame: dict[int, list[PythonLoop]]) -> dict[_CalledLoop, list[_CallSite]]:
    sites_by_loop: dict[_CalledLoop, list[_CallSite]] = {}
    for site in _call_sites(cells):
        for depth, frame in enumerate(site.changeable_frames()):
            for loop in loops_by_frame.get(id(frame), ()):
                sites_by_loop.setdefault(_CalledLoop(tuple(site.frames[:depth]), loop), []).append(site)
    return sites_by_loop


def _call_sites(cells: Cells) -> list[_CallSite]:
    """Groups the operations by their call stacks. Those of the forward pass come first."""
    by_stack: dict[tuple[object, ...], _CallSite] = {}
    by_origin: dict[Origin, _CallSite] = {}
    for cell in cells.all:
        if not cell.count:
            continue
        origin = cell.origin
        if origin not in by_origin:
            stack = origin.backward, origin.call_site
            by_origin[origin] = by_stack.setdefault(stack, _CallSite(origin.frames, origin.backward))
            by_origin[origin].add_modules(origin)
        by_origin[origin].add(cell)
    return sorted(by_stack.values(), key=lambda site: site.backward)


def _repeats_and_saving(sites: list[_CallSite]) -> tuple[int, int]:
    """Returns how often a loop's body was traced with the same types, and how many equations a scan would save."""
    forward = [site for site in sites if not site.backward] or sites
    repeats = statistics.median_low(max(site.counts_of_calls().values()) for site in forward)
    saved = 0
    for site in sites:
        for counts in site.counts_by_op.values():
            saved += sum(count - math.ceil(count / repeats) for count in counts.values())
    return repeats, saved


def _goes_over_leaves(sites: list[_CallSite], depth: int) -> bool:
    """Returns whether a loop looks like a sum of squares over parameters, whose shapes differ too much for a scan."""
    for site in sites:
        calls_modules = max(site.modules_by_depth, default=0) > depth
        if calls_modules or not traits.PRODUCTS.isdisjoint(site.counts_by_op):
            return False
    forward_counts = [site.counts_of_calls() for site in sites if not site.backward]
    return any(max(counts.values()) < _MIN_SHARE_ALIKE * counts.total() for counts in forward_counts)

"""`unrolled-loop`: a Python loop that traces the same operations again and again."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from jaxloupe.analysis.lint.python_loops import PythonLoop, loops_around
from jaxloupe.core import traits
from jaxloupe.core.cells import Cells
from jaxloupe.core.origin import Frame, ModuleRef, Origin

# Below these, a loop over layers is idiomatic, and a scan would gain little.
MIN_REPEATS, MIN_SAVED = 16, 30
_MIN_SHARE_ALIKE = 0.75


class _CallStack:
    """The operations that have one call stack."""

    def __init__(self, frames: Sequence[Frame], backward: bool) -> None:
        self.frames, self.backward = frames, backward
        self.types: dict[str, Counter[tuple[str, ...]]] = {}
        self.modules: dict[int, set[str]] = {}
        """The instances that were entered at each depth of the stack."""

    def note_modules(self, origin: Origin) -> None:
        depth = 0
        for step in origin.steps:
            depth += type(step) is Frame
            if type(step) is ModuleRef:
                self.modules.setdefault(depth, set()).add(step.path)

    @property
    def rarest(self) -> Counter[tuple[str, ...]]:
        """One call into JAX may make an operation twice, so the rarest tells how many calls there were."""
        return min(self.types.values(), key=lambda counts: (max(counts.values()), counts.total()))


class _Entry(NamedTuple):
    callers: tuple[Frame, ...]
    loop: PythonLoop


def unrolled_loops(cells: Cells, frames: Mapping[tuple[int, int], tuple[CodeType, Frame]]) -> Iterator[tuple[str, str]]:
    around = loops_around(frames)
    entries: dict[_Entry, list[_CallStack]] = {}
    for site in _sites(cells):
        # A library's loop is the user's to change only if it runs the user's code or layers.
        own = max((i + 1 for i, frame in enumerate(site.frames) if frame.is_user), default=0)
        layers = max((depth for depth, paths in site.modules.items() if len(paths) >= MIN_REPEATS), default=0)
        for depth, frame in enumerate(site.frames[: max(own, layers)]):
            for loop in around.get(id(frame), ()):
                entries.setdefault(_Entry(tuple(site.frames[:depth]), loop), []).append(site)

    reported: set[_CallStack] = set()
    findings: dict[str, tuple[int, int, bool]] = {}
    for entry, sites in sorted(entries.items(), key=lambda item: (len(item[0].callers), item[0].loop.start)):
        if sites[0] in reported:
            continue
        repeats, saved = _repeats_and_saving(sites)
        has_members = any(
            len(paths) > 1 for s in sites for d, paths in s.modules.items() if d == len(entry.callers) + 1
        )
        if repeats >= MIN_REPEATS and saved >= MIN_SAVED and not _goes_over_leaves(sites, len(entry.callers)):
            reported.update(sites)
            line = str(Origin(tuple(sites[0].frames[: len(entry.callers) + 1])).line)
            findings[line] = saved + findings.get(line, (0,))[0], repeats, has_members
    for line, (saved, repeats, has_members) in sorted(findings.items(), key=lambda item: -item[1][0]):
        remedy = (
            "Stack its members with jl.tree_stack and use jax.lax.scan, or if they are independent jl.tree_group,"
            if has_members
            else "Use jax.lax.scan, or if the trips are independent jax.vmap or jl.tree_group,"
        )
        yield line, f"A Python loop traces the same operations {repeats:,} times. {remedy} to save {saved:,} equations."


def _sites(cells: Cells) -> list[_CallStack]:
    sites: dict[tuple[object, ...], _CallStack] = {}
    known: dict[Origin, _CallStack] = {}
    for cell in cells.all:
        if not cell.count:
            continue
        origin = cell.origin
        if origin not in known:
            site = _CallStack(origin.frames, origin.backward)
            known[origin] = sites.setdefault((origin.backward, origin.call_site), site)
            known[origin].note_modules(origin)
        types = known[origin].types
        if cell.node.op not in types:
            types[cell.node.op] = Counter()
        types[cell.node.op][cell.node.type_texts] += 1
    return sorted(sites.values(), key=lambda site: site.backward)


def _repeats_and_saving(sites: list[_CallStack]) -> tuple[int, int]:
    forward = [site for site in sites if not site.backward] or sites
    repeats = statistics.median_low(max(site.rarest.values()) for site in forward)
    counts = (count for site in sites for types in site.types.values() for count in types.values())
    return repeats, sum(count - -(-count // repeats) for count in counts)


def _goes_over_leaves(sites: list[_CallStack], depth: int) -> bool:
    """As a sum of squares over a model's parameters does. They differ in shape, so no scan takes them."""
    if any(max(site.modules, default=0) > depth or any(op in site.types for op in traits.PRODUCTS) for site in sites):
        return False
    counts = (site.rarest for site in sites if not site.backward)
    return any(max(types.values()) < _MIN_SHARE_ALIKE * types.total() for types in counts)

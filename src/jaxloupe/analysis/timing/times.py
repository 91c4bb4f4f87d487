"""From the events of a program's runs to the time that each of its operations takes in one call."""

from __future__ import annotations

import dataclasses
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxloupe.analysis.cost.nodes import NodeCosts
from jaxloupe.analysis.timing.overlap import clock_shares
from jaxloupe.analysis.timing.parts import parts_of
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, callers_of, cells_of
from jaxloupe.core.graph import Region
from jaxloupe.core.grouping import grouped
from jaxloupe.core.units import seconds_text, share_text
from jaxloupe.run.trace_events import Event

_NOTED_DIFFERENCE = 0.15
_MAX_OVERHEAD = 5e-6
"""For one event. Any more is the noise of the machine."""
_NOTED_SHARE = 0.01


class Run(NamedTuple):
    events: list[Event]
    seconds: float


class Spent(NamedTuple):
    """In one call, on all devices together."""

    seconds: float
    flops: float
    bytes: float
    kernel: str


@dataclasses.dataclass(frozen=True)
class Times:
    seconds: float
    spent: dict[Cell, Spent]
    unexplained: float
    doubts: dict[Cell, frozenset[str]]
    """Why the FLOPs and bytes of an operation are not exact."""
    notes: list[str]


class _Kernels:
    """The instructions that a trace can name."""

    def __init__(self, graph: Region, platform: str) -> None:
        self.costs = NodeCosts(graph, platform)
        self.launches: dict[Cell, int | None] = {}
        """In one call on one device. None where that depends on the data."""
        self._named: dict[str, Cell] = {}
        pending: list[tuple[list[Cell], int | None]] = [(cells_of(graph).top, 1)]
        while pending:
            body, runs = pending.pop()
            for cell in filter(lambda cell: cell.count, body):
                self.launches[cell] = runs
                self._named.setdefault(cell.node.instruction, cell)
                if cell.node.op in traits.RUN_KERNELS and cell.bodies:
                    counts, doubts = self.costs.runs[cell.node]
                    inner = [None if doubts or runs is None else runs * count for count in counts]
                    pending += zip(cell.bodies, inner, strict=True)
        self._symbols = {re.sub(r"\W", "_", name): cell for name, cell in self._named.items()}

    def of(self, event: Event) -> Cell | None:
        # In a GPU's command buffer, only the name of the kernel is left.
        return self._named.get(event.instruction) or self._symbols.get(event.name)

    def runs_once(self, event: Event) -> bool:
        return (cell := self.of(event)) is not None and cell.caller is None


def runs_in(events: Sequence[Event], graph: Region, platform: str) -> list[Run]:
    """Each from its first kernel to its last."""
    if all(event.run is not None for event in events):
        numbers: Sequence[object] = [event.run for event in events]
    else:
        numbers = _run_numbers(events, _Kernels(graph, platform))
    runs = ([events[i] for i in own] for own in grouped(range(len(events)), numbers.__getitem__).values())
    return [Run(own, max(e.end for e in own) - min(e.start for e in own)) for own in runs]


def _run_numbers(events: Sequence[Event], kernels: _Kernels) -> list[int]:
    """A GPU does not number its runs, so each device's are counted by the first kernel that a run launches once."""
    numbers = [0] * len(events)
    in_order = sorted(range(len(events)), key=lambda position: events[position].start)
    for positions in grouped(in_order, lambda position: events[position].device).values():
        keys = [(events[position].instruction, events[position].name) for position in positions]
        counts = Counter(
            key for key, position in zip(keys, positions, strict=True) if kernels.runs_once(events[position])
        )
        runs = statistics.mode(sorted(counts.values())) if counts else 1
        marker, number = next((key for key, count in counts.items() if count == runs), None), 0
        for key, position in zip(keys, positions, strict=True):
            number += key == marker
            numbers[position] = max(number, 1)
    return numbers


def times_of(graph: Region, platform: str, runs: Sequence[Run], seconds: float | None = None) -> Times:
    """`seconds` is a call with the profiler off, if that was measured."""
    kernels, typical = _Kernels(graph, platform), list(_typical(runs))
    found = [[(kernels.of(event), event) for event in run.events] for run, _ in typical]
    spanning = {caller for cell in {cell for run in found for cell, _ in run if cell} for caller in callers_of(cell)}
    taken, counts = defaultdict[Cell | None, float](float), defaultdict[tuple[Cell, str], float](float)
    for events, (_, weight) in zip(found, typical, strict=True):
        own = [(cell, event) for cell, event in events if cell not in spanning]
        shares = clock_shares(np.array([event.start for _, event in own]), np.array([event.end for _, event in own]))
        for (cell, event), share in zip(own, shares.tolist(), strict=True):
            taken[cell] += share * weight
            if cell:
                counts[cell, event.name] += weight

    profiled, unnamed, notes = sum(run.seconds * weight for run, weight in typical), taken.pop(None, 0), []
    seconds = profiled if seconds is None else seconds
    # The profiler's own work falls between kernels and into each of them, so a slower run is cut there first.
    overhead = min(max(sum(taken.values()) - seconds, 0) / (sum(counts.values()) or 1), _MAX_OVERHEAD)
    for (cell, _), count in counts.items():
        taken[cell] -= min(overhead * count, 0.9 * taken[cell])
    busy = sum(taken.values())
    unexplained = max(unnamed, min(seconds, profiled) - busy)
    scale = seconds / (busy + unexplained) if busy + unexplained else 0
    if seconds and abs(profiled / seconds - 1) > _NOTED_DIFFERENCE and busy > unexplained:
        notes.append(f"With the profiler on, a call took {seconds_text(profiled)}, so the rows are less sure.")
    if unnamed > _NOTED_SHARE * profiled:
        notes.append(
            f"Kernels that name no instruction take {share_text(unnamed / profiled)}."
            " On a GPU, set XLA_FLAGS=--xla_gpu_enable_command_buffer= to name them."
        )

    devices = len({event.device for run, _ in typical for event in run.events})
    trips = _trips(counts)
    spent, doubts = {}, {}
    for kernel, own_seconds in taken.items():
        assert kernel is not None
        known = kernels.launches[kernel]
        launches = trips[kernel.node.key[0]] if known is None else known * devices  # type: ignore[index]
        cost = (kernels.costs.own.get if kernel.node.op in traits.BRANCHES else kernels.costs.with_bodies)(kernel.node)
        assert cost is not None
        for cell, share, flops in parts_of(kernel, kernels.costs):
            traffic = cost.bytes * launches * share
            spent[cell] = Spent(own_seconds * scale * share, flops * launches, traffic, kernel.node.instruction)
            doubts[cell] = cost.doubts
    folded = sum(own.seconds for cell, own in spent.items() if cell.node.has_borrowed_origin)
    if folded > _NOTED_SHARE * seconds:
        notes.append(
            f"{share_text(folded / seconds)} is in products that XLA merged with a transposition."
            " They have its line and layer, which may not be their own."
        )
    return Times(seconds, spent, unexplained * scale if scale else seconds, doubts, notes)


def _typical(runs: Sequence[Run]) -> Iterator[tuple[Run, float]]:
    """Of the runs that launch the same kernels, the middle half, which nothing disturbed. Their weights add up to 1."""
    by_speed = sorted(runs, key=lambda run: run.seconds)
    kinds = grouped(by_speed, lambda run: frozenset(Counter(event.instruction for event in run.events).items()))
    for alike in kinds.values():
        quarter = (len(alike) + 1) // 4
        middle = alike[quarter : len(alike) - quarter]
        yield from ((run, len(alike) / len(runs) / len(middle)) for run in middle)


def launches_of(graph: Region, platform: str) -> int:
    """In one call, as far as that is known ahead."""
    launches = _Kernels(graph, platform).launches
    return sum(count or 1 for cell, count in launches.items() if cell.node.op not in traits.BOOKKEEPING)


def _trips(counts: Mapping[tuple[Cell, str], float]) -> dict[str, float]:
    """How often each computation ran in a call. An instruction may have several events, so the fewest count."""
    trips: dict[str, float] = {}
    for (cell, _), count in counts.items():
        computation = cell.node.key[0]  # type: ignore[index]
        trips[computation] = min(trips.get(computation, count), count)
    return trips

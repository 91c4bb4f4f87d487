"""Matching the events of a trace to a program's instructions, and to the runs of that program."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jaxloupe.analysis.cost.nodes import NodeCosts
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, cells_of
from jaxloupe.core.graph import Region
from jaxloupe.core.grouping import grouped
from jaxloupe.run.trace_events import Event


class Run(NamedTuple):
    """One call of a compiled program."""

    events: list[Event]
    seconds: float


class KernelIndex:
    """The instructions that the events of a trace can name."""

    def __init__(self, graph: Region, platform: str) -> None:
        self.costs = NodeCosts(graph, platform)
        self.launches: dict[Cell, int | None] = {}
        """How often each runs in one call on one device. None where that depends on the data."""
        self._by_instruction: dict[str, Cell] = {}
        pending: list[tuple[list[Cell], int | None]] = [(cells_of(graph).top, 1)]
        while pending:
            body, runs = pending.pop()
            for cell in body:
                if not cell.count:
                    continue
                self.launches[cell] = runs
                self._by_instruction.setdefault(cell.node.instruction, cell)
                if cell.node.op in traits.RUN_KERNELS and cell.bodies:
                    counts, doubts = self.costs.runs[cell.node]
                    for inner_body, count in zip(cell.bodies, counts, strict=True):
                        pending.append((inner_body, None if doubts or runs is None else runs * count))
        self._by_symbol = {re.sub(r"\W", "_", name): cell for name, cell in self._by_instruction.items()}

    def cell_of(self, event: Event) -> Cell | None:
        # In a GPU's command buffer, only the name of the kernel is left.
        return self._by_instruction.get(event.instruction) or self._by_symbol.get(event.name)

    def runs_once(self, event: Event) -> bool:
        cell = self.cell_of(event)
        return cell is not None and cell.caller is None


def launch_count(graph: Region, platform: str) -> int:
    """Returns the number of kernels that one call launches, as far as that is known ahead."""
    launches = KernelIndex(graph, platform).launches
    return sum(count or 1 for cell, count in launches.items() if cell.node.op not in traits.BOOKKEEPING)


def runs_in(events: Sequence[Event], graph: Region, platform: str) -> list[Run]:
    """Splits a program's events into its runs, each of which lasts from its first kernel to its last."""
    numbers: Sequence[int | None] = [event.run for event in events]
    if None in numbers:
        numbers = _inferred_run_numbers(events, KernelIndex(graph, platform))
    events_of_run: dict[int | None, list[Event]] = {}
    for number, event in zip(numbers, events, strict=True):
        events_of_run.setdefault(number, []).append(event)
    runs = []
    for run_events in events_of_run.values():
        seconds = max(event.end for event in run_events) - min(event.start for event in run_events)
        runs.append(Run(run_events, seconds))
    return runs


def _inferred_run_numbers(events: Sequence[Event], kernels: KernelIndex) -> list[int]:
    """Returns the run of each event, for a GPU trace, which does not number them.

    On each device, a new run begins with each launch of one marker kernel.
    """
    numbers = [0] * len(events)
    by_start = sorted(range(len(events)), key=lambda position: events[position].start)
    for positions in grouped(by_start, lambda position: events[position].device).values():
        marker = _marker_kernel([events[position] for position in positions], kernels)
        number = 0
        for position in positions:
            if (events[position].instruction, events[position].name) == marker:
                number += 1
            numbers[position] = max(number, 1)
    return numbers


def _marker_kernel(events: Sequence[Event], kernels: KernelIndex) -> tuple[str, str] | None:
    """Returns the instruction and name of the first kernel that every run launches once."""
    counts = Counter((event.instruction, event.name) for event in events if kernels.runs_once(event))
    if not counts:
        return None
    run_count = statistics.mode(sorted(counts.values()))
    return next(kernel for kernel, count in counts.items() if count == run_count)

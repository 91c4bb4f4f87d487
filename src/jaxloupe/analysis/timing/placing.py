"""Carrying measured time from the compiled program back to the Jaxpr, whose picture has the user's structure."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

from jaxloupe.analysis.cost.nodes import Cost
from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import ModuleRef, Origin

_Stack = tuple[Hashable, ...]


def seconds_on_jaxpr(seconds: Mapping[Cell, float], costs: Mapping[Cell, Cost]) -> dict[Cell, float]:
    """Divides each compiled operation's time among the equations that have its call stack, by their `costs`."""
    equations = grouped(costs, lambda cell: (_stack(cell.origin), cell.origin.backward))

    @functools.cache
    def shares(stack: _Stack, backward: bool, primitive: str) -> list[tuple[Cell, float]]:
        candidates = _nearest_equations(equations, stack, backward)
        same_primitive = [cell for cell in candidates if cell.node.op == primitive]
        without_calls = [cell for cell in candidates if not cell.is_wired_through]
        chosen = same_primitive or without_calls or candidates
        weights = [costs[cell].flops + costs[cell].bytes + 1 for cell in chosen]
        total = sum(weights)
        return [(cell, weight / total) for cell, weight in zip(chosen, weights, strict=True)]

    placed: dict[Cell, float] = {}
    for cell, cell_seconds in seconds.items():
        for equation, share in shares(_stack(cell.origin), cell.origin.backward, cell.node.lowered_from):
            placed[equation] = placed.get(equation, 0) + cell_seconds * share
    return placed


def _nearest_equations(
    equations: Mapping[tuple[_Stack, bool], list[Cell]], stack: _Stack, backward: bool
) -> list[Cell]:
    """Returns those whose stack is the longest start of this one, in the same pass if there are any."""
    for length in range(len(stack), 0, -1):
        for key in ((stack[:length], backward), (stack[:length], not backward)):
            if key in equations:
                return equations[key]
    return []


def _stack(origin: Origin) -> _Stack:
    return tuple(step.path if type(step) is ModuleRef else step for step in origin.steps)

"""Carrying measured time from the compiled program back to the Jaxpr, whose picture has the user's structure."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

from jaxloupe.analysis.cost.nodes import Cost
from jaxloupe.core.cells import Cell
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import ModuleRef, Origin


def on_jaxpr(seconds: Mapping[Cell, float], costs: Mapping[Cell, Cost]) -> dict[Cell, float]:
    """Each operation's time goes to the equations that have its call stack, or as much of it as any has."""
    equations = grouped(costs, lambda cell: (_stack(cell.origin), cell.origin.backward))

    @functools.cache
    def alike(stack: tuple[Hashable, ...], backward: bool, op: str) -> list[tuple[Cell, float]]:
        keys = ((stack[:length], own) for length in range(len(stack), 0, -1) for own in (backward, not backward))
        found = next((equations[key] for key in keys if key in equations), [])
        found = (
            [cell for cell in found if cell.node.op == op]
            or [cell for cell in found if not cell.is_wired_through]
            or found
        )
        weights = [costs[cell].flops + costs[cell].bytes + 1 for cell in found]
        total = sum(weights)
        return [(cell, weight / total) for cell, weight in zip(found, weights, strict=True)]

    placed: dict[Cell, float] = {}
    for cell, own in seconds.items():
        for equation, share in alike(_stack(cell.origin), cell.origin.backward, cell.node.lowered_from):
            placed[equation] = placed.get(equation, 0) + own * share
    return placed


def _stack(origin: Origin) -> tuple[Hashable, ...]:
    return tuple(step.path if type(step) is ModuleRef else step for step in origin.steps)

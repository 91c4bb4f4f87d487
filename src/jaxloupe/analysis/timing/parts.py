"""Dividing a kernel among the operations that went into it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jaxloupe.analysis.cost.nodes import NodeCosts
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, last_operation

# Inside a fusion these only compute an index.
_WEIGHTLESS = traits.BOOKKEEPING | {"broadcast", "iota", "reshape"}


class KernelPart(NamedTuple):
    cell: Cell
    weight: float
    flops: int
    """In one launch of the kernel."""


def parts_of(kernel: Cell, costs: NodeCosts) -> list[KernelPart]:
    """Returns the kernel's operations, with weights that add up to 1.

    An operation weighs its FLOPs. One that only moves data weighs the elements that it moves.
    """
    # A cond whose time is its own has taken a branch without kernels.
    parts = [] if kernel.node.op in traits.BRANCHES else list(_weighed_operations(kernel, costs, runs=1))
    total = sum(part.weight for part in parts)
    if not total:
        return [KernelPart(last_operation(kernel), weight=1, flops=0)]
    return [KernelPart(part.cell, part.weight / total, part.flops) for part in parts if part.weight]


def _weighed_operations(cell: Cell, costs: NodeCosts, runs: int) -> Iterator[KernelPart]:
    node = cell.node
    if cell.bodies and (node.op == "fusion" or node.op in traits.RUN_KERNELS):
        for body, count in zip(cell.bodies, costs.runs[node].counts, strict=True):
            for inner in body:
                yield from _weighed_operations(inner, costs, runs * count)
    elif cell.count and node.op not in _WEIGHTLESS:
        cost = costs.with_bodies(node)
        bits = max((array.bits for array in node.types), default=0)
        elements_moved = cost.bytes * 8 / (2 * bits) if bits else 0  # Each is read once and written once.
        yield KernelPart(cell, runs * (cost.flops or elements_moved), runs * cost.flops)

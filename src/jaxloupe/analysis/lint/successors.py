"""Which result of a function is the new version of which argument, as new weights are of the old ones."""

from __future__ import annotations

from collections.abc import Callable

from jaxloupe.analysis.cost.folded import literal_of
from jaxloupe.analysis.lint.flow import results_of, type_of
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, Source

_MAX_ANCESTORS = 8
_MAX_DECAY_FACTOR = 0.5
# `pmap` squeezes its mapped axis out of each argument, and broadcasts it back into each result.
_COPYING = traits.MARKERS | traits.RESHARDS | {"broadcast_in_dim", "copy", "output", "squeeze", "stop_gradient"}


def successors_of(inputs: list[Cell], cells: Cells, fits: Callable[[Cell, Cell], bool]) -> dict[Cell, Cell]:
    """Returns the output that is the new version of each input that has one.

    Args:
        inputs: The inputs to match. Where several could have one output, the earliest in this list gets it.
        cells: The whole program.
        fits: Whether an input's buffer could hold an output.
    """
    priority = {cell: number for number, cell in enumerate(inputs)}
    ancestors = _ancestors(cells, inputs)
    candidates: dict[Cell, list[Cell]] = {}
    for output in cells.outputs:
        candidates[output] = [cell for cell in ancestors.get(Source(output, 0), ()) if fits(cell, output)]

    successors: dict[Cell, Cell] = {}
    # Adam's new weights come from its moments too, so the new moments, which have fewer candidates, choose first.
    for output in sorted(cells.outputs, key=lambda output: len(candidates[output])):
        free = [cell for cell in candidates[output] if cell not in successors]
        if free:
            successors[min(free, key=priority.__getitem__)] = output
    return successors


def is_copy(output: Cell, argument: Cell) -> bool:
    """Returns whether an output has the very values of an argument."""
    cell, result = output, 0
    while cell is not argument:
        wires = cell.wires
        if cell.node.op == "shard_map":
            wires = [wire for wire in wires if wire.returned_as == result]
        elif cell.node.op not in _COPYING and cell.node.kind != "input":
            return False
        if not wires:
            return False
        cell, result = wires[0].source
    return True


def _ancestors(cells: Cells, inputs: list[Cell]) -> dict[Source, tuple[Cell, ...]]:
    """Returns the largest inputs that each value is a changed form of. A gradient, a product or a total has none."""
    ancestors: dict[Source, tuple[Cell, ...]] = {Source(cell, 0): (cell,) for cell in inputs}
    for cell in cells.all:
        node = cell.node
        if cell.origin.backward or node.op in traits.PRODUCTS or _is_weight_decay(cell):
            continue
        for wire in cell.wires:
            inherited = ancestors.get(wire.source)
            if not inherited:
                continue
            for result in results_of(wire, cell):
                is_reduced = 2 * node.types[result].size < type_of(wire).size
                if is_reduced and cell.count and not cell.bodies:
                    continue
                value = Source(cell, result)
                merged = list(dict.fromkeys(ancestors.get(value, ()) + inherited))
                if len(merged) > _MAX_ANCESTORS:
                    merged.sort(key=lambda ancestor: -ancestor.node.types[0].size)
                ancestors[value] = tuple(merged[:_MAX_ANCESTORS])
    return ancestors


def _is_weight_decay(cell: Cell) -> bool:
    """Returns whether a cell is the product in `gradient + 0.1 * weights`, which as a whole is still a gradient."""
    if cell.node.op != "mul" or len(cell.wires) != 1:
        return False
    if len(cell.wires[0].cell.users) < 2:  # Unlike a momentum, the weights are read by the loss too.
        return False
    factors = [literal_of(cell, position) for position in (0, 1)]
    if not any(factor and abs(factor) < _MAX_DECAY_FACTOR for factor in factors):
        return False
    for user in cell.users:
        if user.node.op == "add" and any(wire.cell.origin.backward for wire in user.wires):
            return True
    return False

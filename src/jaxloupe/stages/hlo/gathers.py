"""Charging an all-gather to the operation that asked for it.

Since JAX 0.12, an all-gather that XLA's partitioner adds has the origin of its operand. So we look in the Jaxpr for the
operation that reshards that operand, and give the all-gather that one's origin.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from jaxloupe._compat.stacks import GATHERS_TAKE_OPERANDS_STACK
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of, cells_of
from jaxloupe.core.graph import Region, regions
from jaxloupe.core.grouping import grouped
from jaxloupe.core.order import post_order
from jaxloupe.core.origin import NOWHERE

# XLA folds a transpose or a cast into what follows it.
_MAX_STEPS_TO_USER = 3


def charge_gathers_to_reshards(optimized: Region, jaxpr: Callable[[], Region]) -> None:
    """Changes the origins of the all-gathers in `optimized`, in place. `jaxpr` is called only if there are any."""
    if not GATHERS_TAKE_OPERANDS_STACK or not any(map(_has_gather, regions(optimized))):
        return
    reshards = _reshards_by_source(jaxpr())
    if not reshards:
        return
    for gather in Cells(optimized).all:
        if not _is_gather(gather.node.op):
            continue
        if any(caller.node.op == "call" for caller in callers_of(gather)):
            continue  # Inside a call, origins are relative to the call's.
        candidates = reshards.get(_key(_nearest_with_origin(gather)), [])
        reshard = _likeliest_reshard(gather, candidates)
        if reshard is not None:
            gather.node.origin = reshard.origin


def _reshards_by_source(jaxpr: Region) -> dict[Hashable, list[tuple[Cell, Cell]]]:
    """Returns pairs of a value and an operation that reshards it, by the `_key` of the value."""
    pairs = []
    for cell in cells_of(jaxpr).all:
        if _is_reshard(cell):
            pairs += [(source, cell) for source in _sources(cell)]
    return grouped(pairs, lambda pair: _key(pair[0]))


def _likeliest_reshard(gather: Cell, candidates: list[tuple[Cell, Cell]]) -> Cell | None:
    """Returns a reshard that feeds the same operation as the gather, or else one whose source is only resharded."""
    gather_users = set(map(_key, _users(gather, steps=1)))
    for _, reshard in candidates:
        if any(_key(user) in gather_users for user in _users(reshard, _MAX_STEPS_TO_USER)):
            return reshard
    for source, reshard in candidates:
        if all(map(_is_reshard, source.users)):
            return reshard
    return None


def _has_gather(region: Region) -> bool:
    return any(_is_gather(node.op) for node in region.nodes)


def _is_gather(op: str) -> bool:
    return op in ("all-gather", "all-gather-start")


def _is_reshard(cell: Cell) -> bool:
    is_shard_map_input = cell.node.kind == "input" and cell.caller is not None and cell.caller.node.op == "shard_map"
    return is_shard_map_input or cell.node.op in traits.RESHARDS


def _key(cell: Cell) -> Hashable:
    """Returns a key by which cells of the Jaxpr and of the optimized program can be matched."""
    if cell.node.kind in ("input", "output") and cell.caller is None:
        return cell.node.name
    return cell.origin.backward, cell.origin.module, cell.origin.call_site


def _sources(reshard: Cell) -> list[Cell]:
    """Returns the operands of a reshard and, for those that are inputs of a body, what the callers pass."""

    def operands(cell: Cell) -> list[Cell]:
        if cell is reshard or cell.node.kind == "input":
            return [wire.cell for wire in cell.wires]
        return []

    # A gather with the origin of one of these is one that the program itself asked for.
    explicit = ("shard_map", "all_gather")
    reached = post_order([reshard], operands)
    return [cell for cell in reached if cell is not reshard and not cell.node.op.startswith(explicit)]


def _nearest_with_origin(cell: Cell) -> Cell:
    """Follows first operands to a cell that has an origin, or to an argument, which has none to pass on."""
    while cell.wires and cell.node.origin is NOWHERE:
        cell = cell.wires[0].cell
    return cell


def _users(cell: Cell, steps: int) -> set[Cell]:
    """Returns the cells within `steps` uses of this one. A step through an operation that XLA added is not counted."""
    reached: set[Cell] = set()
    frontier = {cell}
    while frontier and steps:
        frontier = {user for used in frontier for user in used.users} - reached
        reached |= frontier
        if not any(user.node.origin is NOWHERE or user.node.op == "all-gather-done" for user in frontier):
            steps -= 1
    return reached

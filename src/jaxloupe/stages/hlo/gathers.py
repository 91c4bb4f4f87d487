"""Charging an all-gather to the operation that asked for it, where XLA gives it the metadata of its operand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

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
    """Changes the origins in `optimized`, which is newly made."""
    ops = (node.op for region in regions(optimized) for node in region.nodes)
    if not (GATHERS_TAKE_OPERANDS_STACK and any(map(_is_gather, ops))):
        return
    pairs = ((source, cell) for cell in filter(_is_reshard, cells_of(jaxpr()).all) for source in _sources(cell))
    reshards = grouped(pairs, lambda pair: _key(pair[0]))
    for gather in Cells(optimized).all if reshards else ():
        if not _is_gather(gather.node.op) or any(caller.node.op == "call" for caller in callers_of(gather)):
            continue  # In a call, origins are relative to that.
        # An argument has no origin to pass on.
        found = reshards.get(_key(gather if gather.node.origin is not NOWHERE else _first_source(gather)), [])
        users = set(map(_key, _users(gather, 1)))
        likely = [cell for _, cell in found if not users.isdisjoint(map(_key, _users(cell, _MAX_STEPS_TO_USER)))]
        likely += [cell for source, cell in found if all(map(_is_reshard, source.users))]
        if likely:
            gather.node.origin = likely[0].origin


def _is_gather(op: str) -> bool:
    return op in ("all-gather", "all-gather-start")


def _is_reshard(cell: Cell) -> bool:
    is_input = cell.node.kind == "input"
    return cell.node.op in traits.RESHARDS or (
        is_input and cell.caller is not None and cell.caller.node.op == "shard_map"
    )


def _key(cell: Cell) -> Hashable:
    """The same in both stages."""
    if cell.node.kind in ("input", "output") and cell.caller is None:
        return cell.node.name
    return cell.origin.backward, cell.origin.module, cell.origin.call_site


def _sources(cell: Cell) -> Iterator[Cell]:
    """Its operands, and where those come from if they are inputs of a body. A program's own gather is none."""
    found = post_order([cell], lambda own: [wire.cell for wire in own.wires if own is cell or own.node.kind == "input"])
    return (own for own in found if own is not cell and not own.node.op.startswith(("shard_map", "all_gather")))


def _first_source(cell: Cell) -> Cell:
    while cell.wires and cell.node.origin is NOWHERE:
        cell = cell.wires[0].cell
    return cell


def _users(cell: Cell, steps: int) -> set[Cell]:
    """Those that XLA made up are looked through, and count as no step."""
    found: set[Cell] = set()
    level = {cell}
    while level and steps:
        level = {user for used in level for user in used.users} - found
        found |= level
        steps -= all(user.node.origin is not NOWHERE and user.node.op != "all-gather-done" for user in level)
    return found

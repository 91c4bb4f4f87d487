"""`reused-key`: one random key is used twice, so that the results are not independent."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import Surroundings, is_called_by_user, jax_call_of
from jaxloupe.analysis.lint.flow import type_of
from jaxloupe.analysis.lint.key_values import SPLIT, KeyValue, KeyValues, may_make_keys
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.analysis.lint.splits import Splits
from jaxloupe.analysis.liveness import with_all_they_read
from jaxloupe.call.frames import is_in_packages
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of

_CHECKED_LIBRARIES = ("beartype", "distrax", "equinox", "flax", "haiku", "jaxtyping", "typeguard")
"""These are layers and wrappers. Any other library may go back to a key on purpose, as solvers do."""
# vmap runs all the branches of a cond to keep one, and a derivative's rule has to draw what its function did.
_REPEATING_CALLS = traits.BRANCHES | traits.CUSTOM_DERIVATIVES
_IF_MEANT = "If you mean it, say so with jax.random.clone."


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReusedKey(Mistake):
    rule = "reused-key"
    once_per_line = True

    use: Cell
    """A draw or a split."""
    earlier_use: Cell | None = None
    loop: Cell | None = None
    """Where there is no earlier use, the loop whose trips all use the same key."""

    def message(self) -> str:
        if self.earlier_use is not None:
            return (
                f"A key is {_verb(self.use)} here that was already {_verb(self.earlier_use)}"
                f" {_earlier_place(self.earlier_use, self.use)}, so the results are not independent."
                f" Give each use a key of its own from jax.random.split. {_IF_MEANT}"
            )
        assert self.loop is not None
        body = self.loop.node.bodies[-1]
        if body.doubt:
            trips = f"each trip of a {self.loop.node.op} loop"
        else:
            trips = f"each of the {body.runs:,} trips of a scan"
        return (
            f"The same key is {_verb(self.use)} on {trips}, so all trips get the same numbers. Scan over"
            f" jax.random.split(key, n), or use jax.random.fold_in(key, i). {_IF_MEANT}"
        )


def _verb(use: Cell) -> str:
    return "split" if use.node.op == SPLIT else "drawn from"


def _earlier_place(earlier: Cell, later: Cell) -> str:
    if earlier.origin.line != later.origin.line:
        return f"at {earlier.origin.line_text}"
    for first_caller, second_caller in zip(earlier.origin.shown_frames, later.origin.shown_frames, strict=False):
        if first_caller != second_caller:
            return f"on this line, which {first_caller} and {second_caller} both call"
    return "on this line"


def reused_keys(cells: Cells, surroundings: Surroundings) -> Iterator[ReusedKey]:
    draws = [cell for cell in cells.all if cell.node.op in traits.DRAWS]
    if not draws and all(cell.node.op != SPLIT for cell in cells.all):
        return
    outputs = [cell for cell in cells.outputs if may_make_keys(cell.node.types[0])]
    # Layers split a key whether or not they need one, which is harmless if nothing comes of it.
    needed = with_all_they_read(draws + outputs, lambda wire: may_make_keys(type_of(wire)))
    yield from _ReuseSearch(sorted(needed, key=lambda cell: cell.index), surroundings).run()


class _ReuseSearch:
    """Goes through the cells that make or use keys, in topological order."""

    def __init__(self, cells: list[Cell], surroundings: Surroundings) -> None:
        self._cells, self._surroundings = cells, surroundings
        self._values = KeyValues(cells, surroundings)
        self._splits = Splits(cells, self._values)
        self._last_uses: dict[int, Cell] = {}
        self._reported_split: dict[Cell, Cell] = {}
        """For each cell that depends on a split that has been reported, that split. It explains their repeats."""

    def run(self) -> Iterator[ReusedKey]:
        for cell in self._cells:
            for wire in cell.wires:
                if wire.cell in self._reported_split:
                    self._reported_split[cell] = self._reported_split[wire.cell]
            if not self._is_use(cell):
                continue
            key = self._values.of(cell.wires[0].source)
            earlier = self._earlier_use(cell, key)
            loop = None if earlier else self._repeating_loop(cell, key)
            if earlier is None and loop is None:
                continue
            if cell.node.op == SPLIT:
                self._reported_split[cell] = cell
            at_fault = (cell, earlier) if earlier else (cell,)
            yield ReusedKey(line=cell.origin.line_text, cells=at_fault, use=cell, earlier_use=earlier, loop=loop)

    def _is_use(self, cell: Cell) -> bool:
        if cell.node.op not in traits.DRAWS and cell.node.op != SPLIT:
            return False
        # A backward pass only draws again what the forward pass did not keep.
        if cell.origin.backward or not cell.wires:
            return False
        if any(not frame.is_user and _may_reuse_on_purpose(frame.file) for frame in cell.origin.frames):
            return False
        return _REPEATING_CALLS.isdisjoint(self._surroundings.inlined_calls(cell))

    def _earlier_use(self, use: Cell, key: KeyValue) -> Cell | None:
        """Returns an earlier use of the same key that conflicts with this one, and remembers this one."""
        numbers = key.numbers.ravel().tolist()
        # A use that excludes the last one excludes all that the last one did.
        last_uses = dict.fromkeys(self._last_uses[number] for number in numbers if number in self._last_uses)
        self._last_uses.update(dict.fromkeys(numbers, use))
        for last_use in last_uses:
            if self._reported_split.get(last_use) is not self._reported_split.get(use):
                continue
            is_repeat = self._splits.are_equal(last_use, use)
            earlier = self._splits.earlier_taker(use, last_use) if is_repeat else last_use
            if earlier and not _is_one_sampler(earlier, use) and not _are_in_exclusive_branches(earlier, use):
                return earlier
        return None

    def _repeating_loop(self, use: Cell, key: KeyValue) -> Cell | None:
        """Returns the innermost loop that makes this use of the same key on each of its trips."""
        if use in self._reported_split:
            return None
        for loop in self._surroundings.loops(use):
            if loop in key.varies_in:
                continue
            if _is_conditional(use, loop):
                return None
            # Flax's loops have settings that share its keys among the trips.
            is_meant = key.is_from_flax and not is_called_by_user(loop)
            is_inside_sampler = jax_call_of(loop) == jax_call_of(use)
            body = loop.node.bodies[-1]
            if is_meant or is_inside_sampler or not (body.doubt or body.runs > 1):
                continue
            if use.node.op != SPLIT or self._takes_one_key_on_each_trip(use, loop):
                return loop
        return None

    def _takes_one_key_on_each_trip(self, split: Cell, loop: Cell) -> bool:
        for value, reader, _ in self._splits.taken_keys(split):
            is_returned_by_branch = reader.node.op in traits.BRANCHES
            if loop not in value.varies_in and not is_returned_by_branch and not _is_conditional(reader, loop):
                return True
        return False


@functools.cache
def _may_reuse_on_purpose(file: str) -> bool:
    return not is_in_packages(file, _CHECKED_LIBRARIES) or is_in_packages(file, ["equinox.internal"])


def _is_conditional(cell: Cell, loop: Cell) -> bool:
    """Returns whether a cell is in a branch inside a loop, which may be taken on one trip only."""
    outside = set(callers_of(loop))
    return any(caller.node.op in traits.BRANCHES and caller not in outside for caller in callers_of(cell))


def _is_one_sampler(first: Cell, second: Cell) -> bool:
    """Returns whether two uses are in one call of a function of `jax.random` that tries several methods."""
    if first.origin.call_site != second.origin.call_site:
        return False
    one, other = _outermost_in_jax(first), _outermost_in_jax(second)
    if one is other:
        return True
    # A sampler that has been inlined leaves a different loop for each method.
    are_loops = one.node.op == other.node.op == "while"
    return are_loops and one.node.bodies[-1].region is not other.node.bodies[-1].region


def _outermost_in_jax(use: Cell) -> Cell:
    """Returns the outermost cell around a use that the same call into JAX made."""
    call = jax_call_of(use)
    return [use, *itertools.takewhile(lambda caller: jax_call_of(caller) == call, callers_of(use))][-1]


def _are_in_exclusive_branches(first: Cell, second: Cell) -> bool:
    around_first = set(callers_of(first))
    shared = next((caller for caller in callers_of(second) if caller in around_first), None)
    if shared is None or shared.node.op not in traits.BRANCHES:
        return False
    # A body's cells are numbered in one run, so the two are apart if a body ends between them.
    return any(first.index <= body[-1].index < second.index for body in shared.bodies if body)

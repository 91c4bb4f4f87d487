"""`reused-key`: one random key is drawn from or split twice, so that the results are not independent."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import Surroundings, call_of, is_called_by_user
from jaxloupe.analysis.lint.flow import type_of
from jaxloupe.analysis.lint.key_values import KeyValue, KeyValues, may_make_keys
from jaxloupe.analysis.liveness import with_all_they_read
from jaxloupe.capture.frames import is_in_packages
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, callers_of

_SPLIT = "random_split"
_LAYERS_AND_WRAPPERS = ("beartype", "distrax", "equinox", "flax", "haiku", "jaxtyping", "typeguard")
# vmap runs all the branches of a cond to keep one, and a derivative's rule has to draw what its function did.
_REPEATING = traits.BRANCHES | traits.CUSTOM_DERIVATIVES
_IF_MEANT = "If you mean it, say so with jax.random.clone."


def reused_keys(cells: Cells, around: Surroundings) -> Iterator[tuple[str, str]]:
    draws = [cell for cell in cells.all if cell.node.op in traits.DRAWS]
    if not draws and all(cell.node.op != _SPLIT for cell in cells.all):
        return
    outputs = [cell for cell in cells.outputs if may_make_keys(cell.node.types[0])]
    # Layers split a key whether or not they need one, which is harmless if nothing comes of it.
    sources = with_all_they_read(draws + outputs, lambda wire: may_make_keys(type_of(wire)))
    needed = sorted(sources, key=lambda cell: cell.index)
    values = KeyValues(needed, around)
    last_uses: dict[int, Cell] = {}
    for use in needed:
        if not _is_use(use, around):
            continue
        key = values.of(use.wires[0].source)
        numbers = key.numbers.ravel().tolist()
        # A use that excludes the last one excludes all that the last one did.
        earlier = dict.fromkeys(filter(None, map(last_uses.get, numbers)))
        last_uses.update(dict.fromkeys(numbers, use))
        if other := next((other for other in earlier if _are_separate_uses(other, use)), None):
            yield use.origin.line_text, _twice(other, use)
        elif trips := _trips_with_one_key(use, key, around.loops(use)):
            yield (
                use.origin.line_text,
                f"The same key is {_verb(use)} on {trips}, so all trips get the same numbers. Scan over"
                f" jax.random.split(key, n), or use jax.random.fold_in(key, i). {_IF_MEANT}",
            )


def _is_use(cell: Cell, around: Surroundings) -> bool:
    """A backward pass only draws again what the forward pass did not keep."""
    if (cell.node.op not in traits.DRAWS and cell.node.op != _SPLIT) or cell.origin.backward or not cell.wires:
        return False
    if any(not frame.is_user and _may_reuse_on_purpose(frame.file) for frame in cell.origin.frames):
        return False
    return _REPEATING.isdisjoint(around.dissolved_calls(cell))


@functools.cache
def _may_reuse_on_purpose(file: str) -> bool:
    """As solvers do."""
    return not is_in_packages(file, _LAYERS_AND_WRAPPERS) or is_in_packages(file, ["equinox.internal"])


def _is_one_sampler(first: Cell, second: Cell) -> bool:
    """Some functions of `jax.random` try several methods with one key. An inlined one leaves a loop for each."""
    if first.origin.call_site != second.origin.call_site:
        return False
    one, other = _outermost_in_jax(first), _outermost_in_jax(second)
    are_loops = one.node.op == other.node.op == "while"
    return one is other or (are_loops and one.node.bodies[-1].region is not other.node.bodies[-1].region)


def _outermost_in_jax(use: Cell) -> Cell:
    call = call_of(use)
    return [use, *itertools.takewhile(lambda caller: call_of(caller) == call, callers_of(use))][-1]


def _are_separate_uses(first: Cell, second: Cell) -> bool:
    if _is_one_sampler(first, second):
        return False
    around_first = set(callers_of(first))
    shared = next((caller for caller in callers_of(second) if caller in around_first), None)
    if shared is None or shared.node.op not in traits.BRANCHES:
        return True
    # A body's cells are numbered in one run.
    return not any(first.index <= body[-1].index < second.index for body in shared.bodies if body)


def _trips_with_one_key(use: Cell, key: KeyValue, loops: list[Cell]) -> str | None:
    for loop in reversed(loops[key.depth :]):
        outside = set(callers_of(loop))
        if any(caller.node.op in traits.BRANCHES and caller not in outside for caller in callers_of(use)):
            return None  # The branch may be taken only once.
        # Flax's loops have settings that share its keys among the trips.
        if (is_called_by_user(loop) or not key.is_from_flax) and call_of(loop) != call_of(use):
            body = loop.node.bodies[-1]
            if body.doubt:
                return f"each trip of a {loop.node.op} loop"
            if body.runs > 1:
                return f"each of the {body.runs:,} trips of a scan"
    return None


def _verb(use: Cell) -> str:
    return "split" if use.node.op == _SPLIT else "drawn from"


def _twice(first: Cell, second: Cell) -> str:
    place = f"at {first.origin.line_text}"
    if first.origin.line == second.origin.line:
        calls = zip(first.origin.own_frames, second.origin.own_frames, strict=False)
        apart = next(((a, b) for a, b in calls if a != b), None)
        place = f"on this line, which {apart[0]} and {apart[1]} both call" if apart else "on this line"
    return (
        f"A key is {_verb(second)} here that was already {_verb(first)} {place}, so the results are not independent."
        f" Give each use a key of its own from jax.random.split. {_IF_MEANT}"
    )

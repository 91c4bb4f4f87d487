"""Comparing what two calls return, and the states that they leave."""

from __future__ import annotations

import math
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe.analysis.values.distances import Distance, distance
from jaxloupe.call.holders import MISSING, holders_of
from jaxloupe.call.leaves import RESULT
from jaxloupe.call.reach import Part, pytree_children
from jaxloupe.call.running import Trial
from jaxloupe.core.functions import closure_of
from jaxloupe.core.origin import Path
from jaxloupe.frameworks import hijax, is_leaf, nnx

Leaves = dict[Path, Any]


class Incomparable(NamedTuple):
    """Two leaves that have no distance. One that is absent is `MISSING`."""

    path: Path
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return (
            f"{''.join(self.path)} is {_described(self.ours)} in the first, and {_described(self.theirs)} in the second"
        )


class Comparison(NamedTuple):
    distance: Distance
    """That of the leaves that are furthest apart. It is infinite if there is a mismatch."""
    mismatch: Incomparable | None = None


class StateChanges(NamedTuple):
    before: Leaves
    after: Leaves


def result_leaves(result: Any) -> Leaves:
    return dict(_leaves(Part(RESULT, result), ()))


def state_changes(trial: Trial, paths: Mapping[int, Path]) -> StateChanges:
    """Returns the leaves that a call has changed. `paths` names objects, by their ids, as the other call does."""
    state = StateChanges({}, {})
    for change in trial.snapshot.changes():
        path, holder, before, is_argument = change.watched
        for key in change.keys:
            if nnx.is_bookkeeping(str(key)):
                continue
            key_path = holder.path_of(paths.get(id(holder.owner), path), key)
            old, new = (dict(_leaves(Part(key_path, side.get(key, MISSING)), ())) for side in (before, change.contents))
            if not is_argument:  # A global that gets its first array is a cache, and one without arrays a log.
                old = {leaf_path: leaf for leaf_path, leaf in old.items() if hasattr(leaf, "shape")}
                new = {leaf_path: leaf for leaf_path, leaf in new.items() if leaf_path in old}
            state.before.update(zip(old, map(trial.original_of, old.values()), strict=True))
            state.after.update(dict.fromkeys(old, MISSING) | new)
    return state


def _leaves(part: Part, around: tuple[int, ...]) -> Iterator[Part]:
    """Yields the leaves of pytrees and of plain objects. `around` has the ids of the objects that this one is in."""
    path, value = part
    if value is None or value is MISSING or id(value) in around:
        return
    if isinstance(value, jax.Ref | np.ndarray):  # These are about to be put back as they were.
        yield Part(path, value[...].copy())
        return
    inner = _inner_parts(part)
    if inner is None:
        yield part
    for child in inner or ():
        yield from _leaves(child, (*around, id(value)))


def _inner_parts(part: Part) -> list[Part] | None:
    """Returns None for a leaf."""
    path, value = part
    if nnx.is_variable(value):
        return [Part(path, hijax.readable(value).get_raw_value())]
    if not is_leaf(value):
        return [Part((*path, step), child) for step, child in pytree_children(value)]
    if isinstance(value, types.FunctionType):  # Each run may make its own, from the same code.
        closure = [Part((*path, f".<{name}>"), inner) for name, inner in closure_of(value).items()]
        return [Part(path, value.__code__), *closure]
    holders = [] if isinstance(value, set | numbers.Number) else holders_of(value)
    parts = [Part(holder.path_of(path, key), inner) for holder in holders for key, inner in holder.read().items()]
    return parts if holders else None


def compare_states(ours: StateChanges, theirs: StateChanges) -> Comparison:
    """What only one call has changed is compared with the value that it had before."""
    before = ours.before | theirs.before
    return compare_leaves(before | ours.after, before | theirs.after)


def compare_leaves(ours: Leaves, theirs: Leaves) -> Comparison:
    error = largest = 0.0
    for path in ours | theirs:
        a, b = ours.get(path, MISSING), theirs.get(path, MISSING)
        apart = _distance_of_leaves(a, b)
        if apart is None:
            return Comparison(Distance(math.inf, math.inf), Incomparable(path, a, b))
        error, largest = max(error, apart.error), max(largest, apart.largest)
    return Comparison(Distance(error, largest))


def _distance_of_leaves(a: Any, b: Any) -> Distance | None:
    if a is b:
        return Distance(0.0, 0.0)
    if _is_numeric(a) and _is_numeric(b):
        return distance([a], [b])
    is_equal = np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
    return Distance(0.0, 0.0) if is_equal is True else None


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm" and leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, jax.Array | int | float | complex)


def _described(leaf: Any) -> str:
    if leaf is MISSING:
        return "absent"
    if _is_numeric(leaf):
        return f"of shape {np.shape(leaf)}"
    return repr(leaf[:40]) if isinstance(leaf, str) else f"a {type(leaf).__name__}"

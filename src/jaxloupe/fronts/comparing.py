"""`compare`."""

from __future__ import annotations

import functools
import io
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe.analysis.values.comparing import Deviation, Endings, Output, deviation_table, outputs_in, paired
from jaxloupe.analysis.values.results import (
    Leaves,
    StateChanges,
    compare_leaves,
    compare_states,
    result_leaves,
    state_changes,
)
from jaxloupe.analysis.values.taps import MAX_TRIPS, By, Taps
from jaxloupe.analysis.values.watcher import Plan
from jaxloupe.call.reach import Part, data_and_code_parts, pytree_parts, reachable
from jaxloupe.call.resolving import Call, resolve_call
from jaxloupe.call.running import Trial, check_concrete, roots_of
from jaxloupe.call.snapshot import without_records
from jaxloupe.capture.as_plain_call import capture_with_marks
from jaxloupe.core.nesting import refusing_overflow, room_to_nest
from jaxloupe.core.origin import Path
from jaxloupe.core.table import Table
from jaxloupe.core.units import first_few
from jaxloupe.frameworks import nnx
from jaxloupe.run.inputs import captured_refs, restoring

_STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)


class _WatchedRun(NamedTuple):
    outputs: list[Output]
    result: Leaves
    notes: list[str]
    refs: list[Any]
    """Those that the function closes over."""


def compare(f: Callable[..., Any], g: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Table[Deviation]:
    """Runs `f` and `g` on the same arguments, and lists in order how far the outputs of their layers differ.

    Without a module in common it compares the lines that they share. Each is run as it is given, jitted or not, and
    the arguments are left untouched. Rows have a `name`, `backward` and `iterations` as in `Values.table`, the `error`
    relative to the norm of `f`'s array, and the `largest` difference of one element. The last row is the result, and
    a row before it the state that the calls leave. Where those cannot be compared, the error is infinite. The printed
    table names where the error first jumps.

    Examples:
        >>> def spread(x):
        ...     mean_square = jnp.mean(x**2)
        ...     return mean_square - jnp.mean(x) ** 2
        >>> table = jl.compare(spread, lambda x: spread(x.astype("bfloat16")), jnp.linspace(99, 101, 64))
        >>> [row.error > 0.5 for row in table]
        [False, True, True]
    """
    calls = [resolve_call(fun, args, kwargs, enters_jit=False) for fun in (f, g)]
    for call in calls:
        check_concrete("compare", call)
    with refusing_overflow(), room_to_nest():
        ours, theirs = (_watched_run(call, "module") for call in calls)
        if not paired(ours.outputs, theirs.outputs):
            ours, theirs = (_watched_run(call, "line") for call in calls)

    paths: dict[int, Path] = {}
    our_result, our_state = _plain_run(calls[0], ours.refs, paths)
    their_result, their_state = _plain_run(calls[1], theirs.refs, paths)
    has_state = our_state.after or their_state.after or _has_stateful_objects((args, kwargs))
    endings = Endings(
        result=compare_leaves(our_result, their_result),
        watched_result=compare_leaves(ours.result, theirs.result),
        state=compare_states(our_state, their_state) if has_state else None,
    )
    notes = list(dict.fromkeys(ours.notes + theirs.notes))
    if endings.result.distance.error or (endings.state and endings.state.distance.error):
        notes += _notes_on_streams(calls)
    return deviation_table(ours.outputs, theirs.outputs, endings, notes)


def _notes_on_streams(calls: list[Call]) -> list[str]:
    """An iterator or a random generator cannot be put back, so each run gets other values from it."""
    roots = [root for call in calls for root in roots_of(call)]
    parts = reachable(roots, functools.partial(without_records, data_and_code_parts))
    streams = [part.name for part in parts if _is_stream(part.value)]
    if not streams:
        return []
    return [f"It is not sure that the functions differ: each run that reads {first_few(streams, 3)} gets other values."]


def _is_stream(value: object) -> bool:
    return isinstance(value, _STREAMS) and not isinstance(value, io.IOBase)


def _watched_run(call: Call, by: By) -> _WatchedRun:
    with Trial(call) as trial:
        marked = capture_with_marks(trial.call, marks_lines=by == "line")
        taps = Taps(marked.capture)
        everything = taps.of(by)
        if not everything and by == "module":
            return _WatchedRun([], {}, [], [])
        watched = [tap for tap in everything if all(loop.trips is not None for loop in tap.loops)]
        notes = taps.notes(by)
        if len(watched) < len(everything):
            notes = [*notes, f"What runs in a while loop, or a scan of more than {MAX_TRIPS} trips, is not compared."]
        plan = Plan(taps, (), {tap.place for tap in watched})
        # The Jaxpr may have refs that are out of the trial's reach, such as in a library's object.
        refs = captured_refs(marked.capture)
        with restoring(refs):
            outputs, readings = plan.run(marked.capture.traced.jaxpr, marked.inputs)
            result = result_leaves(marked.commit(outputs))
        return _WatchedRun(outputs_in(watched, taps, readings), result, notes, refs)


def _plain_run(call: Call, refs: list[Any], paths: dict[int, Path]) -> tuple[Leaves, StateChanges]:
    """Adds the objects that it reaches to `paths`, so that both functions call one object by one name."""
    with restoring(refs), Trial(call) as trial:
        result = trial.run()
        for watched in trial.snapshot.watched:
            paths.setdefault(id(watched.holder.owner), watched.path)
        return result_leaves(result), state_changes(trial, paths)


def _has_stateful_objects(arguments: Any) -> bool:
    parts = reachable([Part((), arguments)], lambda part: pytree_parts(part) or ())
    return any(isinstance(part.value, (jax.Ref, *nnx.node_types())) for part in parts)

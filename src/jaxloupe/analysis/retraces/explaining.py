"""Choosing what `watch_compiles` compares with: the same function, a function made alike, or the same line.

JAX reports each phase of a call (trace, lower, compile) as one piece of `Work`. Its `CacheMiss` is the call of a jit
that led to it, if one is on the stack, and a `Tally` is the row of the table that it is charged to.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Hashable
from typing import Any

from jaxloupe._compat import cache_misses, jit_wrappers
from jaxloupe._compat.cache_misses import CacheMiss
from jaxloupe._compat.trace_events import Phase, Work
from jaxloupe.analysis.retraces.causes import (
    FIRST_CALL,
    FIRST_IN_BLOCK,
    NO_DIFFERENCE,
    TRACED_BEFORE_BLOCK,
    Cause,
    Note,
    Reason,
)
from jaxloupe.analysis.retraces.definitions import FunctionDefinition
from jaxloupe.analysis.retraces.differences import placement_changes
from jaxloupe.analysis.retraces.history import MAX_CALLS, CallRecord, History
from jaxloupe.analysis.retraces.identity import Contents, contents, new_object
from jaxloupe.analysis.retraces.report import Tally
from jaxloupe.analysis.retraces.signature import Signature, signature_of
from jaxloupe.call.resolving import Argument


class Explainer:
    """Finds the causes of the traces and compiles of one block."""

    def __init__(self) -> None:
        # As in JAX's caches, what is known of a function dies with it. A jit and a pmap of it are kept apart.
        self._functions = collections.defaultdict[str, weakref.WeakKeyDictionary[Any, _FunctionHistory]](
            weakref.WeakKeyDictionary
        )
        self._operations = collections.defaultdict[Hashable, History](History)
        self._seen_bodies = weakref.WeakSet[Any]()
        self._latest_contents: dict[Hashable, Contents] = {}
        """What the latest function of each definition held, to compare with when another is made."""
        self._compiles_at_latest_body: dict[Hashable, int] = {}
        """For each definition of a loop's or branch's body, its row's count of compiles when it was last traced."""
        self._with_new_functions: set[Tally] = set()
        """The rows whose compiles are already explained by a function that is made anew."""
        self._expected_phases = collections.Counter[tuple[Tally, Phase]]()

    def explain(
        self, work: Work, tally: Tally, miss: CacheMiss | None, definition: FunctionDefinition | None, caller: Hashable
    ) -> list[Cause]:
        """Returns the causes of some work. There are none if another phase of the same call explains it."""
        is_expected = self._is_expected(tally, work.phase)
        if miss and definition and tally.is_function and (work.phase is Phase.TRACE or not miss.is_transformed):
            return self._explain_function(work, tally, miss, definition)
        if work.phase is Phase.TRACE:
            return []

        operands = cache_misses.operands(work)
        if operands is None:  # It is `traced.lower()` or `lowered.compile()`.
            reason = Reason.LOWERED_APART if work.phase is Phase.LOWER else Reason.LOWERED_BEFORE_BLOCK
            return [] if is_expected else [Note(reason)]
        if work.phase is Phase.LOWER:
            return []

        name = definition.name if definition else cache_misses.source_of(work).name
        transformations = miss.transformations if miss and miss.is_transformed else None
        history = self._operations[tally, name, caller, transformations, miss is None]
        return self._explain_operation(_operation_record(miss, operands), history, tally, name)

    def explain_body(self, fun: Any, definition: FunctionDefinition, tally: Tally) -> list[Cause]:
        """Returns a cause if the body of an eager loop or branch is a new function of a known definition."""
        if fun in self._seen_bodies:
            return []
        self._seen_bodies.add(fun)
        key = tally, definition.code, definition.wrappers
        if self._compiles_at_latest_body.get(key) == tally.compiles:
            return []  # The branches of one switch may come from one factory.
        self._compiles_at_latest_body[key] = tally.compiles
        return self._explain_new_function(key, fun, definition.name, tally)

    def _is_expected(self, tally: Tally, phase: Phase) -> bool:
        """Counts a phase, and returns whether it continues a call whose previous phase was seen in this block.

        A call is traced, lowered and compiled in that order, so each phase leaves the next one expected.
        """
        if phase is not Phase.COMPILE:
            self._expected_phases[tally, Phase(phase + 1)] += 1
        if not self._expected_phases[tally, phase]:
            return False
        self._expected_phases[tally, phase] -= 1
        return True

    def _explain_function(
        self, work: Work, tally: Tally, miss: CacheMiss, definition: FunctionDefinition
    ) -> list[Cause]:
        wrapper, owner = jit_wrappers.wrapper_of(miss), jit_wrappers.cache_owner(miss)
        histories = self._functions[wrapper]
        made_anew: list[Cause] = []
        if owner not in histories:
            key = tally, definition.code, definition.wrappers, wrapper
            made_anew = self._explain_new_function(key, jit_wrappers.written_function(miss), definition.name, tally)
        causes = histories.setdefault(owner, _FunctionHistory()).explain(work, miss)
        return made_anew if made_anew and causes in ([FIRST_CALL], [FIRST_IN_BLOCK]) else causes

    def _explain_new_function(self, key: Hashable, fun: Any, name: str, tally: Tally) -> list[Cause]:
        """Returns how `fun` differs from the last function made from its definition, or nothing if it is the first."""
        old, new = self._latest_contents.get(key), contents(fun)
        self._latest_contents[key] = new
        if old is None:
            return []
        self._with_new_functions.add(tally)
        return [new_object("", name, old, new)]

    def _explain_operation(self, record: CallRecord, history: History, tally: Tally, name: str) -> list[Cause]:
        """Explains work that JAX reports only when it compiles: an eager operation, or a jit under eager `grad`."""
        explanation = history.explain_either(record)
        history.remember(record)
        if explanation is not None and explanation.causes:
            return explanation.causes
        if tally in self._with_new_functions:
            return []
        if explanation is None:
            return [Note(Reason.FIRST_UNDER_TRANSFORMATION) if tally.is_function else FIRST_IN_BLOCK]
        return [Note(Reason.SAME_TYPES_IN_SCAN if name == "scan" else Reason.SAME_TYPES, name)]


class _FunctionHistory:
    """The history of a jitted function, from the phases that JAX reports and from its caches."""

    def __init__(self) -> None:
        self._history = History()
        self._has_read_cache = False

    def explain(self, work: Work, miss: CacheMiss) -> list[Cause]:
        new = _call_record(miss)
        new.phase = work.phase
        try:
            if work.phase is Phase.TRACE:
                return self._explain_trace(new, miss)
            return self._explain_compile(new, work, miss)
        finally:
            self._history.remember(new)

    def _explain_trace(self, new: CallRecord, miss: CacheMiss) -> list[Cause]:
        if_first = FIRST_CALL if self._has_read_cache else self._read_cache(new, miss)
        explanation = self._history.explain_trace(new)
        if explanation is None:
            return [if_first]
        return explanation.causes or [NO_DIFFERENCE]

    def _read_cache(self, new: CallRecord, miss: CacheMiss) -> Note:
        """Adds the calls before the block to the history. Returns what to say if that leaves none to compare with."""
        self._has_read_cache = True
        earlier_calls = jit_wrappers.earlier_calls(miss)
        if earlier_calls is None:
            return FIRST_IN_BLOCK
        if_first = FIRST_CALL
        for call, settings in earlier_calls[:MAX_CALLS]:
            written = jit_wrappers.written_call(call, miss)
            if written is None:
                if_first = TRACED_BEFORE_BLOCK
                continue
            signature = signature_of(written, jit_wrappers.wrapper_of(call))
            signature.forget_placements()
            earlier = CallRecord(signature, {**settings, **written.settings}, phase=Phase.COMPILE)
            if not earlier.shares_trace(new):  # The trace in hand may be in the cache already.
                self._history.calls.append(earlier)
        return if_first

    def _explain_compile(self, new: CallRecord, work: Work, miss: CacheMiss) -> list[Cause]:
        for old in self._history.calls:
            if old.phase < new.phase and new.shares_trace(old):
                is_same_call = old.phase is Phase.TRACE or not new.compile_causes(old)
                if is_same_call:  # Its earlier phase has been explained.
                    self._history.forget(old)
                    return []
        explanation = self._history.explain_compile(new)
        if explanation is not None:
            return explanation.causes or [NO_DIFFERENCE]

        # The trace is from before the block, but JAX may remember what it was lowered for.
        lowered_calls = cache_misses.cached_placements(work, miss)[:MAX_CALLS]
        moves = [placement_changes(_call_record(call).signature, new.signature) for call in lowered_calls]
        return min(filter(None, moves), key=len, default=[TRACED_BEFORE_BLOCK])


def _call_record(miss: CacheMiss) -> CallRecord:
    written = jit_wrappers.written_call(miss)
    assert written is not None  # Only the module of an earlier call can be gone.
    return CallRecord(
        signature_of(written, jit_wrappers.wrapper_of(miss)),
        settings={**cache_misses.settings(), **written.settings},
        options={**miss.options, "the devices of the mesh in context": cache_misses.devices_in_context()},
    )


def _operation_record(miss: CacheMiss | None, operands: dict[str, Any]) -> CallRecord:
    if miss is None:  # A backward pass is run without a call of a jit.
        arguments = [Argument(value, name=name) for name, value in operands.items()]
        return CallRecord(Signature(arguments, "jax"), cache_misses.settings())
    record = _call_record(miss.without_tracers() if miss.is_transformed else miss)
    if cache_misses.is_primitive(miss.fun):
        record.parameters = contents(cache_misses.parameters(miss.fun))
    return record

"""Charging each trace and compile to a function or a line."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable

from jaxloupe._compat import cache_misses
from jaxloupe._compat.cache_misses import CacheMiss
from jaxloupe._compat.jit_wrappers import written_function
from jaxloupe._compat.trace_events import Phase, Work, callers, is_nested
from jaxloupe.analysis.retraces.explaining import Explainer
from jaxloupe.analysis.retraces.naming import FunctionDefinition, definition_of
from jaxloupe.analysis.retraces.report import Compile, Tally
from jaxloupe.capture.frames import frame_at, is_users

_SOURCE = re.compile(r"(.*?)(?: at (.*):(\d+))?")

Place = tuple[str, int]


class Ledger:
    def __init__(self, packages: frozenset[str]) -> None:
        self._packages = packages
        self._tallies: dict[Hashable, Tally] = {}
        self._by_source: dict[str, Tally] = {}
        self._explainer = Explainer()
        # Never held while causes are sought. That runs the user's `==`, which may wait for another thread's compile.
        self._lock = threading.RLock()

    def rows(self) -> list[Compile]:
        with self._lock:
            return [tally.row() for tally in self._tallies.values()]

    def enter(self, work: Work, seconds: Callable[[], float]) -> None:
        """What a library traces inside another trace or a lowering is part of that, and `seconds` is not called."""
        is_trace = work.phase is Phase.TRACE
        miss = cache_misses.cache_miss(work)
        is_jit = is_trace and miss is not None and work.traced is miss.fun
        nested = is_trace and is_nested(work)
        if nested and not is_jit:
            return
        definition = definition_of(written_function(miss)) if miss else None
        if nested and not self._is_users(definition):
            return
        with self._lock:
            tally = self._tally_of_call(work, miss, definition) if miss and definition else self._tally_of_source(work)
            tally.seconds += seconds()
            if work.error is not None:
                return tally.add_causes([f"stopped by {work.error.__name__}"])
            tally.traces += is_jit
            tally.nested_traces += nested
            tally.compiles += work.phase is Phase.COMPILE
            tally.from_disk += work.is_from_disk
        try:
            if is_jit or not is_trace:
                causes = self._explainer.causes(work, tally, miss, definition, self._caller(work))
            else:
                causes = self._of_body(work, tally) if tally.name is None and miss is None else []
        except Exception as error:
            causes = [f"not known: comparing the calls raised {type(error).__name__}"]
        with self._lock:
            tally.add_causes(causes)

    def _is_users(self, definition: FunctionDefinition | None) -> bool:
        return bool(definition and definition.code and is_users(definition.code.co_filename, self._packages))

    def _caller(self, work: Work) -> Place | None:
        frame = next((f for f in callers(work) if is_users(f.f_code.co_filename, self._packages)), None)
        return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)

    def _tally(self, name: str, place: Place | None, work: Work) -> Tally:
        """A library's function is listed at the line that calls it, and JAX's own are listed together."""
        is_operation = place is None or cache_misses.is_of_jax(place[0])
        is_own = place is not None and is_users(place[0], self._packages)
        place = place if is_own else self._caller(work)
        key = None if is_operation else name, place
        if key not in self._tallies:
            self._tallies[key] = Tally(key[0], str(frame_at(*place, "")) if place else "", is_own)
        if is_operation and name:
            self._tallies[key].operations[name] = None
        return self._tallies[key]

    def _tally_of_call(self, work: Work, miss: CacheMiss, definition: FunctionDefinition) -> Tally:
        tally = self._tally(definition.name, _place_of(definition), work)
        if tally.name is not None:
            self._by_source[miss.source] = tally
        return tally

    def _tally_of_source(self, work: Work) -> Tally:
        source = cache_misses.source_of(work)
        if source in self._by_source and (work.phase is not Phase.TRACE or cache_misses.traced_for(work) == "jit"):
            return self._by_source[source]
        if work.phase is Phase.TRACE:
            return self._tally("", None, work)
        name, file, line = _SOURCE.fullmatch(source).groups()  # type: ignore[union-attr]
        return self._tally(name, (file, int(line)) if file else None, work)

    def _of_body(self, work: Work, tally: Tally) -> list[str]:
        """That of an eager loop or branch, which compiles anew if its function is new."""
        for fun in (work.traced, *cache_misses.functions_in(work.traced)):
            if self._is_users(definition := definition_of(fun)):
                with self._lock:
                    tally.bodies[definition.name] = None
                    tally.traces += 1
                is_compiled_whole = "remat" not in cache_misses.traced_for(work)
                return self._explainer.of_body(fun, definition, tally) if is_compiled_whole else []
        return []


def _place_of(definition: FunctionDefinition) -> Place | None:
    return (definition.code.co_filename, definition.code.co_firstlineno) if definition.code else None

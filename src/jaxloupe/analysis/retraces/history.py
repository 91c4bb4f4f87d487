"""What one function has been traced and compiled for, and so why a call finds nothing in the cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jaxloupe._compat import cache_misses
from jaxloupe._compat.cache_misses import CacheMiss
from jaxloupe._compat.jit_wrappers import library_of, written_call
from jaxloupe._compat.trace_events import Phase, Work
from jaxloupe.analysis.retraces.causes import causes, moves
from jaxloupe.analysis.retraces.identity import Contents, changes
from jaxloupe.analysis.retraces.signature import Signature, is_same_key
from jaxloupe.capture.call import Argument, Call, resolve_call, static
from jaxloupe.pytree.leaves import describe

MAX_SIGNATURES = 32
FIRST_CALL = "first call"
FIRST_IN_BLOCK = "first in this block"
UNKNOWN = "not known: neither the arguments nor the settings differ, so a cache may have been cleared"
TRACED_EARLIER = "not known: it was traced before the block"


@dataclasses.dataclass
class Attempt:
    signature: Signature
    settings: Mapping[str, Any]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parameters: Contents = dataclasses.field(default_factory=dict)
    """Those of a primitive."""
    reached: Phase = Phase.TRACE

    def shares_trace(self, other: Attempt) -> bool:
        return self.signature.is_same(other.signature) and is_same_key(self.settings, other.settings)

    def distance(self, other: Attempt) -> int:
        others = [*changes(self.parameters, other.parameters), *_changed(other.settings, self.settings)]
        return self.signature.distance(other.signature) + len(others)

    def why_traced(self, old: Attempt) -> list[str]:
        parameters = ["{}: {} -> {}".format(*change) for change in changes(old.parameters, self.parameters)]
        return causes(old.signature, self.signature) + parameters + _changed(old.settings, self.settings)

    def why_compiled(self, old: Attempt) -> list[str]:
        return moves(old.signature, self.signature) + _changed(old.options, self.options)


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    texts = ((k, _text(old[k]), _text(new[k])) for k in new if k in old and not is_same_key(old[k], new[k]))
    return [f"{k}: changed" if a == b or " at 0x" in a + b else f"{k}: {a} -> {b}" for k, a, b in texts]


def _text(value: Any) -> str:
    if isinstance(value, jax.sharding.AbstractMesh | jax.sharding.Mesh):
        return f"{dict(value.shape)}"
    if isinstance(value, tuple) and any(isinstance(part, jax.NamedSharding) for part in value):
        return describe(tuple(getattr(part, "spec", None) for part in value))
    return describe(value)


def _signature_of(miss: CacheMiss, present: CacheMiss | None = None) -> Signature:
    written, library = written_call(miss, present), library_of(miss)
    if written is None:
        raise LookupError("The arguments of this call are gone.")
    args = [static(value) if i in written.static else value for i, value in enumerate(written.args)]
    kwargs = {key: static(value) if key in written.static else value for key, value in written.kwargs.items()}
    call = resolve_call(written.fun, args, kwargs)
    if library == "equinox":  # All partials of one function share a jit, to which they are a static argument.
        call.arguments.append(Argument(static(call.fun), name="the function"))
    else:
        call.arguments = [argument for argument in call.arguments if not argument.bound]
    call.arguments += [Argument(static(value), name=name) for name, value in written.unwritten.items()]
    call.arguments += [Argument(value, name=name) for name, value in written.state.items()]
    return Signature(call, library)


def attempt_of(miss: CacheMiss) -> Attempt:
    options = miss.options | {"the devices of the mesh in context": cache_misses.devices_in_context()}
    return Attempt(_signature_of(miss), cache_misses.settings(), options)


def attempt_on(operands: Mapping[str, Any]) -> Attempt:
    call = Call(attempt_on, "", [Argument(value, name=name) for name, value in operands.items()])
    return Attempt(Signature(call, "jax"), cache_misses.settings())


class History:
    """The latest attempts come first, and win a tie."""

    def __init__(self) -> None:
        self._attempts: list[Attempt] = []
        self._reads_cache = True

    def of_call(self, work: Work, miss: CacheMiss) -> list[str]:
        """Nothing if an earlier phase of the same call has been explained."""
        new = attempt_of(miss)
        new.reached = work.phase
        try:
            return self._why_traced(new, miss) if work.phase is Phase.TRACE else self._why_compiled(new, work, miss)
        finally:
            self._remember(new)

    def of_operation(self, new: Attempt) -> list[str]:
        """For what is heard of only when it compiles."""
        old = min(self._attempts, key=new.distance, default=None)
        self._remember(new)
        return [FIRST_IN_BLOCK] if old is None else new.why_traced(old) or new.why_compiled(old) or [UNKNOWN]

    def _remember(self, new: Attempt) -> None:
        self._attempts = [new, *self._attempts[: MAX_SIGNATURES - 1]]

    def _why_traced(self, new: Attempt, miss: CacheMiss) -> list[str]:
        first = FIRST_CALL
        if self._reads_cache:  # Once, for the calls before the block.
            self._reads_cache = False
            cached = cache_misses.cached_traces(miss)
            first = FIRST_IN_BLOCK if cached is None else first
            for call, settings in (cached or [])[:MAX_SIGNATURES]:
                try:
                    earlier = Attempt(_signature_of(call, miss), settings, reached=Phase.COMPILE)
                except LookupError:
                    first = TRACED_EARLIER
                    continue
                earlier.signature.residences = [None] * len(earlier.signature.residences)
                if not earlier.shares_trace(new):  # The trace in hand is in the cache already.
                    self._attempts.append(earlier)
        old = min(self._attempts, key=new.distance, default=None)
        if old is None:
            return [first]
        return new.why_traced(old) or [UNKNOWN]

    def _why_compiled(self, new: Attempt, work: Work, miss: CacheMiss) -> list[str]:
        alike = [old for old in self._attempts if new.shares_trace(old)]
        for old in alike:
            if old.reached is Phase.TRACE or (old.reached < new.reached and not new.why_compiled(old)):
                self._attempts = [other for other in self._attempts if other is not old]
                return []
        known = [old for old in alike if None not in old.signature.residences]
        if known:
            return min(map(new.why_compiled, known), key=len) or [UNKNOWN]
        lowered = map(_signature_of, cache_misses.cached_placements(work, miss)[:MAX_SIGNATURES])
        return min(filter(None, (moves(old, new.signature) for old in lowered)), key=len, default=[TRACED_EARLIER])

"""The recent calls of one function, and how a new call differs from the closest of them. Both watches keep these."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxloupe._compat.trace_events import Phase
from jaxloupe.analysis.retraces.causes import Cause
from jaxloupe.analysis.retraces.differences import argument_changes, placement_changes, setting_changes
from jaxloupe.analysis.retraces.identity import Contents, content_changes
from jaxloupe.analysis.retraces.signature import Signature, is_same_key

MAX_CALLS = 32


@dataclasses.dataclass(eq=False)
class CallRecord:
    """What is in the keys of JAX's caches for one call, as far as the watch knows."""

    signature: Signature
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """All besides the arguments that needs a new trace if it changes."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """All besides the arguments that needs only a new executable."""
    parameters: Contents = dataclasses.field(default_factory=dict)
    """The parameters of a primitive that runs eagerly."""
    phase: Phase = Phase.TRACE
    """How far JAX has got with the call."""
    number: int = 0
    """Which call of the function it was, where calls are counted."""

    def shares_trace(self, other: CallRecord) -> bool:
        return self.signature.shares_trace(other.signature) and is_same_key(self.settings, other.settings)

    def is_repeat_of(self, old: CallRecord) -> bool:
        return (
            self.signature.placements == old.signature.placements
            and self.shares_trace(old)
            and is_same_key(self.options, old.options)
            and is_same_key(self.parameters, old.parameters)
        )

    def distance(self, old: CallRecord) -> int:
        return self.signature.distance(old.signature) + len(self._other_trace_causes(old))

    def trace_causes(self, old: CallRecord) -> list[Cause]:
        return argument_changes(old.signature, self.signature) + self._other_trace_causes(old)

    def compile_causes(self, old: CallRecord) -> list[Cause]:
        return placement_changes(old.signature, self.signature) + setting_changes(old.options, self.options)

    def _other_trace_causes(self, old: CallRecord) -> list[Cause]:
        return [*content_changes(old.parameters, self.parameters), *setting_changes(old.settings, self.settings)]


class Explanation(NamedTuple):
    against: CallRecord
    causes: list[Cause]
    """It is empty if the records do not differ."""


class History:
    """The latest different calls of one function. Of two that are equally close to a new call, the later is chosen."""

    def __init__(self) -> None:
        self.calls: list[CallRecord] = []
        """The latest comes first."""

    def remember(self, new: CallRecord) -> None:
        repeated = next((old for old in self.calls if new.is_repeat_of(old)), None)
        others = [old for old in self.calls if old is not repeated]
        self.calls = [new, *others[: MAX_CALLS - 1]]

    def forget(self, old: CallRecord) -> None:
        self.calls = [call for call in self.calls if call is not old]

    def explain_trace(self, new: CallRecord, candidates: Iterable[CallRecord] | None = None) -> Explanation | None:
        """Compares a call that was traced with the closest earlier one. Returns None if there is none."""
        closest = min(self.calls if candidates is None else candidates, key=new.distance, default=None)
        return None if closest is None else Explanation(closest, new.trace_causes(closest))

    def explain_compile(self, new: CallRecord) -> Explanation | None:
        """Compares a call that needed no trace with those that ran the same trace. Returns None if there are none."""
        same_trace = [old for old in self.calls if old.signature.is_placed and new.shares_trace(old)]
        explanations = [Explanation(old, new.compile_causes(old)) for old in same_trace]
        return min(explanations, key=lambda explanation: len(explanation.causes), default=None)

    def explain_either(self, new: CallRecord) -> Explanation | None:
        """Explains a compile of which it is not known whether it needed a trace, as for an eager operation."""
        explanation = self.explain_trace(new)
        if explanation is None or explanation.causes:
            return explanation
        return Explanation(explanation.against, new.compile_causes(explanation.against))

"""Tracing a call so that it can be run and committed in the plain call's place, for `probe` and its kin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxloupe._compat import jaxprs, rebuilding
from jaxloupe.call.resolving import Call, static
from jaxloupe.call.snapshot import Mutation
from jaxloupe.capture.attempt import TraceAttempt, flat_arguments, traced_attempt
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.holding import is_unchanged_by_tracing
from jaxloupe.capture.marks import LineMarker, ModuleMarker
from jaxloupe.capture.outputs import CopiesMislead, PlainOutputs
from jaxloupe.capture.packages import defining_packages
from jaxloupe.capture.recorder import Recorder
from jaxloupe.core.collector import without_full_collections
from jaxloupe.core.nesting import refusing_overflow


class PlainCapture(NamedTuple):
    capture: Capture
    inputs: list[Any]
    """A value for each input of the Jaxpr."""
    commit: Callable[[Sequence[Any]], Any]
    """Takes the Jaxpr's outputs, changes the user's objects as the plain call would, and returns its result."""


def capture_with_marks(call: Call, *, marks_lines: bool) -> PlainCapture:
    """Traces with a mark on what each module returns, and perhaps on what each line computes."""
    if marks_lines:
        return capture_plain_call(call, lambda: LineMarker(defining_packages(call)))
    return capture_plain_call(call, ModuleMarker)


@without_full_collections()
@refusing_overflow()
def capture_plain_call(call: Call, new_recorder: Callable[[], Recorder]) -> PlainCapture:
    """Traces a call so that running the Jaxpr, and committing its outputs, does what the call itself would do.

    A jitted function is not entered, and Python numbers reach the function as they are.
    """
    assert call.jit is None
    try:
        attempt = _plain_attempt(call, new_recorder)
    except CopiesMislead:
        attempt = None
    if attempt is None:  # The function then gets the user's own objects, whose arrays are constants.
        held = call.with_values([static(argument.value) for argument in call.arguments])
        attempt = _plain_attempt(held, new_recorder)
    assert isinstance(attempt.outputs, PlainOutputs)
    traced, outcome = attempt.capture.traced, attempt.outputs.outcome
    attempt.recorder.caches.warn(call, traced.jaxpr)
    _refuse_overwritten_constants(call, traced.jaxpr, outcome.changes)
    inputs = [*rebuilding.closed_over_tracers(traced), *(leaf.value for leaf in attempt.inputs)]
    return PlainCapture(attempt.capture, inputs, outcome.commit)


def _plain_attempt(call: Call, new_recorder: Callable[[], Recorder]) -> TraceAttempt:
    try:
        flat = flat_arguments(call, split_nnx=True)
    except ValueError as error:  # As for a dict whose keys cannot be sorted.
        raise CopiesMislead from error
    for leaf in flat.leaves:
        if type(leaf.value) is np.ndarray and not is_unchanged_by_tracing(leaf.value):
            # JAX remembers its 32-bit copy of an array by identity, though the caller may have filled it anew.
            leaf.value = leaf.value.view()
    is_traced = [is_unchanged_by_tracing(leaf.value) for leaf in flat.leaves]
    return traced_attempt(call, flat, is_traced, new_recorder, PlainOutputs)


def _refuse_overwritten_constants(call: Call, jaxpr: jaxprs.AnyJaxpr, changes: Sequence[Mutation]) -> None:
    """A Jaxpr refers to a NumPy array itself, and not to what that held at the moment when it was used."""
    for path, holder, _, _ in (change.watched for change in changes):
        if not isinstance(holder.owner, np.ndarray):
            continue
        constants = (jaxprs.data_of(constant) for body in jaxprs.nested(jaxpr) for constant in body.constants)
        if any(isinstance(data, np.ndarray) and np.may_share_memory(data, holder.owner) for data in constants):
            raise ValueError(
                f"{call.name} writes to the NumPy array {''.join(path)} and also computes with it, and a trace cannot"
                " keep the order of the two. Give JAX a `.copy()` of it."
            )

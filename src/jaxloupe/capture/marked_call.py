"""Tracing the plain call with a mark on what each module returns, and perhaps on what each line computes."""

from __future__ import annotations

from jaxloupe.call.resolving import Call
from jaxloupe.capture.capture import PlainCapture, capture_plain_call
from jaxloupe.capture.marks import LineMarker, ModuleMarker
from jaxloupe.capture.packages import defining_packages


def marked_call(call: Call, *, marks_lines: bool) -> PlainCapture:
    if marks_lines:
        return capture_plain_call(call, lambda: LineMarker(defining_packages(call)))
    return capture_plain_call(call, ModuleMarker)

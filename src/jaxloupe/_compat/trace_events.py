"""Notices each time that JAX really traces, lowers or compiles, and how long it takes.

Public monitoring events serve for lowering and compiling. The one for tracing also fires when the trace is cached, and
never under `grad`, inside another jit or for the body of a loop. So we wrap `reset_name_stack`, a context manager that
each trace enters.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax.extend.linear_util import WrappedFun

from jaxloupe._compat.private import private_module
from jaxloupe._compat.stacks import TRACING_FUNCTIONS
from jaxloupe.core.functions import frames_from

# The hook must go in the private module, since that is where JAX looks the name up.
source_info_util = private_module("jax._src.source_info_util")


class Phase(enum.IntEnum):
    TRACE = 0
    LOWER = 1
    COMPILE = 2


class Work(NamedTuple):
    """A phase that is just ending. It must not be kept, since its frame holds the caller's arrays."""

    phase: Phase
    start: float
    end: float
    frame: FrameType
    error: type[BaseException] | None = None
    traced: Any = None
    """The function that ran with tracers."""
    debug_info: Any = None
    is_from_disk: bool = False


_PHASES = {
    "/jax/core/compile/jaxpr_to_mlir_module_duration": Phase.LOWER,
    "/jax/core/compile/backend_compile_duration": Phase.COMPILE,
}
_READ_FROM_DISK = "/jax/compilation_cache/cache_hits"

_lock = threading.RLock()
_listeners: list[Listener] = []


class Listener:
    """A context in which `hear` is called at the end of each phase, in the thread that did the work.

    A call that hits JAX's in-memory cache does no work, and is not reported.
    """

    def __init__(self, hear: Callable[[Work], None]) -> None:
        self.hear = hear
        self._threads_with_cache_hit: set[int] = set()

    def __enter__(self) -> None:
        try:
            with _lock:
                _listeners.append(self)
                if not isinstance(source_info_util.reset_name_stack, _TraceHook):
                    source_info_util.reset_name_stack = _TraceHook(source_info_util.reset_name_stack)
                jax.monitoring.register_event_time_span_listener(self._on_span)
                jax.monitoring.register_event_listener(self._on_event)
        except BaseException:
            self._remove()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self._remove()
        except KeyboardInterrupt:  # Ctrl-C must not leave JAX patched.
            self._remove()
            raise

    def _remove(self) -> None:
        """Unregisters the listener. This is safe to repeat, and after somebody has cleared JAX's listeners."""
        with _lock:
            _listeners[:] = [other for other in _listeners if other is not self]
            with contextlib.suppress(AssertionError, ValueError):
                jax.monitoring.unregister_event_time_span_listener(self._on_span)
            with contextlib.suppress(AssertionError, ValueError):
                jax.monitoring.unregister_event_listener(self._on_event)
            if not _listeners and isinstance(source_info_util.reset_name_stack, _TraceHook):
                source_info_util.reset_name_stack = source_info_util.reset_name_stack.original

    def _on_event(self, event: str, **_: Any) -> None:
        if event == _READ_FROM_DISK:
            self._threads_with_cache_hit.add(threading.get_ident())

    def _on_span(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event not in _PHASES:
            return
        timer = sys._getframe(2)  # The `__exit__` of JAX's timer, which knows whether the phase failed.
        is_from_disk = threading.get_ident() in self._threads_with_cache_hit
        self._threads_with_cache_hit.discard(threading.get_ident())
        error = timer.f_locals.get("exc_type")
        self.hear(Work(_PHASES[event], start_time, end_time, timer.f_back or timer, error, is_from_disk=is_from_disk))


class _TraceHook:
    """Replaces JAX's `reset_name_stack`, and times the block if it is a trace."""

    def __init__(self, original: Callable[[], Any]) -> None:
        self.original = original

    def __call__(self) -> Any:
        frame = sys._getframe(1)
        if frame.f_code.co_name not in TRACING_FUNCTIONS:
            return self.original()
        # `f_locals` may keep a copy. Taken later, it would hold tracers, which JAX would report as leaked.
        local_variables = frame.f_locals
        fun = local_variables.get("fun")
        if isinstance(fun, WrappedFun):
            return _TimedTrace(self.original(), fun.f, fun.debug_info)
        return _TimedTrace(self.original(), fun, local_variables.get("debug_info"))


class _TimedTrace:
    """Wraps a context manager, and reports its block to the listeners as a trace."""

    def __init__(self, context: Any, traced: Any, debug_info: Any) -> None:
        self._context, self._traced, self._debug_info = context, traced, debug_info

    def __enter__(self) -> None:
        self._start = time.time()  # The clock of JAX's events.
        self._context.__enter__()

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        self._context.__exit__(error, *details)
        work = Work(Phase.TRACE, self._start, time.time(), sys._getframe(1), error, self._traced, self._debug_info)
        for listener in list(_listeners):
            listener.hear(work)


def callers(work: Work) -> Iterator[FrameType]:
    """Yields the frames above the one that did the work, innermost first."""
    return frames_from(work.frame.f_back)


def is_nested(work: Work) -> bool:
    """Returns whether the work is part of another trace or lowering."""
    names = *TRACING_FUNCTIONS, "_cached_lowering_to_hlo"
    return any(frame.f_code.co_name in names for frame in callers(work))

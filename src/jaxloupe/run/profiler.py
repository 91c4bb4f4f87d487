"""Timing a compiled call, with JAX's profiler off and then on."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxloupe.core.status import status
from jaxloupe.errors import JaxloupeError
from jaxloupe.run.inputs import PlacedInputs
from jaxloupe.run.trace_events import Trace
from jaxloupe.run.trace_files import read_trace, trace_file

_ENOUGH_SECONDS = 0.2
_MIN_CALLS = 3
_SLOW_SECONDS = 2.0
"""After this long, one call is enough."""
_MAX_PROFILED_CALLS = 20
_ANNOTATION = "jaxloupe: one call"


class Stopwatch:
    def __init__(self, name: str, compiled: Callable[..., Any], inputs: PlacedInputs) -> None:
        self._name, self._compiled, self._inputs = name, compiled, inputs

    def _call(self, around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext) -> float:
        values = self._inputs.fresh()
        with around():
            start = time.perf_counter()
            results = jax.block_until_ready(self._compiled(*values))
            jax.block_until_ready(self._inputs.refs)
            jax.effects_barrier()
            seconds = time.perf_counter() - start
        del results  # Freeing them is no part of the call.
        return seconds

    def timed(self) -> tuple[float, int]:
        """The median call, and the number of calls. As in `timeit`, they take at least 0.2 s together."""
        with status(f"timing {self._name}"):
            self._call()
            start, calls = time.perf_counter(), [self._call()]
            while time.perf_counter() - start < (_SLOW_SECONDS if len(calls) < _MIN_CALLS else _ENOUGH_SECONDS):
                calls.append(self._call())
        return statistics.median(calls), len(calls)

    def profiled(self, calls: int) -> Trace:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with tempfile.TemporaryDirectory() as folder, status(f"profiling {self._name}"):
            try:
                jax.profiler.start_trace(folder, profiler_options=options)
            except RuntimeError as error:
                raise JaxloupeError(
                    f"Cannot start JAX's profiler ({error}) If it is running already, call `profile` outside"
                    " `jax.profiler.trace`, or open that trace with `load_profile`."
                ) from error
            try:
                start = time.perf_counter()
                for number in range(min(calls, _MAX_PROFILED_CALLS)):
                    # A loop of tiny kernels runs many times slower here, and its trace is slow to read.
                    if not number or time.perf_counter() - start < _ENOUGH_SECONDS * (5 if number < _MIN_CALLS else 1):
                        self._call(lambda: jax.profiler.TraceAnnotation(_ANNOTATION))
            finally:
                jax.profiler.stop_trace()
            return read_trace(trace_file(Path(folder))[0], _ANNOTATION)

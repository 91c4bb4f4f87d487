"""Keeps JAX's caches of traces from making the program shown differ from the one that would run.

JAX runs the trace that it has cached, whatever has happened to the function's globals since. We trace under a cache
context of our own, so a trace of the user's may differ from ours, and one of ours from what a first call would do.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from jaxloupe._compat import jaxprs, jits, running_calls, stacks
from jaxloupe._compat.cache_context import cache_context
from jaxloupe.call.frames import installed_module, is_hidden, may_be_users
from jaxloupe.call.resolving import Call
from jaxloupe.capture.comparison import differ
from jaxloupe.core.functions import frames_from
from jaxloupe.frameworks import hijax

_cached_by_us_alone = weakref.WeakSet[Callable[..., Any]]()
"""The user's functions of which only we may have cached a trace. While one lives, our cache can go stale."""
_generation = 0
"""The number of our present cache context. Raising it leaves behind all that we have cached."""


def tracing_context(job: str) -> AbstractContextManager[Any]:
    """Returns the cache context to trace under.

    A new one makes JAX trace `jax.numpy` again too, so the last is kept while it can hold nothing stale.
    """
    global _generation
    if _cached_by_us_alone:
        _generation += 1
        _cached_by_us_alone.clear()
    return cache_context(f"{job} {_generation}")


def note_control_flow(bodies: Iterable[jaxprs.AnyJaxpr]) -> None:
    """Notes the functions of the loop, branch or `checkpoint` that is being bound, since JAX caches their traces too.

    The functions are held weakly, as JAX holds them, so one that is made anew for each call costs no new context.
    """
    if any(map(_is_of_users_function, bodies)):
        for fun in running_calls.running_body_functions():
            with contextlib.suppress(TypeError):  # JAX cannot cache what has no hash or no weak reference either.
                _cached_by_us_alone.add(fun)


class CacheCheck:
    """Collects the jitted functions of one trace that would not run as they are shown."""

    def __init__(self) -> None:
        self._seen: dict[int, jaxprs.AnyJaxpr] = {}
        self._stale: dict[str, None] = {}

    def check_inner(self, body: jaxprs.AnyJaxpr) -> None:
        """Compares the body of the `jit` that is being bound with what the user's calls have cached."""
        if id(body) in self._seen:
            return
        self._seen[id(body)] = body
        place = jaxprs.definition_of(jaxprs.opened(body))
        if place and is_hidden(place[0]):
            return
        call = running_calls.running_jit_call()
        if call is None:
            return
        cached = jits.cached_trace(call.trace)
        if cached is None and _is_of_users_function(body):
            _cached_by_us_alone.add(call.fun)
        elif cached is not None and _differ(body, cached, is_wrapped=False):
            self._stale[jaxprs.traced_name(jaxprs.opened(body))] = None

    def warn(self, call: Call, traced: jaxprs.AnyJaxpr) -> None:
        """Warns if the call, or a jitted function in it, would not run as `traced` shows it."""
        cached = jits.cached_trace(call.trace_jitted) if call.trace_jitted else None
        if call.jit and cached is not None:
            # All that it calls is part of what JAX has cached.
            is_stale = _differ(traced, cached, is_wrapped=call.jit.library != "jax")
            self._stale = {call.name: None} if is_stale else {}
        if self._stale:
            files = [frame.f_code.co_filename for frame in frames_from(sys._getframe())]
            warnings.warn(
                f"JAX has cached an earlier trace of {', '.join(self._stale)}, and would run that, which differs from"
                " the program shown. A global, or a value that the function closes over, may have changed since."
                " Pass such values as arguments, or call `jax.clear_caches()` to have JAX trace again.",
                stacklevel=next((level for level, file in enumerate(files, 1) if not is_hidden(file)), 1),
            )


def _differ(ours: jaxprs.AnyJaxpr, cached: jaxprs.AnyJaxpr, *, is_wrapped: bool) -> bool:
    # Our trace has arrays in the place of hijax Variables, so the two cannot be compared.
    return not hijax.has_hijax_variables(cached) and differ(ours, cached, is_wrapped=is_wrapped)


def _is_of_users_function(body: jaxprs.AnyJaxpr) -> bool:
    """Tells whether a body was traced from the user's code, by its outermost frame outside Equinox and Flax."""
    for eqn in jaxprs.opened(body).eqns:
        for code, _ in stacks.code_positions(stacks.source_of(eqn)[0]):
            file = code.co_filename
            if not is_hidden(file) and not installed_module(file).startswith(("equinox.", "flax.")):
                return may_be_users(file)
    return False

"""`watch_retraces`, which warns each time that one function is traced or compiled again."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from jaxloupe._compat import cache_misses, jit_wrappers, pmaps
from jaxloupe._compat.trace_events import Listener, Phase, Work
from jaxloupe.analysis.retraces.history import CallRecord, Explanation, History
from jaxloupe.analysis.retraces.signature import Signature, is_same_key, signature_of
from jaxloupe.call.resolving import resolve_call
from jaxloupe.errors import RetraceWarning

P = ParamSpec("P")
T = TypeVar("T")

MAX_RETRACES = 100
_MAX_PRINTED = 8
_UNEXPLAINED = (
    "The arguments do not explain it. A setting such as x64, the mesh or the matmul precision may have changed,"
    " or the cache was cleared."
)


@dataclasses.dataclass(frozen=True)
class Retrace:
    """One call that traced or compiled again.

    Attributes:
        function: The function's name.
        call: Which call of the watched function it was, from 0.
        against: The earlier call that is most like it.
        causes: How they differ, such as `"x: f32[8] -> f32[9]"`. Empty if the arguments do not explain it.
        traced: False if only XLA worked again, as it does for an argument with another sharding.
    """

    function: str
    call: int
    against: int
    causes: tuple[str, ...]
    traced: bool = dataclasses.field(default=True, repr=False)

    def __str__(self) -> str:
        lines = list(self.causes[:_MAX_PRINTED]) or [_UNEXPLAINED]
        if len(self.causes) > _MAX_PRINTED:
            lines.append(f"and {len(self.causes) - _MAX_PRINTED:,} more")
        done = "traced" if self.traced else "compiled"
        heading = f"{self.function} was {done} again in call {self.call}. Against call {self.against}:"
        return "\n  ".join([heading, *lines])


class _WatchedCall(NamedTuple):
    name: str
    signature: Signature
    is_ours: Callable[[Any], bool]
    """Whether a function that JAX traces is the one that this call runs."""


class _CallListener:
    """Notes what JAX does for one call in this thread."""

    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        self._is_ours, self._thread = is_ours, threading.get_ident()
        self.is_traced = self.is_compiled = False
        self.transformed: tuple[Hashable, Signature] | None = None
        """For a compile under an eager `grad` or `vmap`: which those are, and the arrays that the tracers stand for."""

    def hear(self, work: Work) -> None:
        if self._thread != threading.get_ident() or work.phase is Phase.LOWER:
            return
        if work.phase is Phase.TRACE:
            self.is_traced = self.is_traced or self._is_ours(work.traced)
            return
        miss = cache_misses.cache_miss(work)
        if miss is None or not self._is_ours(miss.fun):
            return
        if not miss.is_transformed:
            self.is_compiled = True
            return
        written = jit_wrappers.written_call(miss.without_tracers())
        assert written is not None  # Only the module of an earlier call can be gone.
        self.transformed = miss.transformations, signature_of(written, jit_wrappers.wrapper_of(miss))


class Watched(Generic[P, T]):
    """What `watch_retraces` returns. Other attributes, such as `lower`, are those of the jitted function."""

    def __init__(self, jitted: Callable[P, T]) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self.retraces: list[Retrace] = []
        self._jitted = jitted
        self._pmap = pmaps.pmap_wrapper(jitted)
        self._call_count = 0
        self._history = History()
        # The first compile under each transformation is no repeat, so each has a history of its own.
        self._transformed_histories = collections.defaultdict[Hashable, History](History)
        self._lock = threading.Lock()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            call = self._describe(args, kwargs)  # Now, since the call may change its arguments.
        except Exception:
            return self._jitted(*args, **kwargs)  # JAX cannot flatten them either, and says so better.
        listener = _CallListener(call.is_ours)
        with Listener(listener.hear):
            result = self._jitted(*args, **kwargs)
        with self._lock:
            retrace = self._record(call, listener)
        if retrace is not None:
            warnings.warn(str(retrace), RetraceWarning, stacklevel=2)
        return result

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _WatchedCall:
        if self._pmap is not None:
            fun, static = self._pmap
            signature = signature_of(jit_wrappers.WrittenCall(fun, args, kwargs, static), "jax.pmap")
            return _WatchedCall(resolve_call(fun, (), {}).name, signature, functools.partial(_is_pmap_of, fun))
        call = resolve_call(self._jitted, args, kwargs)
        assert call.jit is not None
        traced_fun = call.jit.traced_fun
        return _WatchedCall(call.name, Signature(call.arguments, call.jit.library), lambda fun: fun is traced_fun)

    def _record(self, call: _WatchedCall, listener: _CallListener) -> Retrace | None:
        """Adds a call to the history, and returns its `Retrace` if it was one."""
        record = CallRecord(call.signature, number=self._call_count)
        self._call_count += 1
        explanation = self._explain(record, listener)
        self._history.remember(record)
        if listener.transformed is not None:
            transformations, signature = listener.transformed
            history = self._transformed_histories[transformations]
            underlying = CallRecord(signature, number=record.number)
            explanation = explanation or history.explain_either(underlying)
            history.remember(underlying)
        if explanation is None:
            return None

        causes = tuple(map(str, explanation.causes))
        retrace = Retrace(call.name, record.number, explanation.against.number, causes, listener.is_traced)
        self.retraces.append(retrace)
        del self.retraces[:-MAX_RETRACES]
        return retrace

    def _explain(self, record: CallRecord, listener: _CallListener) -> Explanation | None:
        if listener.is_traced:
            return self._history.explain_trace(record)
        if not listener.is_compiled:
            return None
        # The trace may be from `eval_shape` or from before the watch, so that no call has run it yet.
        calls_that_ran = [old for old in self._history.calls if old.signature.is_placed]
        return self._history.explain_compile(record) or self._history.explain_trace(record, calls_that_ran)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._jitted, name)

    def __repr__(self) -> str:
        return f"watch_retraces({self._jitted!r})"


def _is_pmap_of(fun: Any, traced_fun: Any) -> bool:
    variant = pmaps.pmap_variant(traced_fun)
    return variant is not None and is_same_key(variant.fun, fun)


def watch_retraces(jitted: Callable[P, T]) -> Watched[P, T]:
    """Wraps a function under `jax.jit`, `jax.pmap`, `eqx.filter_jit` or `nnx.jit`, to say why it is traced again.

    Results and the function's cache are as before. When a call other than the first really traces or compiles, the
    wrapper warns with a `RetraceWarning`, and appends a `Retrace` to its list `retraces`, which keeps the last 100. The
    call is compared with the last 32 different ones, of which only types, shardings and static values are kept.

    Examples:
        >>> import jax, warnings
        >>> double = jl.watch_retraces(jax.jit(lambda x: 2 * x))
        >>> with warnings.catch_warnings(action="ignore"):
        ...     _ = double(jnp.ones(8)), double(jnp.ones(9))
        >>> double.retraces[0].causes
        ('x: f32[8] -> f32[9]',)
    """
    if not callable(jitted) or not (pmaps.pmap_wrapper(jitted) or resolve_call(jitted, (), {}).jit):
        raise TypeError(
            f"watch_retraces takes a function under jax.jit, jax.pmap, eqx.filter_jit or nnx.jit, not {jitted!r}."
            " Put it outside the jit, as in `watch_retraces(jax.jit(f))`."
        )
    cache_misses.check_frame_names()  # Without them it would miss recompiles, and say nothing.
    return Watched(jitted)

"""JAX's two records of where an operation came from: the Python traceback and the name stack."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import (
    NameStack,
    SourceInfo,
    current as current_source_info,
    current_name_stack,
    set_name_stack,
)

from jaxloupe._compat.private import guarded, private_module
from jaxloupe.core import traits

partial_eval = private_module("jax._src.interpreters.partial_eval")
shard_map = private_module("jax._src.shard_map")
source_info_util = private_module("jax._src.source_info_util")

Traceback = Any
TRACERS = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic", "trace_to_jaxpr_nocache")
"""The functions of JAX that run the user's with tracers."""

# Without it a traceback runs on past the start of the body that is being traced.
_HAS_TRACEBACK_SCOPE = jax.__version_info__ >= (0, 9, 1)
GATHERS_TAKE_OPERANDS_STACK = jax.__version_info__ >= (0, 12)
"""Earlier, an all-gather that XLA's partitioner makes has the stack of the operation that needs it."""

_REARRANGING = (traits.REARRANGING | traits.MARKERS | traits.RESHARDS | {"all_gather", "dynamic_slice"}) - {"iota"}


class Tag:
    """An entry of the name stack that prints as nothing.

    Transformations keep the name stack whole where they cut the traceback, so notes on an operation go here.
    """

    name = ""

    def wrap(self, stack: list[str]) -> None:
        pass


def name_stack() -> tuple[Any, ...]:
    """The entries that an operation traced now would get, outermost first."""
    return current_name_stack().stack


def tagged(tag: Tag) -> AbstractContextManager[None]:
    entries: tuple[Any, ...] = (*name_stack(), tag)
    return set_name_stack(NameStack(entries))


def is_scope(entry: object) -> bool:
    return isinstance(entry, source_info_util.Scope)


def differentiations(entries: Iterable[Any]) -> tuple[str, ...]:
    transform = source_info_util.Transform
    return tuple([own.name for own in entries if type(own) is transform and own.name in ("jvp", "transpose")])


def vmaps_in(entries: Iterable[Any]) -> int:
    return sum(type(own) is source_info_util.Transform and own.name == "vmap" for own in entries)


def current_traceback() -> Traceback:
    """The traceback that an operation traced now would get."""
    return current_source_info().traceback


@guarded
def _raw_frames(traceback: Traceback | None) -> tuple[list[types.CodeType], list[int]]:
    codes, offsets = ([], []) if traceback is None else traceback.raw_frames()
    return codes if _HAS_TRACEBACK_SCOPE else [*itertools.takewhile(lambda c: not starts_a_body(c), codes)], offsets


def code_positions(traceback: Traceback | None) -> Iterable[tuple[types.CodeType, int]]:
    """Each frame's code and bytecode offset, outermost first."""
    codes, offsets = _raw_frames(traceback)
    return zip(reversed(codes), reversed(offsets[: len(codes)]), strict=True)


def codes_in(tracebacks: Iterable[Traceback | None]) -> Iterable[types.CodeType]:
    """Each once. By id, since hashing code goes through all of it."""
    codes = [*itertools.chain.from_iterable(_raw_frames(traceback)[0] for traceback in tracebacks)]
    return dict(zip(map(id, codes), codes, strict=True)).values()


def starts_a_body(code: types.CodeType) -> bool:
    return code.co_name in TRACERS and code.co_filename.endswith("partial_eval.py")


def line_number(code: types.CodeType, offset: int) -> int:
    """JAX's `code_addr2line` reads the code's table from its start each time, which is slow in a long function."""
    if id(code) not in _line_tables:
        # By id, since hashing code goes through all of it.
        _line_tables[id(code)] = [(start, -1 if line is None else line) for start, _, line in code.co_lines()]
        weakref.finalize(code, _line_tables.pop, id(code), None)
    table = _line_tables[id(code)]
    return table[bisect.bisect(table, offset, key=lambda row: row[0]) - 1][1] if offset >= 0 else code.co_firstlineno


_line_tables: dict[int, list[tuple[int, int]]] = {}


def fresh_traceback_scope() -> AbstractContextManager[Any]:
    """Inside it, tracebacks stop short of the caller's frames."""
    return partial_eval.TracebackScope() if _HAS_TRACEBACK_SCOPE else contextlib.nullcontext()


def synthetic_traceback(file: str, line: int, function: str) -> Traceback:
    """A traceback of one frame. JAX can only take them from running code, so we run some."""
    template = (lambda take: take()).__code__
    code = template.replace(co_filename=file, co_firstlineno=line, co_name=function, co_qualname=function)
    take = functools.partial(types.FunctionType(code, {}), source_info_util.Traceback.get_traceback)
    if not _HAS_TRACEBACK_SCOPE:
        return _one_thread().submit(take).result()
    with fresh_traceback_scope():
        return take()


@functools.cache
def _one_thread() -> ThreadPoolExecutor:
    """Its stack holds nobody's frames but the standard library's."""
    return ThreadPoolExecutor(1)


def source_info(traceback: Traceback, entries: Iterable[Any] = ()) -> Any:
    return SourceInfo(traceback, NameStack(tuple(entries)))


def source_of(eqn: JaxprEqn) -> tuple[Traceback | None, tuple[Any, ...]]:
    """An equation's traceback and name stack entries."""
    return eqn.source_info.traceback, eqn.source_info.name_stack.stack


def scope_text(eqn: JaxprEqn) -> str:
    """The name stack as JAX prints it, or nothing if it holds transformations alone."""
    stack = eqn.source_info.name_stack
    return str(stack) if any(map(is_scope, stack.stack)) else ""


def shard_map_primitive() -> Any:
    return shard_map.shard_map_p


def with_body_watched(params: dict[str, Any], see: Callable[[tuple[Any, ...]], None]) -> dict[str, Any]:
    """`shard_map` and custom derivatives trace their body inside `bind`. With these, it shows `see` its inputs."""
    if not params.get("subfuns"):
        return params

    def watched(body: Callable[..., Any], *inputs: Any) -> Any:
        see(inputs)
        return body(*inputs)

    body, *rules = params["subfuns"]
    if isinstance(body, linear_util.WrappedFun):
        return params | {"subfuns": (linear_util.transformation2(watched)(body), *rules)}
    return params | {"subfuns": (functools.partial(watched, body), *rules)}


def original_of(value: object) -> object:
    """Like `primal_of`, but it also looks through operations that only move, cast or slice an array."""
    while (inner := _wrapped_by(value)) is not value:
        eqn: Any = None if isinstance(inner, jax.core.Tracer) else getattr(value, "parent", None)
        is_moved = eqn is not None and eqn.primitive.name in _REARRANGING and len(eqn.outvars) == 1
        value = eqn.in_tracers[0] if is_moved else inner
    return value


def _wrapped_by(value: object) -> object:
    """What a tracer stands for, or else `value`. The `__getattr__` of a tracer is slow to fail, so it is left out."""
    for name in ("primal", "val") if isinstance(value, jax.core.Tracer) else ():
        try:
            return object.__getattribute__(value, name)
        except AttributeError:
            continue
    return value


def primal_of(value: object) -> object:
    """Looks through grad and vmap, to the Jaxpr variable or the concrete array that a tracer stands for."""
    while (inner := _wrapped_by(value)) is not value:
        value = inner
    return value

"""The call for which JAX is tracing or compiling, read from its frames, and the earlier ones in its caches."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax

from jaxloupe._compat import stacks
from jaxloupe._compat.private import guarded, private_module
from jaxloupe._compat.stacks import TRACERS
from jaxloupe._compat.trace_events import Phase, Work, callers
from jaxloupe.core.functions import closure_of, frames_from

config = private_module("jax._src.config")
mesh = private_module("jax._src.mesh")
partial_eval = private_module("jax._src.interpreters.partial_eval")
pjit = private_module("jax._src.pjit")

_RUNS_A_JAXPR = "_pjit_call_impl_python"
_MESH = "the mesh in context"
_SETTINGS = {
    "abstract_mesh_context_manager": _MESH,
    "mesh_context_manager": "the mesh of `with mesh`",
    "axis_env_state": "the named axes in scope",
}


class CacheMiss(NamedTuple):
    """A call of a `jax.jit`, as that sees it."""

    fun: Any
    info: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def static(self) -> set[int | str]:
        positions = (i + len(self.args) * (i < 0) for i in self.info.static_argnums)
        return {*positions, *self.info.static_argnames}

    @property
    def dynamic(self) -> tuple[dict[int, Any], dict[str, Any]]:
        static = self.static
        args = {i: value for i, value in enumerate(self.args) if i not in static}
        return args, {key: value for key, value in self.kwargs.items() if key not in static}

    @property
    def is_transformed(self) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self.dynamic))

    def underneath(self) -> tuple[Hashable, CacheMiss]:
        """Which transformations are around the call, and the call with the arrays that their tracers stand for."""
        leaves = jax.tree.leaves(self.dynamic)
        return tuple(tuple(_transformations_of(leaf)) for leaf in leaves), self.with_leaves(
            list(map(stacks.primal_of, leaves))
        )

    @property
    def source(self) -> str:
        return str(self.info.fun_sourceinfo)

    @property
    def options(self) -> dict[str, Any]:
        """Those of `jax.jit` that need a new executable and no new trace."""
        info = self.info
        return {name: getattr(info, name) for name in ("keep_unused", "device", "backend")} | {
            "donate_argnums": info.donate_argnums or info.donate_argnames,
            "in_shardings": info.in_shardings_leaves,
            "out_shardings": info.out_shardings_leaves,
            "the layouts given to jit": info.in_layouts_leaves + info.out_layouts_leaves,
            "compiler_options": dict(info.compiler_options_kvs),
        }

    def with_leaves(self, leaves: list[Any]) -> CacheMiss:
        args, kwargs = jax.tree.unflatten(jax.tree.structure(self.dynamic), leaves)
        return self._replace(args=tuple(args.get(i, a) for i, a in enumerate(self.args)), kwargs=self.kwargs | kwargs)


def _transformations_of(leaf: Any) -> Iterator[type]:
    trace = leaf._trace if isinstance(leaf, jax.core.Tracer) else None
    while trace is not None:
        yield type(trace)
        trace = getattr(trace, "parent_trace", None)


def _frames_of_jax(work: Work) -> Iterator[FrameType]:
    """Outwards, up to whatever made the call."""
    for frame in callers(work):
        if frame.f_code.co_name in TRACERS or not frame.f_globals.get("__name__", "").startswith("jax."):
            return
        yield frame


def _locals_of(work: Work, *functions: str) -> Any:
    return next((frame.f_locals for frame in _frames_of_jax(work) if frame.f_code.co_name in functions), None)


def _miss_in(frame: FrameType) -> CacheMiss | None:
    name = frame.f_code.co_name
    if name not in ("_infer_params", "cache_miss", "jit_lower"):
        return None
    own = frame.f_locals
    if name == "jit_lower":
        return CacheMiss(own["jit_func"]._fun, own["jit_func"]._jit_info, own["args"], own["kwargs"])
    return CacheMiss(own["fun"], own["jit_info" if name == "cache_miss" else "ji"], own["args"], own["kwargs"])


@guarded
def calls_in_progress() -> list[CacheMiss]:
    """Those that this thread is tracing or compiling."""
    frames = frames_from(sys._getframe(1))
    return [miss for own in frames if own.f_globals.get("__name__", "").startswith("jax.") and (miss := _miss_in(own))]


@guarded
def cache_miss(work: Work) -> CacheMiss | None:
    """None for the body of a loop, a backward pass and `lowered.compile()`, which no call of a jit is waiting for."""
    miss = next(filter(None, map(_miss_in, _frames_of_jax(work))), None)
    if miss is None or work.phase is Phase.TRACE:
        return miss
    running = _locals_of(work, _RUNS_A_JAXPR)
    is_of_another = running and not miss.source.startswith(running["name"]) and miss.is_transformed
    return None if is_of_another else miss


@guarded
def source_of(work: Work) -> str:
    """The function that the work stems from, as `name at file:line`."""
    if work.phase is Phase.TRACE:
        info = work.debug_info
    elif own := _locals_of(work, _RUNS_A_JAXPR, "_resolve_and_lower"):
        info = getattr(own["jaxpr"], "jaxpr", own["jaxpr"]).debug_info
    else:
        info = getattr((_locals_of(work, "from_hlo") or {}).get("all_args_info"), "debug_info", None)
    return str(getattr(info, "func_src_info", ""))


def traced_for(work: Work) -> str:
    """Such as `jit`, `scan` or `checkpoint / remat`. JAX's transformation of a trace has the same."""
    return str(getattr(work.debug_info, "traced_for", ""))


@guarded
def operands(work: Work) -> dict[str, Any] | None:
    """The arrays that a Jaxpr is compiled for, by name if it knows their names. None if it is not about to run."""
    if (own := _locals_of(work, _RUNS_A_JAXPR)) is None:
        return None
    args = own["args"]
    names = getattr(own["jaxpr"], "jaxpr", own["jaxpr"]).debug_info.arg_names or ()
    is_named = len(set(names)) == len(args) and all(names)
    return dict(zip(names if is_named else [f"operand {i}" for i in range(len(args))], args, strict=True))


def is_of_jax(file: str) -> bool:
    return file.startswith(os.path.dirname(jax.__file__) + os.sep)


def is_primitive(fun: object) -> bool:
    """JAX makes a new function for each set of parameters that it runs a primitive with."""
    return getattr(fun, "_apply_primitive", False) is True


@guarded
def parameters(primitive: Any) -> dict[str, Any]:
    """Without the Jaxprs of a loop or a branch."""
    params = inspect.getclosurevars(primitive).nonlocals["params"]
    return {name: value for name, value in params.items() if "jaxpr" not in name and name != "branches"}


def functions_in(wrapper: Any) -> list[Any]:
    """`fori_loop` and its kin trace a function of their own, which closes over the user's, perhaps weakly."""
    held = closure_of(wrapper).values() if inspect.isfunction(wrapper) else ()
    return list(filter(callable, (value() if isinstance(value, weakref.ref) else value for value in held)))


def settings(values: tuple[Any, ...] | None = None) -> dict[str, Any]:
    """All that is in the key of a trace besides the call. By default, as it is now."""
    values = config.trace_context() if values is None else values
    names = [f"setting {i} of JAX" for i in range(len(values))]
    with contextlib.suppress(Exception):  # Older versions have no names.
        names = config.trace_context_names()
    found: dict[str, Any] = {}
    for i, (name, value) in enumerate(zip(names, values, strict=True)):
        name = _SETTINGS.get(name, name)
        is_no_mesh = name == _MESH and getattr(value, "empty", True)
        found[f"{name} {i}" if name in found else name] = None if is_no_mesh else value
    return found


def devices_in_context() -> tuple[int, ...]:
    """Those of `jax.set_mesh`, which are in the key of an executable alone."""
    current = mesh.get_concrete_mesh()
    return () if current is None or current.empty else tuple(current.device_ids.flat)


def _keys(cache: Any, first: object) -> list[Any]:
    return [key[1:] for key in getattr(cache, "cache_keys", list)() if key[0]() is first]


def _abstract(aval: Any, sharding: Any = None) -> Any:
    aval = getattr(aval, "inner_aval", aval)  # Of a Ref.
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    sharding = sharding or (None if aval.sharding.mesh.empty else aval.sharding)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


@guarded
def cached_traces(miss: CacheMiss) -> list[tuple[CacheMiss, dict[str, Any]]] | None:
    """The calls of this function that JAX remembers, each with its settings. None if this version does not tell."""
    if jax.__version_info__ < (0, 10):
        return None
    return [
        (CacheMiss(miss.fun, miss.info, *avals.map(_abstract).unflatten()), settings(context))
        for context, (avals, info, *_), _ in _keys(partial_eval.trace_to_jaxpr, miss.fun)
        if info.traced_for == "jit"
    ]


@guarded
def cached_placements(work: Work, miss: CacheMiss) -> list[CacheMiss]:
    """The same call, with its arrays where they were each time that JAX lowered this very trace."""
    own, leaves = _locals_of(work, _RUNS_A_JAXPR), jax.tree.leaves(miss.dynamic)
    if own is None or len(leaves) != len(own["in_shardings"]) or jax.__version_info__ < (0, 10):
        return []

    def placed(leaf: Any, given: Any, used: Any) -> Any:
        if isinstance(given, jax.sharding.Sharding):
            return leaf
        return _abstract(jax.typeof(leaf), used if isinstance(used, jax.sharding.Sharding) else None)

    earlier = (arguments[0] for _, arguments, _ in _keys(pjit._pjit_lower, own["jaxpr"]))
    return [miss.with_leaves(list(map(placed, leaves, own["in_shardings"], used))) for used in earlier]

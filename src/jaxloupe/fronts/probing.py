"""`probe` and `compare`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp

from jaxloupe import frameworks
from jaxloupe._compat import arrays, rebuilding
from jaxloupe._compat.jits import jit_settings
from jaxloupe.analysis.diff.flatten import terms_of
from jaxloupe.analysis.diff.terms import fingerprint_of
from jaxloupe.analysis.values.comparing import Deviation, Output, deviation_table, outputs_in, paired, result_deviation
from jaxloupe.analysis.values.keeping import Kept, function_outputs, module_outputs, outputs_of, refuse_while_loops
from jaxloupe.analysis.values.taps import MAX_TRIPS, By, Taps
from jaxloupe.analysis.values.watcher import Plan, Readings
from jaxloupe.capture.call import Call, Static, resolve_call
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.marked_call import marked_call
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell
from jaxloupe.core.collector import without_full_collections
from jaxloupe.core.nesting import refusing_overflow, room_to_nest
from jaxloupe.core.table import Table
from jaxloupe.core.text import check_choice
from jaxloupe.draw.folding.focus import focus_name, focused_cells, is_named
from jaxloupe.frameworks import nnx
from jaxloupe.fronts.values import Values, Wiring
from jaxloupe.run.inputs import captured_refs, check_runnable, restoring
from jaxloupe.stages.jaxpr.graph import graph_maker

Name = str | Callable[..., Any]

_MAX_COMPILED = 8
_NOTHING = {
    "module": 'The program calls no Equinox, NNX or Linen module. Probe it with by="line" or by="function".',
    "line": "No line of yours computes a float. Probe a library's model by module.",
}


def probe(fun: Callable[..., Any], *, by: By = "module", keep: Name | Iterable[Name] = ()) -> Callable[..., Any]:
    """A function that returns what `fun` returns, and a `Values` with statistics of every layer's output and gradient.

    Like `jax.grad`, it traces `fun` in each call unless one of the two is jitted. The statistics are computed on the
    device, in the same compiled program.

    Args:
        fun: Any function or model that `trace` takes.
        by: What gets a row: the output of each `"module"`, `"function"` or `"line"`.
        keep: Names, as `focus=` takes them, whose real outputs `values[name]` then gives.

    Examples:
        >>> import equinox as eqx, jax
        >>> model = eqx.nn.MLP(3, 1, 8, depth=1, key=jax.random.key(0))
        >>> output, values = jl.probe(model, keep="layers[0]")(jnp.ones(3))
        >>> [(row.name, row.type) for row in values.table()]
        [('model.layers[0]', 'f32[8]'), ('model.layers[1]', 'f32[1]'), ('model', 'f32[1]')]
        >>> values["layers[0]"].shape
        (8,)
    """
    if not callable(fun):
        raise TypeError(
            f"probe takes a function and returns one, as in `probe(step)(*args)`, not a {type(fun).__name__}."
        )
    check_choice("grouping", by, get_args(By))
    is_one = callable(keep) or isinstance(keep, str) or not isinstance(keep, Iterable)
    probing = _Probing(by, [name for own in ([keep] if is_one else keep) if (name := focus_name(own)) is not None])  # type: ignore[union-attr]

    def probed(*args: Any, **kwargs: Any) -> tuple[Any, Values]:
        with refusing_overflow(), without_full_collections():
            return probing(resolve_call(fun, args, kwargs, enters_jit=False))

    probed.__name__ = probed.__qualname__ = getattr(fun, "__name__", type(fun).__name__)
    if inspect.isroutine(fun) or jit_settings(fun):  # So that `static_argnames` finds them.
        probed.__signature__ = inspect.signature(fun) if not inspect.isbuiltin(fun) else None  # type: ignore[attr-defined]
    return frameworks.jitted_like(fun, probed) if jit_settings(fun) else probed


class _Probing:
    def __init__(self, by: By, names: Sequence[str]) -> None:
        self._by, self._names = by, names
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, call: Call) -> tuple[Any, Values]:
        # Only modules are known ahead of marking lines, so a name of anything else takes a second trace.
        for marks_lines in (self._by != "module", True):
            with marked_call(call, marks_lines=marks_lines) as marked, room_to_nest():
                taps = Taps(marked.capture)
                if (kept := self._kept(taps, marks_lines)) is not None:
                    wiring = self._wiring(marked.capture, taps, kept)
                    outputs, seen = self._runner(marked.capture, taps, wiring)(marked.inputs)
                    return marked.result_of(outputs), Values(wiring, seen)
        raise AssertionError

    def _kept(self, taps: Taps, has_lines: bool) -> list[Kept] | None:
        kept, modules = dict[Kept, None](), module_outputs(taps) if self._names else []
        for name in self._names:
            found = [own for own in modules if is_named(own.steps[0], name)]
            part = () if found else focused_cells(taps.cells, name)
            if not found and not has_lines:
                return None
            if not found and ":" not in name:
                found = function_outputs(name, functools.partial(is_named, name=name), taps)
            if not (found := found or outputs_of(name, part, taps)):
                raise ValueError(f"Cannot keep {name!r}: it gives no array that can be watched.")
            kept.update(dict.fromkeys(found))
        refuse_while_loops(list(kept), taps)
        return list(kept)

    def _wiring(self, capture: Capture, taps: Taps, kept: Sequence[Kept]) -> Wiring:
        found = tuple(tap for tap in taps.of(self._by) if not tap.type.dtype.startswith(("key", "float0")))
        notes = taps.notes(self._by) or ([] if found else [_NOTHING.get(self._by, _NOTHING["line"])])
        makers = {tap.place: _neighbour(taps.cells.all[tap.place], tap.backward).address for tap in found}
        graph = functools.cache(graph_maker(capture, has_probes=False))
        # It may outlive a trace around this one, whose tracers it must not hold.
        light = None if rebuilding.closed_over_tracers(capture.traced) else dataclasses.replace(capture, fixed=())
        return Wiring(found, tuple(kept), tuple(notes), graph, makers, light)

    def _runner(self, capture: Capture, taps: Taps, wiring: Wiring) -> Callable[..., tuple[list[Any], Readings]]:
        plan = Plan(taps, {tap.place for tap in wiring.taps}, {p for own in wiring.kept for p in own.places})
        run = functools.partial(plan.run, capture.traced.jaxpr)
        if arrays.is_tracing():
            return run
        if capture.traced.jaxpr.effects:  # A callback or a ref may be another object that looks the same.
            return jax.jit(run)
        key = fingerprint_of(terms_of(capture, derivatives=0)), wiring, tuple(capture.traced.jaxpr.in_avals)
        self._compiled[key] = self._compiled.pop(key, jax.jit(run))
        if len(self._compiled) > _MAX_COMPILED:
            del self._compiled[next(iter(self._compiled))]
        return self._compiled[key]


def _neighbour(marker: Cell, backward: bool) -> Cell:
    """The operation that makes a value, or the first that takes a gradient."""
    while marker.node.op == traits.PROBE and (near := marker.users if backward else [w.cell for w in marker.wires]):
        marker = near[0]
    return marker


class _Watched(NamedTuple):
    outputs: list[Output]
    result: Any
    notes: list[str]
    refs: list[Any]
    """Those that the function closes over."""


def compare(f: Callable[..., Any], g: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Table[Deviation]:
    """Runs `f` and `g` on the same arguments, and lists in order how far the outputs of their layers differ.

    Without a module in common it compares the lines that they share. Each is run as it is given, jitted or not, and
    the arguments are left untouched. Rows have a `name`, `backward` and `iterations` as in `Values.table`, the `error`
    relative to the norm of `f`'s array, and the `largest` difference of one element. The last row is the result. The
    printed table names where the error first jumps.

    Examples:
        >>> def spread(x):
        ...     mean_square = jnp.mean(x**2)
        ...     return mean_square - jnp.mean(x) ** 2
        >>> table = jl.compare(spread, lambda x: spread(x.astype("bfloat16")), jnp.linspace(99, 101, 64))
        >>> [row.error > 0.5 for row in table]
        [False, True, True]
    """
    with refusing_overflow(), room_to_nest():
        by: By
        for by in ("module", "line"):  # type: ignore[assignment]
            ours, theirs = (_watched(resolve_call(fun, args, kwargs, enters_jit=False), by) for fun in (f, g))
            if paired(ours.outputs, theirs.outputs):
                break
    (our_result, our_state), (their_result, their_state) = (
        _plain_run(resolve_call(fun, args, kwargs, enters_jit=False), own.refs) for fun, own in ((f, ours), (g, theirs))
    )
    results = {
        "probed": result_deviation(ours.result, theirs.result),
        "plain": result_deviation(our_result, their_result),
    }
    if jax.tree.leaves(our_state) and (state := result_deviation(our_state, their_state)):
        results["state"] = state
    return deviation_table((ours.outputs, theirs.outputs), results, list(dict.fromkeys(ours.notes + theirs.notes)))


def _watched(call: Call, by: By) -> _Watched:
    _copy_arguments(call)
    with marked_call(call, marks_lines=by == "line") as marked:
        check_runnable("compare", marked.capture, marked.inputs)
        taps = Taps(marked.capture)
        everything = taps.of(by)
        if not everything and by == "module":
            return _Watched([], None, [], [])
        found = [tap for tap in everything if all(loop.trips is not None for loop in tap.loops)]
        refs = captured_refs(marked.capture)
        with restoring(refs):
            outputs, seen = Plan(taps, (), {tap.place for tap in found}).run(marked.capture.traced.jaxpr, marked.inputs)
        skipped = [f"What runs in a while loop, or a scan of more than {MAX_TRIPS} trips, is not compared."]
        notes = taps.notes(by) + skipped * (len(found) < len(everything))
        return _Watched(outputs_in(found, taps, seen), marked.result_of(outputs), notes, refs)


def _plain_run(call: Call, refs: Sequence[Any]) -> tuple[Any, Any]:
    """Its result, and what it leaves in the NNX objects and refs among its arguments."""
    _copy_arguments(call)
    values = jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, Static) else leaf,
        [own.value for own in call.arguments],
        is_leaf=lambda node: isinstance(node, nnx.node_types()),
    )
    args, kwargs = call.split(values)
    with restoring(refs):
        result = call.fun(*args, **kwargs)
    given = [value for value, argument in zip(values, call.arguments, strict=True) if not argument.bound]
    leaves = jax.tree.leaves(given, lambda node: isinstance(node, nnx.node_types()))
    return result, [
        x[...] if isinstance(x, jax.Ref) else x for x in leaves if isinstance(x, (jax.Ref, *nnx.node_types()))
    ]


def _copy_arguments(call: Call) -> None:
    """A run may donate them, or write to them."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        is_live = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.is_deleted()
        return jnp.copy(leaf) if is_live else leaf

    values = [argument.value for argument in call.arguments]
    if nnx.node_types():
        definition, parts = nnx.split_arguments(values)
        values = nnx.merge_arguments(definition, jax.tree.map(copied, parts))
    else:
        values = jax.tree.map(copied, values)
    for argument, value in zip(call.arguments, values, strict=True):
        argument.value = value

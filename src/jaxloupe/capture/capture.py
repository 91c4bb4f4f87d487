"""Tracing any call: a function of flat arrays rebuilds the arguments, makes the call and flattens the result."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import SequenceKey

from jaxloupe._compat import jits
from jaxloupe._compat.jaxprs import definition_of, opened
from jaxloupe._compat.lowering import LoweringConfig
from jaxloupe.capture.call import Call, Static, resolve_call
from jaxloupe.capture.constants import digests_of_writable_constants
from jaxloupe.capture.frames import frame_at, may_be_users
from jaxloupe.capture.holding import PYTHON_NUMBERS, attempts, is_traceable
from jaxloupe.capture.interception import make_call, record
from jaxloupe.capture.leaves import FlatTrees, Leaf
from jaxloupe.capture.origins import OriginReader
from jaxloupe.capture.outside_code import OutsideCode, read_outside_code
from jaxloupe.capture.packages import own_packages, users_definition
from jaxloupe.capture.recorder import Recorder
from jaxloupe.capture.shardings import ShardingPrefix, Slot
from jaxloupe.core.collector import without_full_collections
from jaxloupe.core.nesting import refusing_overflow
from jaxloupe.core.origin import NO_LINE, Path, Shape
from jaxloupe.frameworks import equinox, nnx


@dataclasses.dataclass(frozen=True)
class Capture:
    name: str
    users_definition: tuple[str, int] | None
    fixed: tuple[tuple[str, Any], ...]
    """The function and the arguments that were not traced, by name: where captured arrays come from."""
    traced: jax.stages.Traced
    inputs: tuple[str, ...]
    input_paths: tuple[Path, ...]
    state_paths: frozenset[Path]
    """Of what a model or an optimizer holds besides parameters."""
    parameters: dict[Path, Shape]
    """Those of the Equinox and NNX modules among the arguments."""
    outputs: tuple[str, ...]
    nnx_inputs: tuple[str, ...]
    held: tuple[str, ...]
    constant_digests: dict[int, str]
    origins: OriginReader
    config: LoweringConfig
    quiet_donation: bool
    jit_library: str | None
    """Whose jit the function is under, if any: `jax`, `equinox` or `nnx`."""
    outside_code: OutsideCode = dataclasses.field(default_factory=OutsideCode)

    def including(self, packages: frozenset[str]) -> Capture:
        return dataclasses.replace(self, origins=self.origins.including(packages))


@without_full_collections()
@refusing_overflow()
def capture(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Capture:
    """For a program that may be compared later, when its callbacks and rules read other values."""
    captured = capture_with_inputs(resolve_call(fun, args, kwargs))[0]
    code = read_outside_code(captured.traced.jaxpr, captured.origins.packages)
    return dataclasses.replace(captured, outside_code=code)


@without_full_collections()
@refusing_overflow()
def capture_with_inputs(call: Call, new_recorder: Callable[[], Recorder] = Recorder) -> tuple[Capture, list[Any]]:
    """A capture keeps no argument's array alive, so whoever means to run it gets them beside it."""
    # To jax.jit and Equinox an NNX object is a plain pytree, and the program shown must be the one they run.
    split_nnx = call.jit is None or call.jit.library == "nnx"
    flat = _flattened(call, split_nnx)
    for leaf in flat.leaves:
        if call.arguments[leaf.tree].bound:
            leaf.path = equinox.without_wrapper_fields(leaf.path)

    plans = attempts(call, flat.leaves)
    for is_traced in plans:
        try:
            attempt = _Attempt(call, flat, is_traced, split_nnx, new_recorder())
            captured, inputs = attempt.run()
            break
        except Exception:  # Code that needs a concrete number can fail in any way at all.
            if is_traced is plans[-1]:
                raise
    attempt.recorder.caches.warn(call, captured.traced.jaxpr)
    return captured, inputs


def _flattened(call: Call, split_nnx: bool) -> FlatTrees:
    return FlatTrees([((argument.name,), argument.value) for argument in call.arguments], split_nnx=split_nnx)


def definition_line(capture: Capture) -> str:
    """Where the traced function is defined, which is as near as an argument has to a line."""
    place = definition_of(opened(capture.traced.jaxpr))
    if place and not may_be_users(place[0]):  # JAX stops at Equinox's wrappers.
        place = capture.users_definition or place
    return NO_LINE if place is None else str(frame_at(*place, capture.name))


class _Attempt:
    def __init__(self, call: Call, flat: FlatTrees, is_traced: list[bool], split_nnx: bool, recorder: Recorder) -> None:
        self._call, self._flat, self._is_traced, self._split_nnx = call, flat, is_traced, split_nnx
        self._inputs = list(itertools.compress(flat.leaves, is_traced))
        self._outputs: list[str] = []
        self.recorder = recorder

        jit = call.jit
        self._in_shardings = self._spread_in_shardings()
        self._out_prefix = ShardingPrefix(jit and jit.out_shardings, "out_shardings")
        # Shardings must be given before the outputs are known, so outputs are returned in one group for each.
        self._slots: list[Slot] = [
            *self._out_prefix.slots,
            *dict.fromkeys((None, s) for s in (None, *self._in_shardings)),
        ]

    def _spread_in_shardings(self) -> list[Any]:
        jit = self._call.jit
        if jit is None or jit.in_shardings is None:
            return [None] * len(self._inputs)
        prefix = ShardingPrefix(jit.in_shardings, "in_shardings")
        keys = {id(argument): (SequenceKey(i),) for i, argument in enumerate(self._call.jit_arguments)}
        outer = [keys.get(id(argument)) for argument in self._call.arguments]
        return [None if (key := outer[leaf.tree]) is None else prefix.slot_of(leaf, key)[1] for leaf in self._inputs]

    def run(self) -> tuple[Capture, list[Any]]:
        call = self._call

        def flat_fun(*arrays: Any) -> Any:
            return self._evaluate(arrays)

        names = [leaf.name for leaf in self._inputs]
        jits.pose_as(flat_fun, call.fun, call.name, names)
        options = dict(call.jit.options) if call.jit else {}
        options["donate_argnums"] = [i for i, leaf in enumerate(self._inputs) if self._is_donated(leaf)]
        out_shardings = tuple(sharding for _, sharding in self._slots)
        if any(sharding is not None for sharding in out_shardings):
            options |= {"in_shardings": tuple(self._in_shardings), "out_shardings": out_shardings}
        values = [leaf.value for leaf in self._inputs]
        traced = record(self.recorder, lambda: jax.jit(flat_fun, **options).trace(*values))

        # Tracers that the function closes over, if we are inside another trace, come first.
        invars = opened(traced.jaxpr).invars
        closed_over = len(invars) - len(names)
        paths = {id(var): leaf.path for var, leaf in zip(invars[closed_over:], self._inputs, strict=True)}
        captured = Capture(
            name=call.name,
            users_definition=users_definition(call),
            fixed=(("self", call.fun), *self._fixed_leaves()),
            traced=traced,
            inputs=(*(f"captured{i}" for i in range(closed_over)), *names),
            input_paths=tuple(leaf.path for leaf in self._inputs),
            state_paths=frozenset(leaf.path for leaf in self._inputs if leaf.is_state),
            parameters=self._parameters(),
            outputs=tuple(self._outputs),
            nnx_inputs=tuple(leaf.name for leaf in self._inputs if leaf.nnx_entry),
            held=self._held(),
            constant_digests=digests_of_writable_constants(traced.jaxpr),
            origins=OriginReader(
                traced.jaxpr, paths | self.recorder.input_paths, self.recorder.lookalikes(), own_packages(call)
            ),
            config=LoweringConfig(),
            quiet_donation=call.jit is not None and call.jit.quiet_donation,
            jit_library=call.jit.library if call.jit else None,
        )
        return captured, values

    def _parameters(self) -> dict[Path, Shape]:
        """Only a split of NNX's objects tells its `Param`s, and finds their ties."""
        is_unsplit = any("nnx" in leaf.inside for leaf in self._flat.leaves)
        flat = _flattened(self._call, True) if is_unsplit else self._flat
        return {equinox.without_wrapper_fields(own.path): own.value.shape for own in flat.leaves if own.is_parameter}

    def _is_donated(self, leaf: Leaf) -> bool:
        return self._call.arguments[leaf.tree].donated

    def _fixed_leaves(self) -> Iterator[tuple[str, Any]]:
        for leaf, traced in zip(self._flat.leaves, self._is_traced, strict=True):
            if not traced:
                yield leaf.name, leaf.value.value if isinstance(leaf.value, Static) else leaf.value

    def _held(self) -> tuple[str, ...]:
        def is_wrapper_setting(leaf: Leaf) -> bool:
            argument = self._call.arguments[leaf.tree]
            is_wrapper = argument.bound and equinox.is_wrapper(type(argument.value))
            return is_wrapper and (len(leaf.path) == 1 or leaf.path[1].startswith("._"))

        leaves = zip(self._flat.leaves, self._is_traced, strict=True)
        return tuple(leaf.name for leaf, traced in leaves if not traced and not is_wrapper_setting(leaf))

    def _evaluate(self, arrays: Sequence[Any]) -> tuple[list[Any], ...]:
        call, tracers = self._call, iter(arrays)
        fixed = (value for _, value in self._fixed_leaves())
        values = [next(tracers if traced else fixed) for traced in self._is_traced]
        trees, nnx_nodes = self._flat.rebuild(values)
        for argument, tree in zip(call.arguments, trees, strict=True):
            self.recorder.name_argument(argument.name, tree)

        result = nnx.with_traced_attributes_as_data(make_call(call, trees))
        results = list(filter(self._is_output, FlatTrees([(("result",), result)], split_nnx=self._split_nnx).leaves))
        groups: dict[Slot, list[Leaf]] = {slot: [] for slot in self._slots}
        for leaf in results:
            groups[self._out_prefix.slot_of(leaf)].append(leaf)
        for leaf, sharding in self._changed_state(nnx_nodes, arrays, results):
            groups[None, sharding].append(leaf)
        self._outputs = [leaf.name for group in groups.values() for leaf in group]
        return tuple([leaf.value for leaf in group] for group in groups.values())

    def _is_output(self, leaf: Leaf) -> bool:
        if type(leaf.value) not in PYTHON_NUMBERS:
            return is_traceable(leaf.value) and not isinstance(leaf.value, jax.ShapeDtypeStruct)
        jit = self._call.jit
        return "equinox" not in leaf.inside if jit is None else jit.library != "equinox"

    def _changed_state(
        self, nnx_nodes: list[tuple[Path, Any]], arrays: Sequence[Any], results: list[Leaf]
    ) -> list[tuple[Leaf, Any]]:
        """NNX state that the call wrote, and donated state, which the caller must be given back."""
        before = {leaf.path: i for i, leaf in enumerate(self._inputs)}
        returned = {id(leaf.value) for leaf in results if leaf.nnx_entry is not None}
        changed = []
        for leaf in FlatTrees(nnx_nodes, split_nnx=True).leaves:
            if id(leaf.value) in returned or not self._is_output(leaf) or isinstance(leaf.value, jax.Ref):
                continue
            i = before.get(leaf.path)
            if i is None:
                changed.append((leaf, None))
            elif leaf.value is not arrays[i] or self._is_donated(self._inputs[i]):
                changed.append((leaf, self._in_shardings[i]))
        return changed

"""Tracing any call: a function of flat arrays rebuilds the arguments, makes the call and flattens the result."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxloupe._compat import jaxprs, jits, rebuilding, tracers
from jaxloupe._compat.lowering import LoweringConfig
from jaxloupe.call.frames import frame_at, may_be_users
from jaxloupe.call.leaves import FlatTrees, Leaf
from jaxloupe.call.resolving import Call, Static, resolve_call, static
from jaxloupe.call.running import roots_of
from jaxloupe.call.snapshot import Mutation, Snapshot
from jaxloupe.capture.constants import digests_of_writable_constants
from jaxloupe.capture.holding import attempts, is_unchanged_by_tracing
from jaxloupe.capture.interception import make_call, record
from jaxloupe.capture.origins import OriginReader
from jaxloupe.capture.outputs import CopiesMislead, JitOutputs, OutputGroups, Outputs, PlainOutputs
from jaxloupe.capture.outside_code import OutsideCode, read_outside_code
from jaxloupe.capture.packages import defining_packages, users_definition
from jaxloupe.capture.recorder import Recorder
from jaxloupe.core.collector import without_full_collections
from jaxloupe.core.nesting import refusing_overflow
from jaxloupe.core.origin import NO_LINE, Path, Shape
from jaxloupe.errors import JaxloupeError
from jaxloupe.frameworks import equinox, hijax, nnx


@dataclasses.dataclass(frozen=True)
class Capture:
    """A traced call, with the names of its inputs and outputs, and the means to read its equations' origins."""

    name: str
    users_definition: tuple[str, int] | None
    fixed: tuple[tuple[str, Any], ...]
    """The function and the arguments that were not traced, by name: where captured arrays come from."""
    traced: jax.stages.Traced
    inputs: tuple[str, ...]
    input_paths: tuple[Path, ...]
    state_paths: frozenset[Path]
    """The paths of what a model or an optimizer holds besides parameters."""
    parameters: dict[Path, Shape]
    """The parameters of the Equinox and NNX modules among the arguments."""
    outputs: tuple[str, ...]
    output_paths: tuple[Path, ...]
    nnx_inputs: tuple[str, ...]
    held: tuple[str, ...]
    constant_digests: dict[int, str]
    origins: OriginReader
    config: LoweringConfig
    quiet_donation: bool
    jit_library: str | None
    """Whose jit the function is under, if any: `jax`, `equinox` or `nnx`."""
    outside_code: OutsideCode = dataclasses.field(default_factory=OutsideCode)

    @property
    def all_input_paths(self) -> list[Path]:
        """The path of each of `inputs`. Closed-over tracers come before the arguments, and have only a name."""
        closed_over = self.inputs[: len(self.inputs) - len(self.input_paths)]
        return [*((name,) for name in closed_over), *self.input_paths]

    def including(self, packages: frozenset[str]) -> Capture:
        return dataclasses.replace(self, origins=self.origins.including(packages))


_NewOutputs = Callable[[Call, Sequence[Leaf], Snapshot], Outputs]


class PlainCapture(NamedTuple):
    capture: Capture
    inputs: list[Any]
    """A value for each input of the Jaxpr."""
    commit: Callable[[Sequence[Any]], Any]
    """Takes the Jaxpr's outputs, changes the user's objects as the plain call would, and returns its result."""


@without_full_collections()
@refusing_overflow()
def capture(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Capture:
    """Traces a call, and reads its callbacks and derivative rules now, since they may be compared later."""
    captured, _ = capture_with_inputs(resolve_call(fun, args, kwargs))
    code = read_outside_code(captured.traced.jaxpr, captured.origins.packages)
    return dataclasses.replace(captured, outside_code=code)


@without_full_collections()
@refusing_overflow()
def capture_with_inputs(call: Call) -> tuple[Capture, list[Any]]:
    """Traces a call as `jit` would. A capture keeps no argument's array alive, so the inputs come beside it."""
    flat = _flattened(call, call.splits_nnx)
    plans = attempts(call, flat.leaves)
    for is_traced in plans:
        try:
            attempt = _traced_attempt(call, flat, is_traced, Recorder, JitOutputs)
            break
        except Exception:  # Code that needs a concrete number can fail in any way at all.
            if is_traced is plans[-1]:
                raise
    assert isinstance(attempt.outputs, JitOutputs)
    stored = attempt.outputs.stored_but_unused(attempt.capture.traced.jaxpr)
    if stored:
        attempt = _traced_attempt(call, flat, is_traced, Recorder, functools.partial(JitOutputs, stored=stored))
    attempt.recorder.caches.warn(call, attempt.capture.traced.jaxpr)
    return attempt.capture, [leaf.value for leaf in attempt.inputs]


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


def _plain_attempt(call: Call, new_recorder: Callable[[], Recorder]) -> _Attempt:
    try:
        flat = _flattened(call, split_nnx=True)
    except ValueError as error:  # As for a dict whose keys cannot be sorted.
        raise CopiesMislead from error
    for leaf in flat.leaves:
        if type(leaf.value) is np.ndarray and not is_unchanged_by_tracing(leaf.value):
            # JAX remembers its 32-bit copy of an array by identity, though the caller may have filled it anew.
            leaf.value = leaf.value.view()
    is_traced = [is_unchanged_by_tracing(leaf.value) for leaf in flat.leaves]
    return _traced_attempt(call, flat, is_traced, new_recorder, PlainOutputs)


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


def _traced_attempt(
    call: Call, flat: FlatTrees, is_traced: list[bool], new_recorder: Callable[[], Recorder], outputs: _NewOutputs
) -> _Attempt:
    """Traces once more if the function changes an NNX model that is no argument, as the plain call may."""
    try:
        return _Attempt(call, flat, is_traced, new_recorder(), outputs, borrows_models=False)
    except Exception as error:
        if call.jit is not None or not nnx.is_trace_level_error(error):
            raise
    return _Attempt(call, flat, is_traced, new_recorder(), outputs, borrows_models=True)


def _flattened(call: Call, split_nnx: bool) -> FlatTrees:
    flat = FlatTrees([((argument.name,), argument.value) for argument in call.arguments], split_nnx=split_nnx)
    for leaf in flat.leaves:
        if call.arguments[leaf.tree].bound:
            leaf.path = equinox.without_wrapper_fields(leaf.path)
    return flat


def definition_line(capture: Capture) -> str:
    """Returns where the traced function is defined, which is as near as an argument has to a line."""
    place = jaxprs.definition_of(jaxprs.opened(capture.traced.jaxpr))
    if place and not may_be_users(place[0]):  # JAX stops at Equinox's wrappers.
        place = capture.users_definition or place
    return NO_LINE if place is None else str(frame_at(*place, capture.name))


class _Attempt:
    """One trace of a call, in which some leaves of the arguments are traced and the others held."""

    def __init__(
        self,
        call: Call,
        flat: FlatTrees,
        is_traced: list[bool],
        recorder: Recorder,
        outputs: _NewOutputs,
        *,
        borrows_models: bool,
    ) -> None:
        """With `borrows_models`, the trace may change the user's own NNX objects, which are put back afterwards."""
        self._call, self._flat, self._is_traced, self._borrows_models = call, flat, is_traced, borrows_models
        self.inputs = list(itertools.compress(flat.leaves, is_traced))
        self._held = [leaf for leaf, traced in zip(flat.leaves, is_traced, strict=True) if not traced]
        self.recorder = recorder
        unreached = [leaf.value for leaf in self.inputs if isinstance(leaf.value, np.ndarray)]
        self._snapshot = Snapshot(roots_of(call), really_runs=False, ignoring=unreached)
        self.outputs = outputs(call, self.inputs, self._snapshot)
        self.capture = self._captured()

    def _captured(self) -> Capture:
        call = self._call
        with self._snapshot:
            traced = record(self.recorder, lambda: self._traced(self._evaluate))
        paths = self._paths_by_variable(traced)
        # Tags name arrays by the ids of this trace's variables, so it must live as long as the capture.
        as_written = traced
        if hijax.has_hijax_variables(traced.jaxpr):
            traced = self._without_hijax(traced)

        captured_names = [f"captured{i}" for i in range(len(rebuilding.closed_over_tracers(traced)))]
        return Capture(
            name=call.name,
            users_definition=users_definition(call),
            fixed=(("self", call.fun), *((leaf.name, _unmarked(leaf.value)) for leaf in self._held)),
            traced=traced,
            inputs=(*captured_names, *(leaf.name for leaf in self.inputs)),
            input_paths=tuple(leaf.path for leaf in self.inputs),
            state_paths=frozenset(leaf.path for leaf in self.inputs if leaf.is_state),
            parameters=self._parameters(),
            outputs=tuple("".join(path) for path in self.outputs.paths),
            output_paths=tuple(self.outputs.paths),
            nnx_inputs=tuple(leaf.name for leaf in self.inputs if leaf.nnx_entry),
            held=tuple(leaf.name for leaf in self._held if not self._is_wrapper_setting(leaf)),
            constant_digests=digests_of_writable_constants(traced.jaxpr),
            origins=OriginReader(
                as_written.jaxpr, paths | self.recorder.input_paths, self.recorder.lookalikes(), defining_packages(call)
            ),
            config=LoweringConfig(),
            quiet_donation=call.jit is not None and call.jit.quiet_donation,
            jit_library=call.jit.library if call.jit else None,
        )

    def _traced(self, evaluate: Callable[[Sequence[Any]], OutputGroups]) -> jax.stages.Traced:
        call = self._call

        def flat_fun(*arrays: Any) -> OutputGroups:
            return evaluate(arrays)

        jits.pose_as(flat_fun, call.fun, call.name, [leaf.name for leaf in self.inputs])
        options = (call.jit.options if call.jit else {}) | self.outputs.jit_options
        donated = [position for position, leaf in enumerate(self.inputs) if call.arguments[leaf.tree].donated]
        return jax.jit(flat_fun, donate_argnums=donated, **options).trace(*(leaf.value for leaf in self.inputs))

    def _evaluate(self, arrays: Sequence[Any]) -> OutputGroups:
        traced_values = iter(arrays)
        values = []
        for leaf, is_traced in zip(self._flat.leaves, self._is_traced, strict=True):
            values.append(next(traced_values) if is_traced else _unmarked(leaf.value))
        arguments = self._flat.rebuild(values)
        for argument, tree in zip(self._call.arguments, arguments.trees, strict=True):
            self.recorder.name_argument(argument.name, tree)
        with nnx.borrowed_by_current_trace(self._snapshot.seen.values() if self._borrows_models else ()):
            return self.outputs.collect(lambda: make_call(self._call, arguments.trees), arguments, arrays)

    def _without_hijax(self, traced: jax.stages.Traced) -> jax.stages.Traced:
        """Returns the program as JAX lowers it, where reading or writing a Variable is no operation any more."""
        closed_over = rebuilding.closed_over_tracers(traced)  # An old JAX has closed-over Variables among these.
        if any(map(hijax.is_hijax, closed_over)) and hijax.sets_hijax_variables(traced.jaxpr):
            raise JaxloupeError(
                f"{self._call.name} closes over NNX Variables with hijax=True, and a change to those cannot be"
                " carried. Pass the model as an argument."
            )
        lowered = jaxpr_as_fun(tracers.without_hijax(traced))
        treedef: Any = jax.tree.structure(traced.out_info)

        def evaluate(arrays: Sequence[Any]) -> OutputGroups:
            outer = [hijax.readable(value).get_raw_value() if hijax.is_hijax(value) else value for value in closed_over]
            # Ahead of its own outputs, it returns the contents of those Variables.
            outputs = lowered(*jax.tree.leaves(outer), *arrays)
            groups = jax.tree.unflatten(treedef, outputs[len(outputs) - treedef.num_leaves :])
            return self.outputs.without_unchanged_state(groups, arrays)

        return self._traced(evaluate)

    def _paths_by_variable(self, traced: jax.stages.Traced) -> dict[int, Path]:
        # Tracers that the function closes over, if we are inside another trace, come first.
        variables = jaxprs.opened(traced.jaxpr).invars[len(rebuilding.closed_over_tracers(traced)) :]
        return {id(variable): leaf.path for variable, leaf in zip(variables, self.inputs, strict=True)}

    def _parameters(self) -> dict[Path, Shape]:
        # Only a split of NNX's objects tells its `Param`s, and finds their ties.
        is_unsplit = any("nnx" in leaf.inside for leaf in self._flat.leaves)
        leaves = (_flattened(self._call, split_nnx=True) if is_unsplit else self._flat).leaves
        return {equinox.without_wrapper_fields(leaf.path): leaf.value.shape for leaf in leaves if leaf.is_parameter}

    def _is_wrapper_setting(self, leaf: Leaf) -> bool:
        """Returns whether it belongs to one of Equinox's transformations, and so is no argument of the user's."""
        argument = self._call.arguments[leaf.tree]
        is_wrapper = argument.bound and equinox.is_wrapper(type(argument.value))
        return is_wrapper and (len(leaf.path) == 1 or leaf.path[1].startswith("._"))


def _unmarked(value: Any) -> Any:
    return value.value if isinstance(value, Static) else value

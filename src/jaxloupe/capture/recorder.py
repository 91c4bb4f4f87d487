"""Working out, while a function is traced, which instance a running module is.

Transformations rebuild a module from its leaves, so identity is soon lost. Its arrays remain: each is a tracer
of an input, of the program or of a body. Tags therefore name a module by an array, and calls by the arrays that
they pass. A tag holds nothing of one trace, so a body that JAX has cached is right for the next as well.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Var

from jaxloupe import frameworks
from jaxloupe._compat import jaxprs, stacks
from jaxloupe.capture.contents import contents_of
from jaxloupe.capture.frames import ENTRY_FUNCTION, is_users, may_be_users
from jaxloupe.capture.jit_caches import CacheCheck
from jaxloupe.core.functions import frames_from
from jaxloupe.core.origin import ModuleRef, Path, Seen, Shape, Weight
from jaxloupe.frameworks import equinox, linen
from jaxloupe.pytree.groups.marks import TracedMember

T = TypeVar("T")

Likeness = tuple[type, Path, tuple[int, ...]]
"""A module's class, and the path and shape of its first array."""

_first_linen_paths = weakref.WeakKeyDictionary[jaxprs.AnyJaxpr, Path]()


@dataclasses.dataclass(eq=False)
class ModuleTag(stacks.Tag):
    ref: ModuleRef
    likeness: Likeness | None = None
    variable: Var | None = None
    """The anchor is this variable's id, which must not be used again."""


@dataclasses.dataclass(eq=False)
class CallTag(stacks.Tag):
    primitive: str
    traceback: stacks.Traceback
    arguments: dict[Var, Var | Path]
    """For each input of a body, the caller's variable or the path of a captured array."""
    renames: tuple[tuple[Path, Path], ...] = ()
    loop_body: jaxprs.AnyJaxpr | None = None
    """Of a scan, as it was traced."""


class Recorder:
    """The modules that one trace has met. Entries keep their objects alive, so ids stay theirs."""

    cache_key = "tracing"
    """JAX's caches keep apart the bodies that were traced under different ones."""

    def __init__(self) -> None:
        self.running: list[object] = []
        self.caches = CacheCheck()
        self.input_paths: dict[int, Path] = {}
        """By the id of the variable. As a plain pytree, an NNX model has other paths than its layers have."""
        self._tags: dict[int, tuple[object, ModuleTag]] = {}
        self._captured: dict[int, tuple[object, Path]] = {}
        self._captured_shapes: dict[Path, Shape] = {}
        self._kinds: dict[str, list[object]] = {}
        self._member_inputs: list[Var] = []
        self._searched: dict[int, object] = {}
        self._alike: dict[Likeness, list[Path]] = {}

    def around(self, trace: Callable[[], T]) -> T:
        return trace()

    def returned(self, result: Any) -> Any:
        """What the caller of a module gets for its result."""
        return result

    def name_argument(self, name: str, tree: object) -> None:
        modules: dict[Path, object] = {}
        arrays: list[tuple[Path, Any]] = []
        for part in contents_of(tree):
            path, value = equinox.without_wrapper_fields((name, *part.path)), part.value
            if frameworks.is_layer(value):
                ref = ModuleRef(path, (), name, class_name=type(value).__name__, seen=Seen())
                self._tags.setdefault(id(value), (value, ModuleTag(ref)))
                modules[path] = value
            elif hasattr(value, "shape"):
                arrays.append((path, value))
        for path, array in arrays:
            if isinstance(variable := stacks.primal_of(array), Var):
                self.input_paths.setdefault(id(variable), path)
            for depth in range(1, len(path)):
                if (module := modules.pop(path[:depth], None)) is not None:
                    self._alike.setdefault((type(module), path[depth:], array.shape), []).append(path[:depth])
        for path, module in modules.items():  # Those that have no array.
            self._alike.setdefault((type(module), (), ()), []).append(path)

    def name_member(self, member: TracedMember) -> None:
        """Names the modules of a member of a `Groups` after its kind. Its arrays count as rows of captured stacks."""
        kinds = self._kinds.setdefault(member.title, [])
        if member.kind not in kinds:
            kinds.append(member.kind)
        number, count = kinds.index(member.kind), len(member.kind.positions)
        name = f"{member.title} ({number + 1})" if number else member.title  # Another `Groups` has that title.
        with recorded_by(None):  # Walking a module may call its methods.
            contents = contents_of(member.tree)

        stacked = set(map(id, member.stacked))
        for part in contents:
            variable = stacks.primal_of(part.value)
            if id(part.value) in stacked and isinstance(variable, Var):
                self._member_inputs.append(variable)  # So that its id stays its own.
                self.input_paths[id(variable)] = (name, *part.path)
                self._captured_shapes[name, *part.path] = (count, *part.value.shape)
        # A member need hold no array of its own, so its modules go by a made-up one that has a number for each.
        anchor_path = ("[row]",)
        self._captured_shapes[name, *anchor_path] = (count,)
        for part in contents:
            if frameworks.is_layer(part.value):
                depth, seen = len(part.path), self.seen()
                inside = (inner for inner in contents if inner.is_parameter and inner.path[:depth] == part.path)
                seen.weights = self._weights((inner.path[depth:], inner.value) for inner in inside)
                ref = ModuleRef((name, *anchor_path), anchor_path, name, part.path, type(part.value).__name__, seen)
                self._tags.setdefault(id(part.value), (part.value, ModuleTag(ref)))

    def lookalikes(self) -> dict[Likeness, Path]:
        """The argument that a module of computed arrays, such as a cast copy, stands for: the only one like it."""
        return {likeness: paths[0] for likeness, paths in self._alike.items() if len(paths) == 1}

    def module_tag(self, module: object) -> ModuleTag | None:
        """None for a module that was made on the spot and has no arrays: it is part of whoever made it."""
        if id(module) not in self._tags:
            self._meet(module)
        return self._tags[id(module)][1] if id(module) in self._tags else None

    def _meet(self, module: object) -> None:
        contents = contents_of(module)
        first = next((part for part in contents if not isinstance(part.value, frameworks.module_types())), None)
        if first is None:
            return
        array_path, array = first.path, first.value
        source = self._source_of(array)
        variable = source if isinstance(source, Var) else None
        anchor = source if source is None or isinstance(source, tuple) else id(source)
        likeness = (type(module), array_path, array.shape)
        for part in contents:
            if frameworks.is_layer(inner := part.value):
                seen = self.seen(array.shape)
                ref = ModuleRef(anchor, array_path, type(module).__name__, part.path, type(inner).__name__, seen)
                self._tags.setdefault(id(inner), (inner, ModuleTag(ref, likeness, variable)))
        parameters = ((part.path, part.value) for part in contents if part.is_parameter)
        self._tags[id(module)][1].ref.seen.weights = self._weights(parameters)

    def _weights(self, arrays: Iterable[tuple[Path, Any]]) -> dict[Path, Weight]:
        return {path: Weight(array.shape, self._source_of(array)) for path, array in arrays}

    def seen(self, anchor_shape: Shape = ()) -> Seen:
        return Seen(anchor_shape, {}, self._captured_shapes)

    def note_result(self, seen: Seen, module: object, result: object) -> None:
        inside = [result] if isinstance(result, jax.Array) else [part.value for part in contents_of(result)]
        arrays = (value for value in inside if isinstance(value, jax.Array))
        seen.returned[tuple(jaxprs.array_type(jax.typeof(array)) for array in arrays)] = None
        seen.lacks_dtype = getattr(module, "__dict__", {}).get("dtype", "") is None
        if isinstance(module, linen.module_types()):
            seen.weights = self._weights(linen.parameters_of(module))
        elif isinstance(module, eqx.nn.Shared) and id(module) in self._tags:
            self._name_parts(self._tags[id(module)][1], result)

    def _name_parts(self, shared: ModuleTag, tree: object) -> None:
        """The layers that `Shared` gives hold each other's arrays, so those cannot tell which is which."""
        for part in contents_of(tree):
            if frameworks.is_layer(inner := part.value):
                place = (*shared.ref.inner_path, ".pytree", *part.path)
                seen = self.seen(shared.ref.seen.anchor_shape)
                ref = shared.ref._replace(inner_path=place, class_name=type(inner).__name__, seen=seen)
                self._tags[id(inner)] = inner, dataclasses.replace(shared, ref=ref)

    def call_tag(self, primitive: str, operands: Sequence[Any], params: Mapping[str, Any]) -> CallTag:
        arguments: dict[Var, Var | Path] = {}
        for body in jaxprs.sub_jaxprs(primitive, params, len(operands)):
            for inner, position in zip(body.jaxpr.invars, body.feeds or (), strict=False):
                if (source := self._source_of(operands[position])) is not None:
                    arguments[inner] = source
        renames = self._renames(params["jaxpr"]) if primitive == "jit" else ()
        loop_body = params["jaxpr"] if primitive == "scan" else None
        return CallTag(primitive, stacks.current_traceback(), arguments, renames, loop_body)

    def _renames(self, body: jaxprs.AnyJaxpr) -> tuple[tuple[Path, Path], ...]:
        """Linen's modules are known by their paths, and `linen.jit` serves one body to all that are alike."""
        if (module := linen.module_being_jitted()) is None:
            return ()
        path = linen.path_of(module, self.running)
        first = _first_linen_paths.setdefault(body, path)
        return () if first == path else ((first, path),)

    def note_inputs(self, tag: CallTag, operands: Sequence[Any], inputs: Sequence[Any]) -> None:
        for operand, inner in zip(operands, map(stacks.primal_of, inputs), strict=False):
            if isinstance(inner, Var) and (source := self._source_of(operand)) is not None:
                tag.arguments[inner] = source

    def _source_of(self, value: object) -> Var | Path | None:
        primal = stacks.original_of(value)
        if isinstance(primal, Var):
            return primal
        if not isinstance(primal, jax.Array | np.ndarray):
            return None
        if id(primal) not in self._captured:
            self._name_captured_arrays()
        return self._captured[id(primal)][1] if id(primal) in self._captured else None

    def _name_captured_arrays(self) -> None:
        """A model that the function closes over is named after its variable. Outer frames go first, so that
        in `for block in blocks` it is `blocks[2]`."""
        for frame in _naming_frames():
            used_globals = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            local = {} if frame.f_locals is frame.f_globals else frame.f_locals
            code = frame.f_code
            free = {name: local.get(name) for name in code.co_freevars}
            for name, value in (*free.items(), *used_globals.items(), *local.items()):
                if id(value) not in self._searched:
                    self._searched[id(value)] = value
                    self._name_arrays_in(name, value)

    def _name_arrays_in(self, name: str, value: object) -> None:
        for part in contents_of(value):
            if not isinstance(array := part.value, jax.core.Tracer) and id(array) not in self._captured:
                self._captured[id(array)] = array, (name, *part.path)
                self._captured_shapes[name, *part.path] = getattr(array, "shape", ())


def _naming_frames() -> list[FrameType]:
    """From the start of the trace to here: the user's, and then those of packages that may be included later."""
    inside = itertools.takewhile(lambda frame: frame.f_code.co_name != ENTRY_FUNCTION, frames_from(sys._getframe(1)))
    frames = [frame for frame in inside if may_be_users(frame.f_code.co_filename)][::-1]
    return sorted(frames, key=lambda frame: not is_users(frame.f_code.co_filename))


class _ThreadState(threading.local):
    recorder: Recorder | None = None


_thread = _ThreadState()


def current_recorder() -> Recorder | None:
    return _thread.recorder


@contextlib.contextmanager
def recorded_by(recorder: Recorder | None) -> Iterator[None]:
    previous, _thread.recorder = _thread.recorder, recorder
    try:
        yield
    finally:
        _thread.recorder = previous

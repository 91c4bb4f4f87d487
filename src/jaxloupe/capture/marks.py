"""Marking what each module returns, and what each line computes, while a function is traced."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.extend.core import Primitive

from jaxloupe import frameworks
from jaxloupe._compat import markers, stacks
from jaxloupe.capture.frames import ENTRY_FUNCTION, frame_at, is_hidden
from jaxloupe.capture.patches import Patch, Patches
from jaxloupe.capture.recorder import ModuleTag, Recorder, current_recorder, recorded_by
from jaxloupe.core import traits
from jaxloupe.core.functions import frames_from
from jaxloupe.core.origin import Frame, ModuleRef
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.fields import is_leaf, with_children

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Hole:
    """In a module's result, the place of a marked array."""

    number: int


@dataclasses.dataclass(frozen=True, eq=False)
class ReturnMark:
    """On one of the arrays that one call of a module returns."""

    result: tuple[Any]
    """The whole of what the call returns, with a `Hole` for each. The marks of one call share the tuple."""
    number: int

    def __reduce__(self) -> Any:
        return int, (self.number,)  # For a fingerprint.


@dataclasses.dataclass(eq=False)
class Visit:
    """One call of a function, or one run of a line."""

    frame: Frame
    result: Any = None
    """What the call returns, with a `Hole` for each array."""
    marks: Sequence[LineMark | None] = ()
    """Those of the arrays. One that no line of the user's computed has none."""


@dataclasses.dataclass(eq=False)
class LineMark:
    """On an array that a line of the user's got from JAX."""

    line: Visit
    leaves_line: bool | None = None
    """None until something reads it."""
    returned_from: list[Visit] = dataclasses.field(default_factory=list)
    """Innermost first."""

    def __reduce__(self) -> Any:
        return str, (str(self.line.frame),)


class ModuleMarker(Recorder):
    cache_key = "marking modules"

    def module_tag(self, module: object) -> ModuleTag | None:
        """A layer without arrays, such as a dropout, has an output all the same."""
        name = type(module).__name__
        unnamed = ModuleRef(None, (), name, (), name, self.seen())
        return super().module_tag(module) or ModuleTag(unnamed, (type(module), (), ()))

    def returned(self, result: Any) -> Any:
        outline, arrays = _outlined(result)
        call, numbers = (outline,), itertools.count()
        if not arrays:
            return result
        return _mapped(lambda x: markers.marked(x, ReturnMark(call, next(numbers))) if _is_traced(x) else x, result)


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and isinstance(jax.typeof(leaf), jax.core.ShapedArray)


def _outlined(result: Any) -> tuple[Any, list[Any]]:
    arrays: list[Any] = []

    def hole(leaf: Any) -> Any:
        if not _is_traced(leaf):
            return None if _is_no_output(leaf) else leaf
        arrays.append(leaf)
        return Hole(len(arrays) - 1)

    return _mapped(hole, result), arrays


def _is_no_output(node: object) -> bool:
    is_layer = frameworks.is_layer(node) and callable(node)
    return is_layer or isinstance(node, (eqx.nn.State, jax.core.Tracer, *nnx.module_types(), *nnx.variable_types()))


def _mapped(fun: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map` would sort the keys of a dict, which the code that gets it may notice."""
    if type(tree) is dict:
        return {key: _mapped(fun, value) for key, value in tree.items()}
    return fun(tree) if _is_no_output(tree) or is_leaf(tree) else with_children(tree, lambda child: _mapped(fun, child))


class LineMarker(ModuleMarker):
    """Marks lines as well as modules."""

    cache_key = "marking lines"

    def __init__(self, packages: frozenset[str]) -> None:
        super().__init__()
        self._packages = packages
        # Entries keep their frames and tracers alive, so that no id is used twice.
        self._calls: dict[FrameType, Visit] = {}
        self._lines: dict[FrameType, tuple[Visit, int, FrameType]] = {}
        self._marks: dict[int, tuple[object, LineMark]] = {}

    def around(self, trace: Callable[[], T]) -> T:
        # Only Python's profiling hook tells what a function returns.
        before: Any = sys.getprofile()
        try:
            sys.setprofile(self._on_event)
            return _patches.around(trace)
        finally:
            sys.setprofile(before if callable(before) else None)
            getattr(before, "enable", lambda: None)()  # That of cProfile cannot be set.
            self._calls, self._lines, self._marks = {}, {}, {}

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and (call := self._calls.get(frame)):
            with contextlib.suppress(TypeError, ValueError), recorded_by(None):  # Not every result is a pytree.
                call.result, arrays = _outlined(result)
                call.marks = list(map(self._mark_of, arrays))
            for mark in filter(None, dict.fromkeys(call.marks)):
                mark.leaves_line = True
                mark.returned_from.append(call)

    def bound(self, operands: Sequence[Any], bind: Callable[[], Any], frame: FrameType) -> Any:
        users = [] if "transpose" in stacks.differentiations(stacks.name_stack()) else list(self._user_frames(frame))
        if not users:
            return bind()
        line = self._visit_of(*users[0])
        for own, _, place in users:
            if own not in self._calls and _is_def(place):
                self._calls[own] = Visit(place)
        for mark in filter(None, map(self._mark_of, operands)):
            mark.leaves_line = mark.leaves_line or line is not mark.line
        result = bind()
        if getattr(result, "shape", None) == () and not any(isinstance(own, jax.core.Tracer) for own in operands):
            return result  # A plain number, such as the 1 that a gradient starts from.
        if isinstance(result, list | tuple):
            return type(result)(self._marked(value, line) for value in result)
        return self._marked(result, line)

    def _marked(self, value: Any, line: Visit) -> Any:
        if not _is_traced(value) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
            return value
        mark = LineMark(line)
        return self._known_as(mark, markers.marked(value, mark))

    def _known_as(self, mark: LineMark, value: Any) -> Any:
        self._marks[id(stacks.primal_of(value))] = stacks.primal_of(value), mark
        return value

    def _mark_of(self, value: Any) -> LineMark | None:
        return self._marks.get(id(stacks.primal_of(value)), (None, None))[1]

    def returned(self, result: Any) -> Any:
        marked = super().returned(result)
        for before, after in zip(_outlined(result)[1], _outlined(marked)[1], strict=True):
            if mark := self._mark_of(before):
                self._known_as(mark, after)
        return marked

    def _user_frames(self, frame: FrameType) -> Iterator[tuple[FrameType, FrameType, Frame]]:
        """Innermost first, each with its callee. None if JAX binds this for its own purposes, or in a Pallas kernel."""
        found, callee = [], frame
        while (frame := callee.f_back) is not None and frame.f_code.co_name != ENTRY_FUNCTION:  # type: ignore[assignment]
            code = frame.f_code
            if code is _marking_bind.__code__ or stacks.starts_a_body(code):
                if _is_in_pallas(frame):
                    return iter(())
                break
            if not is_hidden(code.co_filename):
                place = frame_at(
                    code.co_filename, stacks.line_number(code, frame.f_lasti), code.co_qualname, self._packages
                )
                found += [(frame, callee, place)] if place.is_user else []
            callee = frame
        return iter(found)

    def _visit_of(self, frame: FrameType, callee: FrameType, place: Frame) -> Visit:
        """A loop comes back to a line: to an earlier instruction, or to the same one for another call."""
        visit, offset, last_callee = self._lines.get(frame, (None, -1, None))
        is_back = frame.f_lasti < offset or (frame.f_lasti == offset and callee is not last_callee)
        if visit is None or visit.frame != place or is_back:
            visit = Visit(place)
        self._lines[frame] = visit, frame.f_lasti, callee
        return visit


def _is_def(place: Frame) -> bool:
    return not place.function.endswith(("comp>", "<genexpr>"))


def _is_in_pallas(frame: FrameType) -> bool:
    files = (own.f_code.co_filename for own in frames_from(frame))
    return any("pallas" in file for file in itertools.takewhile(is_hidden, files))


_bind = Primitive.bind


def _marking_bind(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    recorder = current_recorder()
    if not isinstance(recorder, LineMarker) or primitive.name == traits.PROBE:
        return _bind(primitive, *operands, **params)
    return recorder.bound(operands, lambda: _bind(primitive, *operands, **params), sys._getframe())


def _missing_patches() -> Iterator[Patch]:
    if vars(Primitive)["bind"] is not _marking_bind:
        yield Primitive, "bind", _marking_bind


_patches = Patches(_missing_patches)

"""Reading an `Origin` from an equation's traceback and tags, and carrying it through XLA."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxloupe._compat import stacks
from jaxloupe.graph.origin import NOWHERE, Anchor, Frame, ModuleRef, Origin, Path, Scope, Step
from jaxloupe.tracing.frames import frame_at, is_hidden
from jaxloupe.tracing.interception import run_inside
from jaxloupe.tracing.recorder import CallTag, Likeness, ModuleTag

_Stack = tuple[Frame | None, ...]
"""Outermost first. None is where a module was entered."""


class OriginReader:
    def __init__(self, input_paths: Mapping[int, Path], lookalikes: Mapping[Likeness, Path]) -> None:
        self._input_paths = input_paths
        self._lookalikes = lookalikes
        self._origins: dict[tuple[Any, ...], Origin] = {}
        self._frames: dict[tuple[CodeType, int], Frame] = {}

    def of(self, eqn: JaxprEqn) -> Origin:
        source = stacks.source_of(eqn)
        origin = self._origins.get(source)
        if origin is None:
            origin = self._origins[source] = self._read(*source)
        return origin

    def _read(self, traceback: stacks.Traceback, entries: tuple[Any, ...]) -> Origin:
        stack = self._stack(traceback)
        arguments: dict[int, Anchor] = {}
        marks: list[Scope | ModuleRef] = []
        for entry in reversed(entries):
            if isinstance(entry, CallTag):
                # grad inlines the bodies of remat and custom derivatives, but leaves their stacks relative.
                call_site = self._stack(entry.traceback)
                if stack[: len(call_site)] != call_site:
                    stack = call_site + stack
                passed = {id(inner): self._anchor(outer) for inner, outer in entry.arguments.items()}
                inside = Origin(tuple(marks), arguments=arguments).within(Origin(arguments=passed))
                marks, arguments = list(inside.steps), dict(inside.arguments)  # type: ignore[arg-type]
            elif isinstance(entry, ModuleTag):
                marks.insert(0, self._module(entry))
            elif stacks.is_scope(entry):
                marks.insert(0, Scope(entry.name))
        backward = any(map(stacks.is_transpose, entries))
        if not (stack or marks or backward or arguments):
            return NOWHERE
        return Origin(_interleaved(stack, marks), backward, arguments)

    def _stack(self, traceback: stacks.Traceback) -> _Stack:
        stack: list[Frame | None] = []
        for position in stacks.code_positions(traceback):
            code = position[0]
            if code is run_inside.__code__:
                stack.append(None)
            elif not is_hidden(code.co_filename):
                if position not in self._frames:
                    line = stacks.line_number(*position)
                    self._frames[position] = frame_at(code.co_filename, line, code.co_qualname)
                stack.append(self._frames[position])
        return tuple(stack)

    def _anchor(self, source: Var | Path) -> Anchor:
        return source if isinstance(source, tuple) else self._input_paths.get(id(source), id(source))

    def _module(self, tag: ModuleTag) -> ModuleRef:
        ref = tag.ref
        if tag.variable is not None:
            ref = ref._replace(anchor=self._anchor(tag.variable))
        if tag.likeness in self._lookalikes:
            ref = ref._replace(fallback="".join(self._lookalikes[tag.likeness]))
        return ref


def _interleaved(stack: _Stack, marks: list[Scope | ModuleRef]) -> tuple[Step, ...]:
    """Modules go where they were entered, matched from the inside. A scope follows the module it is in."""
    steps: list[Step] = []
    for frame in reversed(stack):
        if frame is not None:
            steps.append(frame)
            continue
        while marks:
            steps.append(marks.pop())
            if type(steps[-1]) is ModuleRef:
                break
    return (*marks, *reversed(steps))


_MARK = re.compile(r" \[jaxloupe (\d+)\]$")


class OriginCarrier:
    """XLA keeps and joins call stacks through inlining and fusion. So for lowering, each equation's stack
    becomes one frame that holds the number of its `Origin`. Unlike a scope, that never shows in a name."""

    def __init__(self, reader: OriginReader) -> None:
        self._reader = reader
        self._origins: list[Origin] = []
        self._tracebacks: dict[Origin, stacks.Traceback] = {}

    def source_info(self, eqn: JaxprEqn) -> Any:
        origin = self._reader.of(eqn)
        if origin not in self._tracebacks:
            self._tracebacks[origin] = self._traceback(origin)
        entries = (entry for entry in stacks.source_of(eqn)[1] if not isinstance(entry, stacks.Tag))
        return stacks.source_info(self._tracebacks[origin], entries)

    def _traceback(self, origin: Origin) -> stacks.Traceback:
        if origin is NOWHERE:
            return None
        self._origins.append(origin)
        mark = f" [jaxloupe {len(self._origins) - 1}]"
        # Posing as the user's line keeps JAX's lowering errors pointing at it.
        if (line := origin.line) and line.is_user:
            return stacks.synthetic_traceback(line.file, line.line, line.function + mark)
        return stacks.synthetic_traceback("<jaxloupe>", 1, mark)

    def origin(self, frames: Iterable[tuple[str, int, str]]) -> Origin:
        """From the file, line and function of each frame of a lowered operation, outermost first."""
        origin, previous = NOWHERE, None
        for file, line, function in frames:
            if mark := _MARK.search(function):
                inner = self._origins[int(mark[1])]
            elif is_hidden(file):
                continue
            else:
                inner = Origin((frame_at(file, line, function),))
            # Lowering a loop repeats its frame once for each helper that it is built from.
            if inner is not previous:
                origin = inner if origin is NOWHERE else inner.within(origin)
            previous = inner
        return origin

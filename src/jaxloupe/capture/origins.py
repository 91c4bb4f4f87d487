"""Reading an `Origin` from an equation's traceback and tags."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import CodeType
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxloupe._compat import stacks
from jaxloupe._compat.jaxprs import AnyJaxpr
from jaxloupe.capture.frames import ENTRY_FUNCTION, frame_at, is_hidden
from jaxloupe.capture.hoisting import lost_entries
from jaxloupe.capture.interception import run_inside
from jaxloupe.capture.recorder import CallTag, Likeness, ModuleTag
from jaxloupe.capture.sources import SourceFile, source_files
from jaxloupe.core.origin import NOWHERE, Anchor, Frame, ModuleRef, Origin, Path, Scope, Step
from jaxloupe.pytree.groups.marks import MembersTag

_Stack = tuple[Frame | None, ...]
"""Outermost first. None is where a module was entered."""

_MODULE_ENTRY = run_inside.__code__


class OriginReader:
    def __init__(
        self,
        jaxpr: AnyJaxpr,
        input_paths: Mapping[int, Path],
        lookalikes: Mapping[Likeness, Path],
        packages: frozenset[str],
        files: Mapping[str, SourceFile] | None = None,
    ) -> None:
        self._files = source_files(jaxpr) if files is None else files
        self._jaxpr = jaxpr
        self._input_paths = input_paths
        self._lookalikes = lookalikes
        self.packages = packages
        """The installed packages that count as the user's."""
        self._origins: dict[tuple[Any, ...], Origin] = {}
        self.frames: dict[tuple[int, int], tuple[CodeType, Frame]] = {}
        """One frame object for each id of a code and bytecode offset. Hashing the code goes through all of it."""
        self._modules: dict[ModuleTag, ModuleRef] = {}

    def including(self, packages: frozenset[str]) -> OriginReader:
        return OriginReader(self._jaxpr, self._input_paths, self._lookalikes, self.packages | packages, self._files)

    @functools.cached_property
    def lost(self) -> dict[int, tuple[Any, ...]]:
        return lost_entries(self._jaxpr)

    def of(self, eqn: JaxprEqn, in_body: bool) -> Origin:
        traceback, entries = stacks.source_of(eqn)
        source = traceback, self.lost.get(id(eqn), ()) + entries, in_body
        origin = self._origins.get(source)
        if origin is None:
            origin = self._origins[source] = self._read(*source)
        return origin

    def _read(self, traceback: stacks.Traceback, entries: tuple[Any, ...], in_body: bool) -> Origin:
        stack = self._stack(traceback, in_body)
        arguments: dict[int, Anchor] = {}
        renames: tuple[tuple[Path, Path], ...] = ()
        marks: list[Scope | ModuleRef] = []
        for entry in reversed(entries):
            if isinstance(entry, CallTag | MembersTag):
                # grad inlines the bodies of remat and custom derivatives, but leaves their stacks relative.
                call_site = self._stack(entry.traceback, in_body)
                if stack[: len(call_site)] != call_site:
                    stack = call_site + stack
            if isinstance(entry, CallTag):
                passed = {id(inner): self.anchor(outer) for inner, outer in entry.arguments.items()}
                inside = Origin(tuple(marks), arguments=arguments).within(
                    Origin(arguments=passed, renames=entry.renames)
                )
                renames += entry.renames
                marks, arguments = list(inside.steps), dict(inside.arguments)  # type: ignore[arg-type]
            elif isinstance(entry, ModuleTag):
                marks.insert(0, self._modules.get(entry) or self._modules.setdefault(entry, self._module(entry)))
            elif stacks.is_scope(entry):
                marks.insert(0, Scope(entry.name))
        passes = stacks.differentiations(entries)
        backward = "transpose" in passes
        if backward:
            marks = _said_once(marks)
        if not (stack or marks or passes or arguments or renames):
            return NOWHERE
        return Origin(_interleaved(stack, marks), backward, arguments, renames, passes)

    def _stack(self, traceback: stacks.Traceback, in_body: bool) -> _Stack:
        stack: list[Frame | None] = []
        for code, offset in stacks.code_positions(traceback):
            if not is_hidden(code.co_filename):
                stack.append((self.frames.get((id(code), offset)) or self._new_frame(code, offset))[1])
            elif code is _MODULE_ENTRY:
                stack.append(None)
            elif in_body and code.co_name == ENTRY_FUNCTION:
                # A body's stacks start at the body. This is the stack of whichever call had JAX trace it first.
                return ()
        return tuple(stack)

    def _new_frame(self, code: CodeType, offset: int) -> tuple[CodeType, Frame]:
        file = self._files.get(code.co_filename, code.co_filename)
        frame = frame_at(file, stacks.line_number(code, offset), code.co_qualname, self.packages)
        return self.frames.setdefault((id(code), offset), (code, frame))

    def anchor(self, source: Var | Path) -> Anchor:
        return source if isinstance(source, tuple) else self._input_paths.get(id(source), id(source))

    def _module(self, tag: ModuleTag) -> ModuleRef:
        ref = tag.ref
        if tag.variable is not None:
            ref = ref._replace(anchor=self.anchor(tag.variable))
        if tag.likeness is not None and tag.likeness in self._lookalikes:
            ref = ref._replace(fallback="".join(self._lookalikes[tag.likeness]))
        return ref


def _said_once(marks: list[Scope | ModuleRef]) -> list[Scope | ModuleRef]:
    """The backward rule of a custom derivative runs inside its call's name stack, and then repeats it."""
    for length in range(len(marks) // 2, 0, -1):
        if marks[:length] == marks[length : 2 * length]:
            return _said_once(marks[length:])
    return marks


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

"""Where an operation came from: the calls, scopes and module instances that it was traced inside."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.paths import Path as Path

Anchor = Path | int | None
"""An array: by its path, or by a number if it is an input of a body and so depends on the caller."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    file_label: str
    """The file without its folder, or the name of a notebook cell."""
    is_user: bool

    def __str__(self) -> str:
        return f"{self.file_label}:{self.line}"


class Scope(NamedTuple):
    name: str


Shape = tuple[int, ...]


class Weight(NamedTuple):
    shape: Shape
    """As the module's code sees it: one layer's of a scanned stack, and one device's under `shard_map`."""
    source: object = None
    """The variable or the captured path that it comes from, if that is known."""


@dataclasses.dataclass(unsafe_hash=True)
class Seen:
    """What was seen of a module as it ran. It is no part of which module that is, so all compare equal."""

    anchor_shape: Shape = dataclasses.field(default=(), compare=False)
    weights: Mapping[Path, Weight] = dataclasses.field(default_factory=dict, compare=False)
    """Its parameters by their paths from it, unless it is part of an argument or of a module that has them."""
    captured: Mapping[Path, Shape] = dataclasses.field(default_factory=dict, compare=False)
    """The arrays that the traced function closes over."""
    lacks_dtype: bool = dataclasses.field(default=False, compare=False)
    """Whether it is a Flax layer with `dtype=None`, whose equations are just those of one that was given float32."""
    returned: dict[tuple[ArrayType, ...], None] = dataclasses.field(default_factory=dict, compare=False)


class ModuleRef(NamedTuple):
    """A module instance, known by one of the arrays of a module that contains it.

    A jitted block is one body however many blocks run it, so only a call site can say which array that is.
    """

    anchor: Anchor
    anchor_path: Path
    """The path from the containing module to the anchor."""
    fallback: str
    """The containing module's name if the anchor leads nowhere."""
    inner_path: Path = ()
    """The path from the containing module to this one."""
    class_name: str = ""
    seen: Seen = Seen()

    @property
    def path(self) -> str:
        return _module_path(*self[:4])

    def renamed(self, old: Path, new: Path) -> ModuleRef:
        path = (self.fallback, *self.inner_path)
        if self.anchor is not None or path[: len(old)] != old:
            return self
        return self._replace(fallback=new[0], inner_path=new[1:] + path[len(old) :])


@functools.lru_cache(maxsize=4096)
def _module_path(anchor: Anchor, anchor_path: Path, container: str, inner_path: Path) -> str:
    if isinstance(anchor, tuple) and (depth := len(anchor) - len(anchor_path)) > 0:
        # `state['mlp']` and `model.mlp` are the same step, met before and after `nnx.merge`.
        steps = zip(anchor[depth:], anchor_path, strict=True)
        if all(outer.strip(".[']") == inner.strip(".[']") for outer, inner in steps):
            container = "".join(anchor[:depth])
    return container + "".join(inner_path)


Step = Frame | Scope | ModuleRef


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """Relative to the body that the operation is in; `within` gives the view from a call site."""

    steps: tuple[Step, ...] = ()
    """Outermost first."""
    backward: bool = False
    arguments: Mapping[int, Anchor] = dataclasses.field(default_factory=dict)
    """For an operation that has a body: the arrays that it passes to the body's inputs."""
    renames: tuple[tuple[Path, Path], ...] = ()
    """For a body that Linen modules share: the path that it was traced under, and this caller's. Innermost first."""
    passes: tuple[str, ...] = ()
    """The differentiations that it is in, outermost first: `"jvp"`, which a backward pass has after a `"transpose"`."""

    def within(self, caller: Origin) -> Origin:
        steps, arguments = self.steps, self.arguments
        if steps == caller.steps[len(caller.steps) - len(steps) :]:
            steps = ()  # What a transformation adds to a body gets the stack of the call.
        if passed := caller.arguments:

            def outside(anchor: Anchor) -> Anchor:
                return passed.get(anchor, anchor) if isinstance(anchor, int) else anchor

            steps = tuple(s._replace(anchor=outside(s.anchor)) if type(s) is ModuleRef else s for s in steps)
            arguments = {**passed, **{key: outside(anchor) for key, anchor in arguments.items()}}
        for old, new in caller.renames:
            steps = tuple(s.renamed(old, new) if type(s) is ModuleRef else s for s in steps)
        backward = self.backward or caller.backward
        renames, passes = self.renames + caller.renames, caller.passes + self.passes
        return Origin(caller.steps + steps, backward, arguments or passed, renames, passes)

    @property
    def frames(self) -> list[Frame]:
        return [step for step in self.steps if type(step) is Frame]

    @property
    def modules(self) -> list[ModuleRef]:
        return [step for step in self.steps if type(step) is ModuleRef]

    @property
    def call_site(self) -> tuple[int, ...]:
        """Frames go by identity, which tells two calls on one line apart."""
        return tuple(map(id, self.frames))

    @property
    def line(self) -> Frame | None:
        """The innermost frame of the user's; without one, the innermost of a library."""
        return frames[-1] if (frames := self.own_frames) else None

    @property
    def line_text(self) -> str:
        return str(self.line or NO_LINE)

    @property
    def own_frames(self) -> list[Frame]:
        """The user's, or a library's if the user has none here. The last is `line`."""
        return [frame for frame in self.frames if frame.is_user] or self.frames

    @property
    def innermost_module(self) -> ModuleRef | None:
        return next((step for step in reversed(self.steps) if type(step) is ModuleRef), None)

    @property
    def module(self) -> str | None:
        """The path of the innermost module instance."""
        return ref.path if (ref := self.innermost_module) else None


NOWHERE = Origin()
NO_LINE = "(no line)"


def lines_of(origin: Origin, callers: Sequence[Frame]) -> Sequence[Frame]:
    """The lines to show for an operation in a body that is called from the lines `callers`."""
    own = origin.line
    if own is None or (not own.is_user and any(frame.is_user for frame in callers)):
        return callers
    return (own,)

"""The modules and functions of a program, nested as they call each other."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from jaxloupe.capture.frames import installed_module
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.figures import function_name
from jaxloupe.core.origin import NO_LINE, Frame, ModuleRef, Origin


@dataclasses.dataclass(eq=False)
class Branch:
    name: str
    kind: str = ""
    """A module's class. Empty for a function."""
    children: dict[str, Branch] = dataclasses.field(default_factory=dict)
    figures: Counter[str] = dataclasses.field(default_factory=Counter)
    """Its own, until the tree is folded."""
    calls: dict[int, tuple[ModuleRef, Origin]] = dataclasses.field(default_factory=dict)
    """Each sighting of the module, with the origin of an operation in it."""
    start: tuple[bool, int, int] | None = None
    """Sorts its operations, so that the least is where its first call runs."""

    def child(self, name: str, kind: str = "") -> Branch:
        if name not in self.children:
            self.children[name] = Branch(name, kind)
        return self.children[name]

    def in_call_order(self) -> list[Branch]:
        return sorted(self.children.values(), key=lambda child: child.start[2] if child.start else float("inf"))

    def walk(self) -> Iterator[Branch]:
        yield self
        for child in self.in_call_order():
            yield from child.walk()


class CallTree:
    def __init__(self, cells: Cells) -> None:
        self.cells, self.root = cells, Branch("total")
        self._chain = functools.cache(self._grown)
        loops: dict[Cell | None, int] = {None: 0}
        for cell in reversed(cells.all):
            if cell.bodies:
                loops[cell] = loops[cell.caller] + (cell.node.op in traits.LOOPS)
            if cell.count:
                # JAX moves what does not change out of a loop, and so ahead of the layers that came first.
                start = cell.origin.backward, -loops[cell.caller], cell.index
                for branch in self._chain(cell.origin):
                    if branch.start is None or start < branch.start:
                        branch.start = start

    def branch_of(self, cell: Cell) -> Branch:
        return self._chain(cell.origin)[-1]

    def nearest_branch(self, origin: Origin) -> Branch:
        """For an operation of another stage, which must not add a layer that only one of several repeats has."""
        branch = self.root
        for ref in origin.modules:
            branch = branch.children.get(ref.path, branch)
        return self._chain(origin)[-1] if branch is self.root else branch

    def _grown(self, origin: Origin) -> list[Branch]:
        chain, modules = [self.root], origin.modules
        for ref in modules:
            if (path := ref.path) != chain[-1].name or not chain[-1].kind:
                chain.append(chain[-1].child(path, ref.class_name))
            chain[-1].calls.setdefault(id(ref.seen), (ref, origin))
        for name in () if modules else _functions(origin):
            chain.append(chain[-1].child(name))
        return chain


def _functions(origin: Origin) -> list[str]:
    """The user's, below the outermost. Where that one calls a library, such as an optimizer, the library's."""
    frames = origin.frames
    names = [name for name, _ in itertools.groupby(function_name(frame) for frame in frames if frame.is_user)]
    if len(names) > 1:
        return names[1:]
    after = list(itertools.takewhile(lambda frame: not frame.is_user, reversed(frames)))[::-1]
    public = next((frame for frame in after if not function_name(frame).startswith("_")), None)
    return [_library_function(public or after[0])] if after else names or [NO_LINE]


def _library_function(frame: Frame) -> str:
    return f"{installed_module(frame.file).partition('.')[0]}.{function_name(frame)}".lstrip(".")

"""A few named groups for any number of arguments: the largest are opened, and equal layers are folded."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxloupe.analysis.memory.buffers import Buffer, size_of
from jaxloupe.core.paths import Path, path_text
from jaxloupe.core.siblings import fold_siblings, merged_path

_MAX_GROUPS = 12
_MAX_CHILDREN = 6
_MIN_SHARE_TO_OPEN = 0.1
_MIN_REPEATS = 3


class _Leaf(NamedTuple):
    path: Path
    """Relative to its group."""
    buffer: Buffer


@dataclasses.dataclass(eq=False)
class _Group:
    path: Path
    leaves: list[_Leaf]

    @functools.cached_property
    def bytes(self) -> int:
        return size_of(leaf.buffer for leaf in self.leaves)

    @property
    def can_open(self) -> bool:
        return any(leaf.path for leaf in self.leaves)


def argument_groups(arguments: Iterable[tuple[Path, Buffer]]) -> dict[str, list[Buffer]]:
    """Returns the buffers of the arguments under at most a dozen names."""
    whole = _Group((), [_Leaf(path, buffer) for path, buffer in arguments if buffer.bytes])
    candidates = _children(whole, _MAX_GROUPS)
    closed: list[_Group] = []
    while candidates:
        largest = max(group.bytes for group in candidates)
        if largest < _MIN_SHARE_TO_OPEN * whole.bytes:
            break
        # Groups of one size open together or not at all, as the two moments of Adam should.
        tied = [group for group in candidates if group.bytes == largest]
        candidates = [group for group in candidates if group.bytes != largest]
        closed += [group for group in tied if not group.can_open]
        to_open = [group for group in tied if group.can_open]
        children = [child for group in to_open for child in _children(group, _MAX_CHILDREN)]
        if len(closed) + len(candidates) + len(children) <= _MAX_GROUPS:
            candidates += children
        else:
            closed += to_open

    buffers: dict[str, list[Buffer]] = {}
    for group in (*closed, *candidates):
        buffers.setdefault(path_text(group.path), []).extend(leaf.buffer for leaf in group.leaves)
    return buffers


def _children(group: _Group, limit: int) -> list[_Group]:
    """Returns at most `limit` groups one step further in, the largest first."""
    by_step: dict[Path, list[_Leaf]] = {}
    for path, buffer in group.leaves:
        by_step.setdefault(path[:1], []).append(_Leaf(path[1:], buffer))

    def contents(step: Path) -> Hashable:
        return frozenset((leaf.path, leaf.buffer.type) for leaf in by_step[step])

    if not group.path and len(by_step) <= limit:  # A function's own parameters keep their names if they can.
        families = [[step] for step in by_step]
    else:
        families = fold_siblings(by_step, lambda step: step, at_least=_MIN_REPEATS, likeness=contents)
    children = []
    for steps in families:
        leaves = [leaf for step in steps for leaf in by_step[step]]
        children.append(_Group(group.path + merged_path(steps), leaves))
    children.sort(key=lambda child: -child.bytes)
    if len(children) <= limit:
        return children

    others = children[limit - 1 :]
    label = f" ({len(others)} more)" if group.path else f"({len(others)} more)"
    rest = _Group((*group.path, label), [_Leaf((), leaf.buffer) for child in others for leaf in child.leaves])
    return [*children[: limit - 1], rest]

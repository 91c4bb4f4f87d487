"""The rows of `watch_compiles`."""

from __future__ import annotations

import collections
import dataclasses
from typing import ClassVar

from jaxloupe.analysis.retraces.history import FIRST_CALL, FIRST_IN_BLOCK
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.units import first_few, seconds_text

_MAX_CAUSES, _MAX_NAMES, _SHORT_CAUSE = 3, 3, 80


@dataclasses.dataclass(frozen=True)
class Compile:
    name: str
    line: str
    compiles: int
    seconds: float
    cause: str

    _look: ClassVar = Look(
        [
            TableColumn("name"),
            TableColumn("line"),
            TableColumn("compiles", sums=True),
            TableColumn("seconds", seconds_text, sums=True, has_share=True),
            TableColumn("cause"),
        ]
    )


class Tally:
    """All that is known so far of one function, or of the eager operations of one line."""

    def __init__(self, name: str | None, line: str, is_users: bool) -> None:
        """A line of eager operations has no name."""
        self.name, self.line, self.is_users = name, line, is_users
        self.seconds = 0.0
        self.compiles = self.traces = self.nested_traces = self.from_disk = 0
        self.operations: dict[str, None] = {}
        self.bodies: dict[str, None] = {}
        self.causes = collections.Counter[str]()

    def add_causes(self, causes: list[str]) -> None:
        """A restored model has one cause in each of its leaves."""
        paths: dict[str, list[str]] = {}
        for cause in causes:
            path, _, change = cause.partition(": ")
            paths.setdefault(change or path, []).append(path)
        for change, (first, *others) in paths.items():
            more = f" and {len(others):,} more" if others else ""
            self.causes[f"{first}{more}: {change}" if change != first else change] += 1

    def row(self) -> Compile:
        name = self.name
        if name is None:
            operations, bodies = (first_few(own, _MAX_NAMES) for own in (self.operations, self.bodies))
            name = f"eager {operations or 'tracing'}" + f" ({bodies})" * bool(self.bodies)
        remarks = []
        if self.nested_traces:
            remarks.append(f"traced {_times(self.nested_traces)} inside another function")
        if not self.compiles and (traces := self.traces - self.nested_traces):
            remarks.append(f"traced {_times(traces)} and not compiled")
        if self.from_disk:
            remarks.append(f"{self.from_disk:,} read from the persistent cache")
        # Nobody can act on why a library takes the shape of its own function.
        causes = self._main_causes() if self.is_users or self.compiles or self.bodies or not remarks else []
        cause = "; ".join([*causes, *remarks]) or FIRST_IN_BLOCK
        return Compile(name, self.line, self.compiles, self.seconds, cause)

    def _main_causes(self) -> list[str]:
        """The commonest, and one for each argument before a second for any. A first call is news only alone."""
        causes = [cause for cause in self.causes if cause not in (FIRST_CALL, FIRST_IN_BLOCK)] or [*self.causes][:1]
        turns, rank = collections.Counter[str](), {}
        for cause in sorted(causes, key=lambda cause: -self.causes[cause]):
            turns[path := cause.partition(": ")[0]] += 1
            if turns[path] == 1 or len(cause) <= _SHORT_CAUSE:
                rank[cause] = turns[path]
        chosen = set(sorted(rank, key=rank.__getitem__)[:_MAX_CAUSES])
        rest = len(causes) - len(chosen)
        return [cause for cause in causes if cause in chosen] + [f"and {rest:,} more"] * bool(rest)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"

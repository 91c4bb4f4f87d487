"""The table of all rules' findings."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable

from jaxloupe.analysis.lint.arguments import unused_arguments
from jaxloupe.analysis.lint.broadcasts import outer_broadcasts
from jaxloupe.analysis.lint.callbacks import callbacks_in_loops
from jaxloupe.analysis.lint.constants import large_constants
from jaxloupe.analysis.lint.context import Surroundings
from jaxloupe.analysis.lint.donation import missed_donations
from jaxloupe.analysis.lint.flax_layers import layers_without_dtype
from jaxloupe.analysis.lint.keys import reused_keys
from jaxloupe.analysis.lint.loops import unrolled_loops
from jaxloupe.analysis.lint.upcasts import upcasts
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import cells_of
from jaxloupe.core.graph import Region
from jaxloupe.core.grouping import grouped
from jaxloupe.core.table import Table


@dataclasses.dataclass(frozen=True)
class Finding:
    rule: str
    line: str
    message: str


def lint_table(capture: Capture, graph: Region, max_constant_bytes: float) -> Table[Finding]:
    if isinstance(max_constant_bytes, bool) or not isinstance(max_constant_bytes, numbers.Real):
        raise TypeError(f"max_constant_bytes must be a number of bytes, not {max_constant_bytes!r}.")
    cells = cells_of(graph)
    around = Surroundings(cells, capture)
    rules: dict[str, Iterable[tuple[str, str]]] = {
        "unrolled-loop": unrolled_loops(cells, capture.origins.frames),
        "callback-in-loop": callbacks_in_loops(cells),
        "large-constant": large_constants(cells, capture.fixed, max_constant_bytes),
        "upcast": [*_first_on_each_line(layers_without_dtype(cells)), *_first_on_each_line(upcasts(cells))],
        "unused-argument": unused_arguments(cells, capture),
        "missed-donation": missed_donations(cells, capture),
        "outer-broadcast": _first_on_each_line(outer_broadcasts(cells, around)),
        "reused-key": _first_on_each_line(reused_keys(cells, around)),
    }
    return Table(
        Finding, dict.fromkeys(Finding(rule, *found) for rule, findings in rules.items() for found in findings)
    )


def _first_on_each_line(findings: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [own[0] for own in grouped(findings, lambda finding: finding[0]).values()]

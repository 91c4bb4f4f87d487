"""Running all rules, and the table of their findings."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Hashable

from jaxloupe.analysis.lint.arguments import unused_arguments
from jaxloupe.analysis.lint.broadcasts import outer_broadcasts
from jaxloupe.analysis.lint.callbacks import callbacks_in_loops
from jaxloupe.analysis.lint.constants import large_constants
from jaxloupe.analysis.lint.context import Surroundings
from jaxloupe.analysis.lint.donation import missed_donations, unchecked_donation_notes
from jaxloupe.analysis.lint.flax_layers import layers_without_dtype
from jaxloupe.analysis.lint.keys import reused_keys
from jaxloupe.analysis.lint.loops import unrolled_loops
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.analysis.lint.upcasts import upcasts
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import cells_of
from jaxloupe.core.graph import Region
from jaxloupe.core.grouping import grouped
from jaxloupe.core.table import Table


@dataclasses.dataclass(frozen=True)
class Finding:
    """One row of `Program.lint`."""

    rule: str
    line: str
    message: str


def lint_table(capture: Capture, graph: Region, max_constant_bytes: float) -> Table[Finding]:
    if isinstance(max_constant_bytes, bool) or not isinstance(max_constant_bytes, numbers.Real):
        raise TypeError(f"max_constant_bytes must be a number of bytes, not {max_constant_bytes!r}.")
    mistakes = find_mistakes(capture, graph, max_constant_bytes)
    rows = [Finding(mistake.rule, mistake.line, mistake.message()) for mistake in mistakes]
    return Table(Finding, rows, note="\n".join(unchecked_donation_notes(cells_of(graph), capture)))


def find_mistakes(capture: Capture, graph: Region, max_constant_bytes: float) -> list[Mistake]:
    """Runs every rule on the graph of a Jaxpr, and returns one mistake for each row of the table."""
    cells = cells_of(graph)
    surroundings = Surroundings(cells, capture)
    mistakes = itertools.chain(
        unrolled_loops(cells, capture.origins.frames),
        callbacks_in_loops(cells),
        large_constants(cells, capture.fixed, max_constant_bytes),
        layers_without_dtype(cells),
        upcasts(cells),
        unused_arguments(cells, capture),
        missed_donations(cells, capture),
        outer_broadcasts(cells, surroundings),
        reused_keys(cells, surroundings),
    )
    return [_merged(repeats) for repeats in grouped(mistakes, _row_key).values()]


def _row_key(mistake: Mistake) -> Hashable:
    return (type(mistake), mistake.line) if mistake.once_per_line else mistake


def _merged(repeats: list[Mistake]) -> Mistake:
    """Returns the first of the mistakes, with the cells of them all."""
    cells = dict.fromkeys(itertools.chain.from_iterable(mistake.cells for mistake in repeats))
    return dataclasses.replace(repeats[0], cells=tuple(cells))

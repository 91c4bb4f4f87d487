"""What the explorer shows beside a picture. Nothing here lowers, compiles or runs."""

from __future__ import annotations

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from jaxloupe.analysis.cost.nodes import Cost
from jaxloupe.analysis.cost.report import cell_costs
from jaxloupe.analysis.diff.edits import Change
from jaxloupe.analysis.kernels import kernel_table, launched
from jaxloupe.analysis.residuals import saved_arrays
from jaxloupe.analysis.summary.report import summary_table
from jaxloupe.analysis.summary.tree import CallTree
from jaxloupe.analysis.timing.times import Times
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.sources import quoted
from jaxloupe.core.cells import Cell, Cells, cells_of
from jaxloupe.core.graph import Region
from jaxloupe.core.units import bytes_text
from jaxloupe.draw.explorer.answers import Answers, Measure, Outline, OutlineRow, Remark, Unit
from jaxloupe.draw.explorer.data import AS_DRAWN
from jaxloupe.fronts.remarks import edit_remarks, finding_remarks

_SHADES = {None: "", "flops": "FLOPs", "bytes": "bytes", "dtype": "dtype", "ops": "operations"}
_COLUMNS: dict[str, tuple[str, Unit]] = {
    "parameters": ("params", "count"),
    "flops": ("fwd FLOPs", "count"),
    "backward_flops": ("bwd FLOPs", "count"),
    "saved_bytes": ("saved", "bytes"),
    "seconds": ("time", "seconds"),
}
_NUMBERS = re.compile(r"\d+(?:(?:,\.\.,|\.\.|,)\d+)+")
_STACK = re.compile(r"\[0\.\.\d+\]$")


def answers_of(
    graph: Region,
    main: Region,
    capture: Capture | None,
    platform: str,
    *,
    is_compiled: bool = False,
    color: str | None = None,
    edits: Mapping[Cell, Sequence[Change]] | None = None,
    times: Times | None = None,
    measure: Measure | None = None,
) -> Answers:
    """`graph` is the stage that is drawn, `main` the default one, and `measure` a further shading to start with."""
    cells, costs = cells_of(graph), cell_costs(graph, platform)
    main_costs = costs if graph is main else cell_costs(main, platform)
    outline = _outline(cells_of(main), main_costs, capture, times, is_drawn=graph is main)
    answers = Answers(_measures(cells, costs, measure), outline=outline)
    answers.shade = measure.name if measure else _SHADES.get(color, AS_DRAWN)
    if edits is not None:
        answers.lists["Edits"], answers.shade = list(edit_remarks(edits)), "edits"
    # The files that a saved module names are another run's, or another person's.
    if capture:
        answers.lists["Findings"] = finding_remarks(capture, main, cells)
        answers.quote = quoted
    if is_compiled:
        answers.lists["Kernels"] = list(_kernels(graph, platform))
    return answers


def answers_of_values(graph: Region, capture: Capture | None, platform: str, measure: Measure) -> Answers:
    """`Values` keep no capture that holds the tracers of a trace around it."""
    answers = answers_of(graph, graph, capture, platform, measure=measure)
    if capture is None and answers.outline:
        note = "For parameters and lint findings, draw the `Program` that `trace` gives."
        answers.outline, answers.quote = answers.outline._replace(note=note), quoted
    return answers


def _measures(cells: Cells, costs: Mapping[Cell, Cost], extra: Measure | None) -> list[Measure]:
    doubtful = [cell for cell, cost in costs.items() if cost.doubts]
    measures = [
        Measure("FLOPs", "count", {cell: cost.flops for cell, cost in costs.items()}, doubtful),
        Measure("bytes", "bytes", {cell: cost.bytes for cell, cost in costs.items()}, doubtful),
    ]
    saved = Counter[Cell]()
    for array in () if any(cell.node.instruction for cell in cells.top) else saved_arrays(cells) or ():
        saved[array.maker] += array.bytes
    return [*measures, *[Measure("saved bytes", "bytes", saved)] * bool(saved), *filter(None, [extra])]


def _outline(
    cells: Cells, costs: Mapping[Cell, Cost], capture: Capture | None, times: Times | None, *, is_drawn: bool
) -> Outline:
    tree = CallTree(cells)
    summary = summary_table(tree, costs, capture, sys.maxsize, times)
    fields = [name for name in _COLUMNS if getattr(summary[0], name, 0)]
    rows, path, named = [], list[int](), dict[tuple[int, str], int]()
    for number, row in enumerate(summary):
        path[row.depth :] = [number]
        parent = path[-2] if row.depth else -1
        name, about = (
            row.name + f" ×{row.repeats}" * (row.repeats > 1),
            " → ".join(filter(None, [row.kind, row.output])),
        )
        rows.append(OutlineRow(parent, name, about, [getattr(row, field) for field in fields]))
        for member in (*_members(row.name), *_members(_STACK.sub("", row.name))):
            named.setdefault((parent, member), number)

    row_of_branch = {tree.root: 0}
    for branch in tree.root.walk():
        outer = row_of_branch[branch]
        for name, child in branch.children.items():
            relative = name.removeprefix(branch.name).lstrip(".")
            row_of_branch[child] = named.get((outer, name), named.get((outer, relative), outer))
    nearest = functools.cache(tree.nearest_branch)

    def row_of(cell: Cell) -> int:
        if not cell.count:
            return -1
        return row_of_branch.get(tree.branch_of(cell) if is_drawn else nearest(cell.origin), 0)

    return Outline([_COLUMNS[name] for name in fields], rows, row_of, summary._note)


def _members(name: str) -> list[str]:
    """The layers that a row stands for: `blocks[0..1]` is `blocks[0]` and `blocks[1]`."""
    if not (found := _NUMBERS.search(name)):
        return [name]
    if ",..," in found[0]:
        first, second, last = map(int, re.findall(r"\d+", found[0]))
        numbers = list(range(first, last + 1, second - first))
    else:
        runs = (run.split("..") for run in found[0].split(","))
        numbers = [number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]
    return [name, *(f"{name[: found.start()]}{number}{name[found.end() :]}" for number in numbers)]


def _kernels(graph: Region, platform: str) -> Iterator[Remark]:
    cells: dict[str, list[Cell]] = {}
    for cell in launched(cells_of(graph).top):
        fused = cell.bodies[0] if cell.node.op == "fusion" and cell.bodies else []
        cells.setdefault(cell.node.instruction, []).extend([cell, *fused])
    for kernel in kernel_table(graph, platform):
        text = f"{', '.join(kernel.ops)} · {bytes_text(kernel.bytes)}"
        yield Remark(kernel.name, ", ".join(kernel.lines), text, cells[kernel.name])

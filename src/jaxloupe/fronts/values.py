"""`Values`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxloupe.analysis.values import statistics
from jaxloupe.analysis.values.keeping import Kept
from jaxloupe.analysis.values.rows import Measured, ValueRow, dtype_name, measurements, own_dtype, value_table
from jaxloupe.analysis.values.taps import Tap
from jaxloupe.analysis.values.watcher import Readings, unpacked
from jaxloupe.capture.capture import Capture
from jaxloupe.core.cells import Address, Cell, cells_of
from jaxloupe.core.graph import Region
from jaxloupe.core.grouping import grouped
from jaxloupe.core.table import Table
from jaxloupe.draw.explorer.answers import Measure
from jaxloupe.draw.folding.fit import Folder
from jaxloupe.draw.folding.focus import focus_name, is_named
from jaxloupe.draw.page import DEFAULT_BUDGET, checked_budget, fitted_page
from jaxloupe.draw.picture import Picture
from jaxloupe.draw.ranges import Range, range_plot
from jaxloupe.fronts.colors import ByRms
from jaxloupe.fronts.panels import answers_of_values

_MAX_PLOTTED = 600


@dataclasses.dataclass(frozen=True, repr=False)
class Wiring:
    """What the arrays of a `Values` mean. It is the same for every step of a run."""

    taps: tuple[Tap, ...]
    kept: tuple[Kept, ...]
    notes: tuple[str, ...]
    graph: Callable[[], Region] = dataclasses.field(compare=False)
    makers: Mapping[int, Address] = dataclasses.field(compare=False)
    """For each marker's place, the operation in `graph` that stands for it."""
    capture: Capture | None = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return f"<the {len(self.taps):,} probes of a program>"


@jax.tree_util.register_pytree_node_class
class Values:
    """What `probe` saw in one call. It is a pytree, so it can leave a `jit`, and `tree_stack` joins many.

    In a notebook it shows as a plot of each row's range against the limits of its dtype.
    """

    def __init__(self, wiring: Wiring, seen: Readings) -> None:
        self._wiring, self._seen = wiring, seen

    def tree_flatten(self) -> tuple[Sequence[Any], Wiring]:
        return self._seen, self._wiring

    @classmethod
    def tree_unflatten(cls, wiring: Wiring, children: Sequence[Any]) -> Values:
        return cls(wiring, Readings(*children))

    @functools.cached_property
    def _measured(self) -> list[Measured]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self._seen.vectors.values()):
            raise TypeError(
                "These Values are being traced. Return them from the jitted function, and read them outside."
            )
        return measurements(self._wiring.taps, unpacked(jax.device_get(self._seen.vectors)))

    def table(self, dtype: Any = None) -> Table[ValueRow]:
        """One row for each array, in the order of execution. The printed table marks the first that looks unhealthy.

        Rows have a `name`, whether they are of the gradient (`backward`), the `iterations` of the loops around them,
        a `type`, the `min`, `max` and `rms` of their finite elements, and the number that are `nonfinite`. The steps
        of a stacked `Values` count as the outermost loop.

        Args:
            dtype: Such as `"float16"` or `"float8_e4m3fn"`. Rows then have the shares of their elements that would
                become zero (`underflow`) and exceed the largest number (`overflow`) in that type, and otherwise None.
        """
        return value_table(self._measured, None if dtype is None else dtype_name(dtype), self._wiring.notes)

    def __getitem__(self, name: str | Callable[..., Any]) -> Any:
        """The output of a layer that `keep=` named.

        A scan, a `vmap` or the devices of a `shard_map` around it each add a leading axis. A layer that is called
        several times gives a list, and a name that fits several layers gives a dict by their paths. If a `cond`
        skipped it in some trips or steps, those are masked.
        """
        wanted = focus_name(name) or ""
        exact = [kept for kept in self._wiring.kept if kept.name == wanted]
        fitting = exact or [kept for kept in self._wiring.kept if any(is_named(s, wanted) for s in kept.steps)]
        if not (found := grouped(fitting, lambda kept: kept.name)):
            close = difflib.get_close_matches(wanted, list({kept.name: 0 for kept in self._wiring.kept}), cutoff=0.55)
            advice = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise KeyError(f"{wanted!r} was not kept.{advice} To keep a layer, name it in `probe(fun, keep=...)`.")
        taken = {
            path: [own.filled(self._seen.arrays, self._seen.ran) for own in calls if own.has_run(self._seen.ran)]
            for path, calls in found.items()
        }
        outputs = {path: calls[0] if len(calls) == 1 else calls for path, calls in taken.items() if calls}
        if not outputs:
            raise KeyError(f"{wanted!r} is in a branch that this call did not take.")
        return outputs if len(found) > 1 else outputs.popitem()[1]

    def draw(self, *, max_nodes: int = DEFAULT_BUDGET, focus: str | Callable[..., Any] | None = None) -> Picture:
        """The picture of `Program.draw`, with each box shaded by the largest RMS of the table in it.

        In the backward pass that is the RMS of the gradient that comes in.
        """
        budget, cells = checked_budget(max_nodes), cells_of(self._wiring.graph())
        by_address, sizes = {cell.address: cell for cell in cells.all if cell.count}, dict[Cell, float]()
        for taps, _, vector in self._measured:
            size = math.inf if vector[statistics.NONFINITE] else vector[statistics.RMS]
            for cell in filter(None, (by_address.get(self._wiring.makers[tap.place]) for tap in taps)):
                sizes[cell] = max(sizes.get(cell, 0), size)
        folder = Folder(cells, focus_name(focus), ByRms(sizes))
        measure = Measure("RMS", "rms", {cell: float(size) for cell, size in sizes.items()})
        graph, capture = self._wiring.graph(), self._wiring.capture
        answers = functools.partial(answers_of_values, graph, capture, jax.default_backend(), measure)
        return Picture(fitted_page(folder, budget), folder.title, answers)

    def _plot(self) -> str:
        """The steps of a stack are taken together, and so are the trips of loops if there are too many rows."""
        has_room, rows = len(self._measured) <= _MAX_PLOTTED, dict[object, list[Measured]]()
        for measured in self._measured:
            trips = measured.iterations[len(measured.iterations) - len(measured.taps[0].loops) :]
            rows.setdefault((measured.taps[0], trips if has_room else ()), []).append(measured)
        ranges = []
        for (tap, trips), found in list(rows.items())[:_MAX_PLOTTED]:  # type: ignore[misc]
            vector = statistics.merged(np.stack([measured.vector for measured in found]), 0, np)
            largest = max(0, -vector[statistics.MIN], -vector[statistics.NEGATED_MAX])
            label = tap.name + "".join(f" [{trip}]" for trip in trips if trip is not None)  # type: ignore[has-type]
            extent = vector[statistics.SMALLEST], vector[statistics.RMS], largest
            ranges.append(Range(label, tap.backward, *extent, round(vector[statistics.NONFINITE])))  # type: ignore[has-type]
        dtypes = dict.fromkeys(filter(None, ["float16", *map(own_dtype, self._wiring.taps)]))
        return range_plot(ranges, {name: statistics.limits(name) for name in dtypes})

    def _repr_html_(self) -> str:
        notes = self.table()._note.split("\n")
        if len({measured.taps[0] for measured in self._measured}) > _MAX_PLOTTED:
            notes.append(f"The plot has the first {_MAX_PLOTTED} arrays. `table()` has all.")
        said = "".join(f"<p>{html.escape(note)}</p>" for note in notes if note)
        return f'<div class="tex2jax_ignore mathjax_ignore">{said}{self._plot() if self._measured else ""}</div>'

    def __repr__(self) -> str:
        is_concrete = all(
            isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
            for leaf in self._seen.vectors.values()
        )
        return repr(self.table()) if is_concrete else f"Values({self._wiring!r})"

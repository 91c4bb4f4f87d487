"""Where the values of two runs part."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxloupe._compat.arrays import without_keys
from jaxloupe.analysis.values.rows import Iterations, pass_and_trips, trips_of
from jaxloupe.analysis.values.taps import Tap, Taps
from jaxloupe.analysis.values.watcher import Readings
from jaxloupe.core.cells import callers_of
from jaxloupe.core.columns import Look, TableColumn
from jaxloupe.core.table import Table
from jaxloupe.core.units import first_few, number_text

_JUMP = 30
_ROUNDING = 1e-7
_MAX_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Deviation:
    name: str
    backward: bool
    iterations: Iterations
    error: float
    largest: float

    _look: ClassVar = Look(
        [
            TableColumn("name"),
            TableColumn("pass", read=pass_and_trips),
            TableColumn("error", number_text),
            TableColumn("largest", number_text),
        ]
    )


class Output(NamedTuple):
    """What one call of a layer, or one run of a line, gave in one trip."""

    tap: Tap
    iterations: Iterations
    arrays: list[Any]
    is_per_device: bool


def outputs_in(found: Sequence[Tap], taps: Taps, seen: Readings) -> list[Output]:
    """In the order of execution."""
    visits: dict[object, tuple[object, Output]] = {}
    for tap in found:
        array, ran = np.asarray(without_keys(seen.arrays[tap.place])), np.asarray(seen.ran.get(tap.place, True))
        kinds = [caller.node.op for caller in callers_of(taps.cells.all[tap.place])][::-1]
        if "shard_map" in kinds:  # The devices' axes go after those of the scans inside.
            outer, inner = (
                kinds[: kinds.index("shard_map")].count("scan"),
                kinds[kinds.index("shard_map") :].count("scan"),
            )
            devices = array.ndim - len(tap.type.shape) - outer - inner
            array = np.moveaxis(array, range(outer + devices, outer + devices + inner), range(outer, outer + inner))
            ran = np.asarray(ran.any())
        for index in np.ndindex(tap.shape):
            if ran[index[: ran.ndim]]:
                key, trips = trips_of(tap, index)
                output = Output(tap, trips, [], "shard_map" in kinds)
                visits.setdefault((tap.visit, trips), (key, output))[1].arrays.append(array[index])
    return [output for _, output in sorted(visits.values(), key=lambda pair: pair[0])]  # type: ignore[arg-type, return-value]


def _own_name(tap: Tap) -> str:
    return re.sub(r"\[\d+\]|_\d+$", "", tap.name).rpartition(".")[2]


_KEYS: list[Callable[[Tap], Hashable]] = [
    lambda tap: tap.name,
    # A scan has one name for the layers that a Python loop numbers. A stack made on the spot has its class's.
    lambda tap: re.sub(r"\[\d+\]|_\d+\b", "", tap.name),
    lambda tap: tap.classes and (tap.classes[-2:], _own_name(tap)),
    lambda tap: tap.classes[-1:],
]


def paired(ours: Sequence[Output], theirs: Sequence[Output]) -> list[tuple[Output, Output]]:
    """Outputs are partners if they have one name and run equally often, in the order that they do."""
    partners: dict[int, int] = {}
    for key in _KEYS:
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        for side, (outputs, taken) in enumerate([(ours, set(partners)), (theirs, set(partners.values()))]):
            for number, output in enumerate(outputs):
                if number not in taken and (own := key(output.tap)):
                    groups.setdefault((own, output.tap.backward), ([], []))[side].append(number)
        for left, right in groups.values():
            partners.update(zip(left, right, strict=True) if len(left) == len(right) else ())
    return [(ours[number], theirs[partners[number]]) for number in sorted(partners)]


def deviation(ours: Sequence[Any], theirs: Sequence[Any], is_per_device: bool = False) -> tuple[float, float] | None:
    """The relative error and the largest difference. None if the shapes do not correspond."""
    parts = [min(_differences(a, b, is_per_device), default=None) for a, b in zip(ours, theirs, strict=False)]
    found = [part for part in parts if part is not None]
    if len(ours) != len(theirs) or len(found) < len(parts):
        return None
    difference, size = (math.hypot(*(part[i] for part in found)) for i in (0, 1))
    return difference / size if size else math.inf if difference else 0.0, max((part[2] for part in found), default=0.0)


def _differences(a: Any, b: Any, is_per_device: bool) -> Iterator[tuple[float, float, float]]:
    a, b = (np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64) for x in map(without_keys, (a, b)))
    if a.shape == b.shape:
        yield _difference(a, b)
    elif is_per_device:
        yield from (_difference(own, b) for own in _wholes(a, b.shape))
        yield from (_difference(a, own) for own in _wholes(b, a.shape))


def _wholes(shards: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Nothing says how the devices' parts of a value inside `shard_map` make a whole, so each way is tried."""
    if shards.shape[shards.ndim - len(shape) :] == shape:  # Each device may have a copy.
        yield shards
    if shards.ndim > len(shape):
        for axis in range(shards.ndim - len(shape)):
            parts = np.moveaxis(shards, axis, 0)
            joined = (np.concatenate(parts, own) for own in range(parts.ndim - 1 - len(shape), parts.ndim - 1))
            for whole in (*joined, parts.sum(0)):
                yield from _wholes(whole, shape)


def _difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The norms of the difference and of `a`, and the largest difference. Equal infinities and NaNs are no error."""
    a, b = np.broadcast_arrays(a, b)
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
        return math.inf, 1.0, math.inf
    gaps, sizes = np.abs(a[is_finite] - b[is_finite]), np.abs(a[is_finite])
    return _norm(gaps), _norm(sizes), float(gaps.max(initial=0))


def _norm(sizes: np.ndarray) -> float:
    largest = float(sizes.max(initial=0))
    return largest * float(np.linalg.norm(sizes / largest)) if largest else 0.0


def result_deviation(ours: Any, theirs: Any) -> tuple[float, float] | None:
    """The worst of their arrays."""
    kinds = jax.Array, np.ndarray, np.generic, numbers.Number
    a, b = ({keys: x for keys, x in jax.tree.leaves_with_path(tree) if isinstance(x, kinds)} for tree in (ours, theirs))
    if list(map(jax.tree_util.keystr, a)) != list(map(jax.tree_util.keystr, b)):
        return None
    each = [deviation([x], [y]) for x, y in zip(a.values(), b.values(), strict=True)]
    found = [own for own in each if own is not None]
    errors, gaps = zip((0.0, 0.0), *found, strict=True)
    return (max(errors), max(gaps)) if len(found) == len(each) else None


def deviation_table(
    outputs: tuple[Sequence[Output], Sequence[Output]], results: Mapping[str, Any], notes: Sequence[str]
) -> Table[Deviation]:
    """`results` has the deviation of the `"probed"` results and of the `"plain"` ones, and of any `"state"`."""
    rows, compared = [], set[int]()
    for ours, theirs in paired(*outputs):
        if found := deviation(ours.arrays, theirs.arrays, ours.is_per_device or theirs.is_per_device):
            rows.append(Deviation(ours.tap.name, ours.tap.backward, ours.iterations, *found))
            compared |= {id(ours), id(theirs)}
    probed, plain = results["probed"], results["plain"]
    rows += [Deviation("(state)", False, (), *results["state"])] if "state" in results else []
    rows += [Deviation("(result)", False, (), *plain)] if plain else []
    jumps = list(_jumps(rows))
    said = [_verdict(rows, jumps)]
    if jumps and plain and max(plain[0], results.get("state", (0,))[0]) < jumps[0].error / _JUMP:
        said.append("That does not reach the result. The two may only hold their values in another order or scale.")
    if plain is None:
        said.append("The results differ in structure or shape, and are not compared.")
    elif probed is not None and plain[0] > 4 * probed[0]:
        amount = f"by {number_text(probed[0])}" if probed[0] else "not at all"
        said.append(
            f"The difference has {'shrunk' if probed[0] else 'vanished'} under watching: the plain results differ by"
            f" {number_text(plain[0])}, and the watched ones {amount}. It comes from how XLA fuses operations, which"
            " keeping each layer's output changes, so the rows above do not show where."
        )
    elif probed is not None and probed[0] > 4 * max(plain[0], _ROUNDING):
        said.append(f"Watching has changed XLA's fusions: the watched results differ by {number_text(probed[0])}.")
    if left := list(dict.fromkeys(o.tap.name for own in outputs for o in own if id(o) not in compared)):
        said.append(f"Not compared, for want of a partner of the same shape: {first_few(left, _MAX_NAMED)}.")
    table = Table(Deviation, rows, note="\n".join([*said, *notes]))
    table._marked = jumps[0] if jumps else None
    return table


def _jumps(rows: Sequence[Deviation]) -> Iterator[Deviation]:
    level = _ROUNDING
    for row in rows:
        if row.error > _JUMP * level:
            yield row
        level = max(level, row.error)


def _verdict(rows: Sequence[Deviation], jumps: Sequence[Deviation]) -> str:
    def where(row: Deviation) -> str:
        return f"at {row.name}, {pass_and_trips(row)}, to {number_text(row.error)}"

    if jumps:
        return f"The error first jumps {where(jumps[0])}." + (
            f" It jumps again {where(jumps[1])}." if jumps[1:] else ""
        )
    if first := next((row for row in rows if row.error), None):
        worst = number_text(max(row.error for row in rows))
        return f"The error never jumps. It first rises {where(first)}, and reaches {worst}."
    return "All that was compared is equal." if rows else "The two have nothing to compare."

"""Numbers and lists as people say them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence


def _scaled(number: float, units: Sequence[str]) -> str:
    value = float(f"{number:.3g}")
    for unit in units[:-1]:
        if abs(value) < 1000:
            return f"{value:g} {unit}".rstrip()
        value /= 1000
    return f"{value:g} {units[-1]}"


def count_text(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T", "P", "E"))


def bytes_text(count: float) -> str:
    return "1 byte" if count == 1 else _scaled(count, ("bytes", "kB", "MB", "GB", "TB"))


def seconds_text(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s")) if seconds else "0"


def share_text(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def number_text(number: float) -> str:
    return f"{number:.3g}"


def first_few(names: Iterable[str], limit: int) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def runs_text(numbers: Iterable[int]) -> str:
    """`0..3,5`, of sorted numbers."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

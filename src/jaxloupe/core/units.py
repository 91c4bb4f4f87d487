"""Formatting amounts and lists for people. Amounts have three digits, and decimal prefixes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def _scaled(number: float, units: Sequence[str]) -> str:
    value = float(f"{number:.3g}")  # Rounded first, so that 999,999 is "1 M" and not "1000 k".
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
    """Lists up to `limit` names, and counts the rest: `a, b and 3 more`."""
    names = list(names)
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit:,} more" if len(names) > limit else listed

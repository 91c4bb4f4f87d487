"""A plot of the magnitudes in each of many arrays, against the limits of dtypes."""

from __future__ import annotations

import dataclasses
import html
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxloupe.core.text import printable

# Sizes are in pixels.
_ROW_HEIGHT = 15
_CHARACTER_WIDTH = 6.3
_PANEL_WIDTH = 330
_PANEL_GAP = 46
_TOP = 52
_MAX_LABEL = 44
_MAX_TICKS = 7
_MAX_LIMIT_DISTANCE = 1e8

_FORWARD_COLOR, _BACKWARD_COLOR, _WARNING_COLOR = "#2b8cc8", "#e07b28", "#d62f2f"
_STYLE = 'font-family="Arial,Helvetica,sans-serif" style="max-width:100%;height:auto"'
_KEY = "A bar spans the magnitudes that are not zero. The dot is the RMS, and × marks a NaN or an infinity."


class Range(NamedTuple):
    label: str
    backward: bool
    smallest: float
    rms: float
    largest: float
    nonfinite: int


@dataclasses.dataclass(frozen=True)
class _Panel:
    """The plot of one pass, with a logarithmic axis between two powers of ten."""

    backward: bool
    left: float
    bottom: float
    low_power: int
    high_power: int

    @property
    def color(self) -> str:
        return _BACKWARD_COLOR if self.backward else _FORWARD_COLOR

    def x(self, magnitude: float) -> float:
        power = math.log10(max(magnitude, 10.0**self.low_power))
        return self.left + _PANEL_WIDTH * (power - self.low_power) / (self.high_power - self.low_power)


def range_plot(ranges: Sequence[Range], limits: Mapping[str, tuple[float, float]]) -> str:
    """Returns an SVG with a row for each label and a panel for each pass. Its text has the colour of the page's."""
    rows = _rows(ranges)
    magnitudes = [end for entry in ranges if entry.largest > 0 for end in (entry.smallest, entry.largest)] or [1.0]
    near_limits = _near_limits(limits, min(magnitudes), max(magnitudes))
    extent = [*magnitudes, *(limit for _, limit in near_limits)]
    low_power = math.floor(math.log10(min(extent)) - 0.3)
    high_power = math.ceil(math.log10(max(extent)) + 0.3)

    labels = [_shortened(label) for label, _ in rows]
    left = max(map(len, labels), default=0) * _CHARACTER_WIDTH + 12
    bottom = _TOP + _ROW_HEIGHT * len(rows)
    parts = [_text(left - 8, _TOP + _ROW_HEIGHT * (number + 0.75), label, "end") for number, label in enumerate(labels)]
    passes = sorted({entry.backward for entry in ranges})
    for position, backward in enumerate(passes):
        panel = _Panel(backward, left + position * (_PANEL_WIDTH + _PANEL_GAP), bottom, low_power, high_power)
        parts += _axes(panel, near_limits)
        for number, row in enumerate(rows.values()):
            if backward in row:
                parts.append(_bar(row[backward], panel, _TOP + _ROW_HEIGHT * (number + 0.5)))
    parts.append(_text(left, bottom + 32, _KEY, "start"))

    width = left + max(len(passes) * (_PANEL_WIDTH + _PANEL_GAP), len(_KEY) * 5.2)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" viewBox="0 0 {width:.0f} {bottom + 40}" {_STYLE}>'
        f"{''.join(parts)}</svg>"
    )


def _rows(ranges: Sequence[Range]) -> dict[tuple[str, int], dict[bool, Range]]:
    """Pairs each output with its gradient, by its label and which call of that label it is."""
    forward = [entry for entry in ranges if not entry.backward]
    backward = [entry for entry in reversed(ranges) if entry.backward]
    rows: dict[tuple[str, int], dict[bool, Range]] = {}
    calls: Counter[tuple[str, bool]] = Counter()
    for entry in (*forward, *backward):
        calls[entry.label, entry.backward] += 1
        rows.setdefault((entry.label, calls[entry.label, entry.backward]), {})[entry.backward] = entry
    return rows


def _near_limits(limits: Mapping[str, tuple[float, float]], smallest: float, largest: float) -> list[tuple[str, float]]:
    """Returns the dtypes' limits that are near the data. Those of a wide type would squeeze the bars."""
    near = []
    for dtype, pair in limits.items():
        for limit in pair:
            if smallest / _MAX_LIMIT_DISTANCE < limit < largest * _MAX_LIMIT_DISTANCE:
                near.append((dtype, limit))
    return near


def _axes(panel: _Panel, limits: list[tuple[str, float]]) -> list[str]:
    title = "gradients" if panel.backward else "outputs"
    parts = [_text(panel.left + _PANEL_WIDTH / 2, 13, title, "middle", panel.color, 13)]
    step = math.ceil((panel.high_power - panel.low_power) / _MAX_TICKS)
    for power in range(math.ceil(panel.low_power / step) * step, panel.high_power + 1, step):
        x, tick = panel.x(10.0**power), f"1e{power}" if power else "1"
        parts.append(_line(x, _TOP, panel.bottom, 'opacity=".15"'))
        parts += [_text(x, _TOP - 5, tick, "middle"), _text(x, panel.bottom + 13, tick, "middle")]
    for dtype, limit in limits:
        parts.append(_line(panel.x(limit), _TOP, panel.bottom, f'color="{_WARNING_COLOR}" stroke-dasharray="4 3"'))
        parts.append(_text(panel.x(limit), _TOP - 19, dtype, "middle", _WARNING_COLOR))
    return parts


def _bar(entry: Range, panel: _Panel, y: float) -> str:
    color, parts = panel.color, []
    if entry.largest > 0:
        start = panel.x(entry.smallest)
        width = max(panel.x(entry.largest) - start, 1)
        parts.append(f'<rect x="{start:.1f}" y="{y - 3}" width="{width:.1f}" height="6" fill="{color}" opacity=".45"/>')
        parts.append(f'<circle cx="{panel.x(entry.rms):.1f}" cy="{y}" r="3.2" fill="{color}"/>')
    elif not entry.nonfinite:
        parts.append(_text(panel.left + 2, y + 4, "all zero", "start", color))
    if entry.nonfinite:
        parts.append(_text(panel.left + _PANEL_WIDTH + 3, y + 5, "×", "start", _WARNING_COLOR, 15))
    span = f"{entry.smallest:.3g} to {entry.largest:.3g}"
    tooltip = f"{entry.label}: {span}, RMS {entry.rms:.3g}, {entry.nonfinite:,} not finite"
    return f"<g><title>{html.escape(printable(tooltip))}</title>{''.join(parts)}</g>"


def _shortened(label: str) -> str:
    return label if len(label) <= _MAX_LABEL else "…" + label[1 - _MAX_LABEL :]


def _line(x: float, top: float, bottom: float, style: str) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="currentColor" {style}/>'


def _text(x: float, y: float, text: str, anchor: str, color: str = "currentColor", size: int = 11) -> str:
    words = html.escape(printable(text))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}" font-size="{size}">{words}</text>'

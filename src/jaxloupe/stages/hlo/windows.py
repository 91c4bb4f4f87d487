"""The windows and axes of an HLO convolution or pooling, as a Jaxpr's parameters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from jaxloupe.stages.hlo.text import numbers


def _window(attributes: Mapping[str, str]) -> dict[str, str]:
    """Parses an attribute such as `window={size=3x3 stride=2x2 pad=1_1x1_1}`."""
    return dict(re.findall(r"(\w+)=([^ }]+)", attributes.get("window", "")))


def window_lengths(attributes: Mapping[str, str]) -> list[int]:
    return numbers(_window(attributes).get("size", ""))


def convolution_params(attributes: Mapping[str, str]) -> dict[str, Any]:
    window = _window(attributes)
    rank = len(window_lengths(attributes))
    lhs, rhs, result = re.split("_|->", attributes["dim_labels"])  # As in `b01f_01io->b01f`.
    padding = window.get("pad", "x".join(["0"] * rank))

    def factors(key: str) -> list[int]:
        return numbers(window.get(key, "")) or [1] * rank

    return {
        "dimension_numbers": [_axes(lhs, "bf", rank), _axes(rhs, "oi", rank), _axes(result, "bf", rank)],
        "padding": [numbers(pair) for pair in padding.split("x")],
        "window_strides": factors("stride"),
        "lhs_dilation": factors("lhs_dilate"),
        "rhs_dilation": factors("rhs_dilate"),
    }


def _axes(layout: str, letters: str, rank: int) -> list[int]:
    """Returns the positions in `layout` of the two lettered axes, and then of the numbered spatial ones."""
    labels = [*letters, *map(str, range(rank))]
    return [layout.index(label) for label in labels]

"""Dividing the clock among kernels that run at once."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float


def clock_shares(starts: Float[np.ndarray, " n"], ends: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns each span's time, with every moment divided equally among the spans that cover it.

    So the results add up to the length of the spans' union.
    """
    moments, positions = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    first, last = np.split(positions, 2)
    running = np.cumsum(np.bincount(first, minlength=len(moments)) - np.bincount(last, minlength=len(moments)))
    # The time that a span would have got by each moment, had it run from the beginning.
    cumulative = np.concatenate([[0], np.cumsum(np.diff(moments) / np.maximum(running[:-1], 1))])
    return cumulative[last] - cumulative[first]

"""What is recorded of an array: one short vector, which is made on the device and can be merged with another.

A vector has two forms. `statistics_of` gives it encoded as integers, which is quick to compute and to compile.
`decoded` turns that into floats, with the fields that are numbered below.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

DTYPES = (
    "float16",
    "bfloat16",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float32",
    "float64",
)
"""The types for which the elements that would underflow and overflow are counted."""

# The fields before RMS merge by their minimum, and those after it by their sum.
MIN = 0
NEGATED_MAX = 1
SMALLEST = 2
"""The least magnitude that is not zero."""
FIRST_BAD_TRIP = 3
"""In a loop that is summed up, the first trip with a NaN or an infinity, counted in the order of execution."""
RMS = 4
FINITE = 5
"""The number of finite elements. The extremes and the RMS are of these alone."""
NONFINITE = 6
COUNTS = 7
"""From here on come the numbers of elements that are beyond each underflow limit, and then each overflow limit."""


def limits(dtype: str) -> tuple[float, float]:
    """Returns the largest magnitude that rounds to zero in this type, and the largest that does not overflow."""
    info = jnp.finfo(jnp.dtype(dtype))
    largest = float(info.max)
    if dtype == "float64":
        return 0.0, largest
    halfway = largest + 2.0 ** (np.floor(np.log2(largest)) - info.nmant - 1)
    # A tie rounds to the even side, which in most types is past the largest number.
    is_even = round(largest / (halfway - largest)) % 4 == 0
    return float(info.smallest_subnormal) / 2, halfway if is_even else float(np.nextafter(halfway, 0))


_UNDERFLOW_LIMITS = sorted({limits(dtype)[0] for dtype in DTYPES})
_OVERFLOW_LIMITS = sorted({limits(dtype)[1] for dtype in DTYPES})
_FIELD_COUNT = COUNTS + len(_UNDERFLOW_LIMITS) + len(_OVERFLOW_LIMITS)
_INT_OF_FLOAT: dict[Any, Any] = {np.float32: np.int32, np.float64: np.int64}
_MAX_BATCH_BYTES, _MAX_BATCH_SIZE = 2**21, 32
_LONGEST_SUM, _CHUNK_SIZE = 2**17, 2**12
"""A longer array is summed in chunks, since rounding errors grow along one running sum."""


def count_fields(dtype: str) -> tuple[int, int]:
    """Returns the fields that count the elements which would underflow and overflow in this type."""
    lower, upper = limits(dtype)
    return COUNTS + _UNDERFLOW_LIMITS.index(lower), COUNTS + len(_UNDERFLOW_LIMITS) + _OVERFLOW_LIMITS.index(upper)


def empty(shape: tuple[int, ...] = ()) -> Float[Array, "... fields"]:
    """Returns the decoded vectors of arrays without elements. Merging with one changes nothing."""
    vector = np.where(np.arange(_FIELD_COUNT) < RMS, np.inf, 0)
    return jnp.broadcast_to(jnp.asarray(vector, _widest_float()), (*shape, _FIELD_COUNT))


def _widest_float() -> Any:
    return jax.dtypes.canonicalize_dtype(np.float64)


def _bits_of(limit: float, float_type: Any) -> int:
    """Returns the bits of the largest number that is at most `limit`. Magnitudes are ordered as their bits are."""
    nearest = float_type(min(limit, float(np.finfo(float_type).max)))
    bits = int(nearest.view(_INT_OF_FLOAT[float_type]))
    return bits - 1 if float(nearest) > limit else bits


@functools.cache
def _thresholds(float_type: Any) -> list[int]:
    """Returns the bits of all the limits. The first is zero, and the last is the largest finite number."""
    return sorted({_bits_of(limit, float_type) for limit in (*_UNDERFLOW_LIMITS, *_OVERFLOW_LIMITS)})


def batch_key(array: Any) -> Hashable:
    """Returns a key that is equal for arrays which can be measured together."""
    aval = jax.typeof(array)
    return aval if aval.sharding.mesh.axis_names else (aval.size, aval.dtype)


def batch_size(array: Any, may_be_sharded: bool) -> int:
    """Returns how many such arrays to measure together. That compiles faster, but keeps them alive for longer."""
    aval = jax.typeof(array)
    if may_be_sharded or not aval.ndim:
        return 1
    return min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_BYTES // max(1, 4 * aval.size)))


def statistics_of_each(arrays: Sequence[Any], may_be_sharded: bool) -> Sequence[Any]:
    if len(arrays) == 1:
        return [statistics_of(arrays[0], may_be_sharded)]
    rows = [lax.reshape(array, (1, array.size)) for array in lax.stop_gradient(list(arrays))]
    # The barrier keeps XLA from fusing the reshapes in, which is slow to compile.
    return jnp.unstack(_statistics_of_rows(lax.concatenate(lax.optimization_barrier(rows), 0)))


@functools.partial(jax.jit, static_argnames="may_be_sharded")
def statistics_of(array: Shaped[Array, "..."], may_be_sharded: bool = False) -> Shaped[Array, " fields"]:
    """Returns the vector of an array, most often encoded. A complex number counts as its magnitude.

    The encoded form has the three minima, the number of elements up to each of the `_thresholds`, the number of all
    elements, and the bits of a scaled sum of squares.
    """
    if not array.size:
        return empty()
    if array.size >= 2**31 and array.ndim > 1:  # The counts have 32 bits.
        return merged(decoded(jax.vmap(lambda row: statistics_of(row, may_be_sharded))(array)))
    array = lax.stop_gradient(array)
    if jnp.iscomplexobj(array):
        array = jnp.abs(array)
    float_type = np.float64 if array.dtype.itemsize == 8 else np.float32
    int_type, size = _INT_OF_FLOAT[float_type], array.size
    array = (array if may_be_sharded else array.ravel()).astype(float_type)
    is_chunked = size > _LONGEST_SUM and not may_be_sharded
    if is_chunked:
        array = jnp.pad(array, (0, -size % _CHUNK_SIZE), constant_values=np.nan).reshape(-1, _CHUNK_SIZE)

    # On a CPU, the minimum of integers is found several times as fast as that of floats.
    bits, infinity = lax.bitcast_convert_type(array, int_type), float_type(np.inf).view(int_type)
    magnitude = bits & np.iinfo(int_type).max
    is_finite, signed = magnitude < infinity, jnp.where(bits < 0, -magnitude, magnitude)
    nonzero_magnitude = jnp.where(bits << 1, magnitude, infinity)
    candidates = [jnp.where(is_finite, values, infinity) for values in (signed, -signed, nonzero_magnitude)]
    # XLA would gather each operand of a joint reduction, so a sharded array gets separate ones.
    minima = list(map(jnp.min, candidates)) if may_be_sharded else _reduce_jointly(candidates, lax.min, infinity)

    scale = lax.bitcast_convert_type(_scale_bits(minima[MIN], minima[NEGATED_MAX], float_type, jnp), float_type)
    squares = jnp.where(is_finite, array * scale, 0) ** 2
    thresholds = np.array(_thresholds(float_type), int_type)
    if may_be_sharded:
        sum_of_squares = squares.sum()
        counts = [jnp.sum(magnitude[..., None] <= thresholds, range(array.ndim), np.int32)]
    else:
        sums: Sequence[Any] = [squares, *((magnitude <= threshold).astype(np.int32) for threshold in thresholds)]
        if is_chunked:
            sums = _reduce_jointly(sums, lax.add, 0, first_axis=1)
        sum_of_squares, *counts = _reduce_jointly(sums, lax.add, 0)
    return jnp.hstack([*minima, *counts, size, lax.bitcast_convert_type(sum_of_squares, int_type)], dtype=int_type)


_statistics_of_rows = jax.jit(jax.vmap(statistics_of))


def _scale_bits(min_bits: Any, negated_max_bits: Any, float_type: Any, xp: Any) -> Any:
    """Returns the bits of a power of two that brings the largest element near 1, so that its square stays in range."""
    info = np.finfo(float_type)
    exponent = -xp.minimum(min_bits, negated_max_bits) >> info.nmant
    twice_the_bias = 2 * info.maxexp - 2
    return (twice_the_bias - xp.clip(exponent, 1, twice_the_bias - 1)) << info.nmant


def _reduce_jointly(arrays: Sequence[Any], combine: Any, initial: Any, first_axis: int = 0) -> Sequence[Any]:
    """Reduces several arrays in one pass. XLA vectorizes that on a CPU if at most one of them is of floats."""
    initials = [array.dtype.type(initial) for array in arrays]
    axes = tuple(range(first_axis, arrays[0].ndim))
    return lax.reduce(list(arrays), initials, lambda left, right: list(map(combine, left, right)), axes)


def decoded(vectors: Any, xp: Any = jnp) -> Any:
    """Decodes vectors, unless they are decoded already. That is slow to compile, so it is best left to NumPy."""
    if not np.issubdtype(vectors.dtype, np.integer):
        return vectors
    float_type = np.float64 if vectors.dtype.itemsize == 8 else np.float32
    result_type = np.float64 if xp is np else _widest_float()
    minima, counts, size = vectors[..., :3], vectors[..., 3:-2], vectors[..., -2:-1]
    sum_of_squares = vectors[..., -1:].view(float_type)
    zeros, finite = counts[..., :1], counts[..., -1:]
    scale = _scale_bits(minima[..., :1], minima[..., 1:2], float_type, xp).view(float_type)

    def counts_up_to(limits: Sequence[float]) -> Any:
        thresholds = _thresholds(float_type)
        return counts[..., np.array([thresholds.index(_bits_of(limit, float_type)) for limit in limits])]

    fields = [
        xp.sign(minima).astype(float_type) * xp.abs(minima).view(float_type),  # MIN, NEGATED_MAX and SMALLEST
        xp.full_like(scale, np.inf),  # FIRST_BAD_TRIP
        xp.sqrt(sum_of_squares / xp.maximum(finite, 1).astype(result_type)) / scale,
        finite,
        size - finite,
        counts_up_to(_UNDERFLOW_LIMITS) - zeros,
        finite - counts_up_to(_OVERFLOW_LIMITS),
    ]
    return xp.concatenate([field.astype(result_type) for field in fields], -1)


COLLECTIVES = types.SimpleNamespace(min=lax.pmin, max=lax.pmax, sum=lax.psum)


def merged(vectors: Any, axis: Any = 0, reductions: Any = jnp) -> Any:
    """Merges decoded vectors along an axis. `reductions` is `jnp`, `np`, or `COLLECTIVES` for the axes of a mesh."""
    xp = np if reductions is np else jnp
    minima, counts = reductions.min(vectors[..., :RMS], axis), reductions.sum(vectors[..., FINITE:], axis)
    # Relative to the largest, the squares cannot overflow.
    largest_rms = reductions.max(vectors[..., RMS], axis)
    relative_rms = vectors[..., RMS] / xp.where(largest_rms > 0, largest_rms, 1)
    sum_of_squares = reductions.sum(relative_rms**2 * vectors[..., FINITE], axis)
    rms = largest_rms * xp.sqrt(sum_of_squares / xp.maximum(counts[..., 0], 1))
    return xp.concatenate([minima, rms[..., None], counts], -1)


def add_trip(total: Any, vector: Any, trip: Any) -> Any:
    """Merges the vector of one more trip into the total of a loop's earlier trips."""
    vector = decoded(vector)
    first_bad_trip = jnp.where(vector[..., NONFINITE] > 0, trip, np.inf).astype(vector.dtype)
    return merged(jnp.stack([total, vector.at[..., FIRST_BAD_TRIP].set(first_bad_trip)]))

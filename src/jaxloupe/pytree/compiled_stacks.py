"""Compiled stacking, for a large model that is stacked again and again. Each call copies while the next is sent."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloupe._compat import arrays

# The compile takes about 2 ms for each leaf, so a stack that is made only once or twice must not pay for it.
_CALLS_BEFORE_COMPILING = 2
_MIN_BYTES = 1 << 22
_MAX_ARRAYS = 2048
_MAX_MEMBERS = 32
_ARRAYS_IN_A_CALL = 160


def stack_if_repeated(
    columns: Sequence[Sequence[Any]], positions_by_type: Mapping[Any, list[int]]
) -> dict[int, Any] | None:
    """Returns the stacks of these columns by position, or None if compiling would not pay or would change them."""
    member_count = len(columns[0])
    positions = list(itertools.chain.from_iterable(positions_by_type.values()))
    column_counts = tuple((aval, len(same_type)) for aval, same_type in positions_by_type.items())
    member_bytes = sum(count * math.prod(aval.shape) * aval.dtype.itemsize for aval, count in column_counts)
    if member_count * member_bytes < _MIN_BYTES:
        return None
    if member_count > _MAX_MEMBERS or member_count * len(positions) > _MAX_ARRAYS:
        return None
    is_narrowed = any(jax.dtypes.canonicalize_dtype(aval.dtype) != aval.dtype for aval in positions_by_type)
    if is_narrowed or arrays.is_tracing() or not jax.sharding.get_abstract_mesh().empty:
        return None
    earlier_calls = next(_call_counter((member_count, column_counts)))
    if earlier_calls < _CALLS_BEFORE_COMPILING:
        return None

    chosen = [columns[position] for position in positions]
    step = _ARRAYS_IN_A_CALL // member_count
    stacks = []
    with jax.debug_nans(False), jax.debug_infs(False):
        for start in range(0, len(chosen), step):
            stacks += _stack_columns(chosen[start : start + step])[0]
    return dict(zip(positions, stacks, strict=True))


@functools.lru_cache(maxsize=16)
def _call_counter(types: Hashable) -> Iterator[int]:
    return itertools.count()


# Fusing the reshapes in would take ten times as long to compile, and copy no faster.
@functools.partial(jax.jit, compiler_options={"xla_disable_hlo_passes": "fusion"})
def _stack_columns(columns: Sequence[Sequence[Any]]) -> tuple[list[Any], Any]:
    # XLA runs a program that has no arithmetic on the calling thread. With this comparison it takes another.
    return [jnp.stack(column) for column in columns], columns[0][0] == columns[0][-1]

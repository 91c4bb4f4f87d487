"""Following an element across one operation: which element of which operand made it a NaN, an infinity or a zero."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Bool, Int

from jaxloupe._compat import arrays, equations
from jaxloupe.analysis.nans import host, sources
from jaxloupe.core import traits
from jaxloupe.run.placement import under_mesh_of

Index = tuple[int, ...]

_KEEP_PARTS_APART = frozenset(host.MOVES).union(
    traits.MARKERS,
    traits.RESHARDS,
    """add add_any all_gather all_gather_invariant all_to_all conj convert_element_type cumsum dynamic_slice
    dynamic_update_slice gather neg pad ppermute psum psum_invariant reduce_scatter reduce_sum reduce_window_sum scatter
    scatter-add scatter-sub select_n stack sub tile unstack""".split(),
)
"""The real part of their result comes from real parts alone, and likewise the imaginary part."""
EXTREMES = ("clamp", "max", "min", "reduce_max", "reduce_min")
_MAX_FETCHED_ELEMENTS = 2**20
"""A larger array is searched on its device."""


class Symptom(NamedTuple):
    """A property of an element that can be followed back, such as being NaN."""

    name: str
    predicate: Callable[[Any], Any]
    part: str | None = None
    """The part of a complex number that must have it: `"real"`, `"imag"`, or None for either."""

    def within(self, part: str | None) -> Symptom:
        return self._replace(part=part)

    def test(self, value: Any) -> Any:
        """Returns for each element whether it has the symptom."""
        if self.part and np.iscomplexobj(value):
            value = getattr(value, self.part)
        with np.errstate(invalid="ignore"):
            return self.predicate(value)

    def mask(self, value: Any) -> Bool[np.ndarray, "..."] | None:
        """Returns `test(value)` on the host, or None if no element has the symptom."""
        if not is_inexact(value):
            return None
        mask = self.test(np.asarray(value))
        return mask if mask.any() else None

    def shows(self, value: Any, index: Index) -> bool:
        """Returns whether `value[index]` has the symptom."""
        return is_inexact(value) and bool(self.test(np.asarray(value)[index]))


NAN = Symptom("NaN", lambda x: x != x)
INFINITY = Symptom("infinity", lambda x: jnp.isinf(x) if isinstance(x, jax.Array) else np.isinf(x))
ZERO = Symptom("zero", lambda x: x == 0)
ZERO_OR_NAN = Symptom("zero or NaN", lambda x: (x == 0) | (x != x))


def is_inexact(value: Any) -> bool:
    return isinstance(value, float | complex) or jnp.issubdtype(getattr(value, "dtype", bool), jnp.inexact)


def symptoms_of(value: Any) -> list[Symptom]:
    """Returns the symptoms that at least one element has."""
    if not is_inexact(value):
        return []
    is_on_device = isinstance(value, jax.Array) and not arrays.is_on_one_local_cpu(value)
    if is_on_device and value.size > _MAX_FETCHED_ELEMENTS:
        with under_mesh_of(value):
            has_nan, has_infinity, has_zero = map(bool, jax.jit(_has_nan_infinity_zero)(value))
    else:
        has_nan, has_infinity, has_zero = _has_nan_infinity_zero(np.asarray(value))
    flags = (has_nan, has_infinity, has_zero, has_zero or has_nan)
    return list(itertools.compress((NAN, INFINITY, ZERO, ZERO_OR_NAN), flags))


def _has_nan_infinity_zero(value: Any) -> list[Any]:
    return [symptom.test(value).any() for symptom in (NAN, INFINITY, ZERO)]


def index_of(flat: int, shape: Sequence[int]) -> Index:
    return tuple(map(int, np.unravel_index(flat, shape)))


def first_index(mask: Bool[np.ndarray, "..."]) -> Index:
    return index_of(int(mask.argmax()), mask.shape)


def is_elementwise(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in traits.ELEMENTWISE


def broadcast_index(operand: Any, index: Index) -> Index:
    """Returns the operand's element that an elementwise operation reads for this element of its result."""
    # A scalar has no axes, or only those of the mesh.
    return tuple(i if length > 1 else 0 for i, length in zip(index, np.shape(operand), strict=False))


def in_place_of(array: Any, values: np.ndarray) -> Any:
    """Returns `values` in a form that an equation takes in place of `array`."""
    if not isinstance(array, jax.Array):
        return values
    with under_mesh_of(array):
        return equations.typed_like(values, array)


class Element(NamedTuple):
    """One element of one result of an equation that has run."""

    eqn: JaxprEqn
    operands: Sequence[Any]
    result: int
    at: Index
    """Inside a `shard_map`, this starts with the device's place in the mesh."""
    run: Callable[[JaxprEqn, Sequence[Any]], list[Any]]
    part: str | None
    """The part that is followed, if the element is complex."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.eqn.outvars[self.result].aval.shape  # type: ignore[attr-defined]

    @property
    def device(self) -> Index:
        """The device's place in the mesh. It is empty outside a `shard_map`."""
        return self.at[: len(self.at) - len(self.shape)]

    @property
    def local_index(self) -> Index:
        """The index within that device's block."""
        return self.at[len(self.device) :]

    @property
    def operand_part(self) -> str | None:
        """The part of a complex operand that the followed part comes from, or None if it may be either."""
        name = self.eqn.primitive.name
        if name in ("imag", "real"):
            return name
        if not any(map(np.iscomplexobj, self.operands)) or name not in _KEEP_PARTS_APART:
            return None
        aval: Any = self.eqn.outvars[self.result].aval
        return self.part if np.iscomplexobj(aval) else "real"

    def cause(self, effect: Symptom, symptom: Symptom, order: Sequence[int]) -> tuple[int, Index] | None:
        """Finds an operand's element that has `symptom` and gives this element its `effect`.

        Returns the operand's position and the index in it, or None. Operands are tried in `order`.
        """
        name = self.eqn.primitive.name
        is_passed_on = effect == symptom and symptom in (NAN, INFINITY)
        if is_passed_on and symptom == INFINITY and name in EXTREMES:
            # An infinity of the other sign has lost the comparison, so it is not the cause.
            winner = np.asarray(self.run(self.eqn, self.operands)[self.result])[self.at]
            symptom = symptom._replace(predicate=lambda x: x == winner)
        effect, symptom = effect.within(self.part), symptom.within(self.operand_part)
        if is_elementwise(self.eqn):
            return self._cause_at_same_index(symptom, order)
        if name in host.MOVES or is_passed_on:
            regions = sources.regions(self.eqn, self.result, self.local_index)
            if regions is not None:
                return self._cause_in_regions(symptom, order, regions)
        return self._cause_by_experiment(effect, symptom, order, is_passed_on)

    def _cause_at_same_index(self, symptom: Symptom, order: Sequence[int]) -> tuple[int, Index] | None:
        indices = [broadcast_index(operand, self.at) for operand in self.operands]
        if self.eqn.primitive.name == "select_n":
            order = [1 + int(np.asarray(self.operands[0])[indices[0]])]
        elif self.eqn.primitive.name == "complex" and self.part:
            order = [1 if self.part == "imag" else 0]
        for position in order:
            if symptom.shows(self.operands[position], indices[position]):
                return position, indices[position]
        return None

    def _cause_in_regions(
        self, symptom: Symptom, order: Sequence[int], regions: dict[int, sources.Region]
    ) -> tuple[int, Index] | None:
        for position in order:
            if position not in regions:
                continue
            region = (*self.device, *regions[position])
            mask = symptom.mask(np.asarray(self.operands[position])[region])
            if mask is not None:
                return position, sources.index_in(region, first_index(mask))
        return None

    def _cause_by_experiment(
        self, effect: Symptom, symptom: Symptom, order: Sequence[int], is_passed_on: bool
    ) -> tuple[int, Index] | None:
        """Replaces suspect elements by ones until the effect goes away. That needs no rule for the primitive."""
        suspects = [(position, self._suspects(position, symptom)) for position in order]
        suspects = [(position, flat_indices) for position, flat_indices in suspects if len(flat_indices)]
        if not suspects:
            return None
        # The suspects of all operands are numbered in one sequence.
        starts = np.cumsum([0, *(len(flat_indices) for _, flat_indices in suspects)])
        total = starts[-1]

        def remains_with_first(count: int) -> bool:
            operands = list(self.operands)
            for (position, flat_indices), start in zip(suspects, starts, strict=False):
                values = np.array(operands[position], order="C")
                values.reshape(-1)[flat_indices[max(count - start, 0) :]] = 1
                operands[position] = in_place_of(operands[position], values)
            return self._has_with(effect, operands)

        if remains_with_first(0):
            # A matrix in which ones stand for the NaNs may be singular, so there the experiment proves nothing.
            if self.eqn.primitive.name in traits.FACTORIZATIONS:
                return self._cause_in_same_matrix(symptom, order)
            if not is_passed_on:
                return None
            # The other elements would make a new one. With ones in their place, we see if one was also handed in.
            isolated = self._replace(operands=[_ones_except(operand, symptom) for operand in self.operands])
            if not self._has_with(effect, isolated.operands):
                return None
            return isolated._cause_by_experiment(effect, symptom, order, is_passed_on=False)

        is_first = total == 1 or remains_with_first(1)
        culprit = 0 if is_first else bisect.bisect(range(1, total), False, key=remains_with_first)
        group = int(np.searchsorted(starts, culprit, "right")) - 1
        position, flat_indices = suspects[group]
        return position, index_of(flat_indices[culprit - starts[group]], np.shape(self.operands[position]))

    def _has_with(self, effect: Symptom, operands: Sequence[Any]) -> bool:
        return effect.shows(self.run(self.eqn, operands)[self.result], self.at)

    def _suspects(self, position: int, symptom: Symptom) -> Int[np.ndarray, " n"]:
        """Returns the flat indices of an operand's elements that have the symptom and may be read for this element."""
        if not is_inexact(self.operands[position]):
            return np.empty(0, int)
        operand = np.asarray(self.operands[position])
        regions = sources.regions(self.eqn, self.result, self.local_index)
        if regions is None:
            return np.flatnonzero(symptom.test(operand) & sources.read_mask(self.eqn, position, self.at))
        region = (*self.device, *regions[position])
        mask = np.zeros(operand.shape, bool)
        mask[region] = symptom.test(operand[region])
        return np.flatnonzero(mask)

    def _cause_in_same_matrix(self, symptom: Symptom, order: Sequence[int]) -> tuple[int, Index] | None:
        batch_rank = max(max(map(np.ndim, self.operands)) - 2, 0)
        batch_index = self.at[:batch_rank]
        for position in order:
            operand = np.asarray(self.operands[position])
            if not is_inexact(operand):
                continue
            is_in_bounds = all(i < length for i, length in zip(batch_index, operand.shape, strict=False))
            outer = batch_index if operand.ndim > len(batch_index) and is_in_bounds else ()
            mask = symptom.test(operand[outer]) & sources.read_mask(self.eqn, position, self.at)
            if mask.any():
                return position, outer + first_index(mask)
        return None


def _ones_except(operand: Any, symptom: Symptom) -> Any:
    if not is_inexact(operand):
        return operand
    values = np.asarray(operand)
    return in_place_of(operand, np.where(symptom.test(values), values, np.ones((), values.dtype)))

"""Which random keys are surely equal. Each key, each word of a raw key and each integer in them gets a number."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxloupe.analysis.lint.context import Surroundings, is_called_by
from jaxloupe.analysis.lint.flow import type_of
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Source

Numbers = Int[np.ndarray, "..."]

_MAX_ELEMENTS = 256
"""A larger array has one number for all of it."""
_MAX_WORDS = 4
"""The numbers of typed keys lie this far apart, which leaves room for those of their words."""

_UNCHANGED = traits.MARKERS | traits.RESHARDS | {"copy", "stage"}
_MOVES: dict[str, Callable[[list[Numbers], Mapping[str, Any], int], Numbers]] = {
    "concatenate": lambda arrays, params, _: np.concatenate(arrays, params["dimension"]),
    "slice": lambda arrays, params, _: arrays[0][
        tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or itertools.repeat(1)))
    ],
    "squeeze": lambda arrays, params, _: arrays[0].squeeze(tuple(params["dimensions"])),
    "transpose": lambda arrays, params, _: arrays[0].transpose(params["permutation"]),
    "unstack": lambda arrays, params, result: arrays[0].take(result, params["axis"]),
}
_REPEATABLE = traits.ELEMENTWISE.union(
    traits.REARRANGING, _MOVES, ("dynamic_slice", "gather", "random_fold_in", "random_unwrap", "random_wrap")
)
"""Equal operands give equal results. So do a seed and a clone, but they are how one asks for the same key again."""


class KeyValue(NamedTuple):
    numbers: Numbers
    """In a loop, those of the first trip."""
    depth: int
    """How many of the loops around it may change it, from the outermost."""
    is_from_flax: bool = False


def may_make_keys(own: ArrayType) -> bool:
    return own.dtype.startswith(("key", "u", "i", "bool")) and not own.own_name


class KeyValues:
    def __init__(self, cells: Iterable[Cell], around: Surroundings) -> None:
        self._around = around
        self._values: dict[Source, KeyValue] = {}
        self._starts: dict[Hashable, int] = {}
        for cell in cells:
            operands = [self.of(wire.source) for wire in cell.wires] if not cell.bodies else []
            for result, own in enumerate(cell.node.types):
                if may_make_keys(own) and (value := self._derived(cell, result, operands)) is not None:
                    self._values[Source(cell, result)] = value

    def of(self, source: Source) -> KeyValue:
        if source not in self._values:
            numbers = self._numbered(source, type_of(source))
            self._values[source] = KeyValue(numbers, len(self._around.loops(source.cell)))
        return self._values[source]

    def _numbered(self, identity: Hashable, own: ArrayType) -> Numbers:
        start = self._starts.setdefault(identity, len(self._starts) * _MAX_ELEMENTS * _MAX_WORDS)
        if own.size > _MAX_ELEMENTS or own.is_symbolic or not may_make_keys(own):
            return np.array(start)
        step = _MAX_WORDS if own.dtype.startswith("key") else 1
        return np.arange(start, start + own.size * step, step).reshape(own.dims)

    def _derived(self, cell: Cell, result: int, operands: list[KeyValue]) -> KeyValue | None:
        node, own = cell.node, cell.node.types[result]
        if node.kind == "constant":
            return KeyValue(self._numbered(id(node.params["value"]), own), 0)
        if node.kind == "input":
            return self._passed_in(cell, operands[0]) if operands else None
        if node.op in _UNCHANGED and len(operands) == len(node.types):
            return operands[result]
        if node.op not in _REPEATABLE or node.has_symbolic_params:
            return None
        literals = [(i, operand) for i, operand in enumerate(node.operands) if isinstance(operand, str)]
        if len(literals) + len(operands) != len(node.operands):
            return None  # A call passed in a literal.
        arrays = [operand.numbers for operand in operands]
        types = [type_of(wire) for wire in cell.wires]
        is_spelled_out = all(array.shape == given.shape for array, given in zip(arrays, types, strict=True))
        numbers = _moved(cell, result, arrays) if arrays and is_spelled_out and own.size <= _MAX_ELEMENTS else None
        if numbers is None:
            given = ((array.tobytes(), of.text) for array, of in zip(arrays, types, strict=True))
            numbers = self._numbered((node.op, repr(node.params), result, own.text, *literals, *given), own)
        is_from_flax = is_called_by(cell, "flax") or any(operand.is_from_flax for operand in operands)
        return KeyValue(numbers, max((operand.depth for operand in operands), default=0), is_from_flax)

    def _passed_in(self, cell: Cell, outer: KeyValue) -> KeyValue | None:
        assert cell.caller is not None
        op, own, wire = cell.caller.node.op, cell.node.types[0], cell.wires[0]
        shape = type_of(wire).shape
        if cell.carried_from is not None:
            return KeyValue(outer.numbers, len(self._around.loops(cell)))
        if shape == own.shape:
            return outer
        if op == "scan" and outer.numbers.shape == shape and shape[0]:
            return KeyValue(outer.numbers[0, ...], len(self._around.loops(cell)))
        return KeyValue(self._numbered(cell, own), outer.depth) if op == "shard_map" else None


def _moved(cell: Cell, result: int, arrays: list[Numbers]) -> Numbers | None:
    """None unless the operation only moves elements about."""
    node, own, first = cell.node, cell.node.types[result], arrays[0]
    if own.is_symbolic:
        return None
    if node.op in _MOVES:
        return np.asarray(_MOVES[node.op](arrays, node.params, result))
    if node.op == "random_unwrap":
        return first[..., None] + np.arange(own.dims[-1]) if own.dims[-1] <= _MAX_WORDS else None
    if node.op == "random_wrap":
        return first[..., 0] if (first == first[..., :1] + np.arange(first.shape[-1])).all() else None
    is_reshape = node.op in ("broadcast_in_dim", "reshape") and node.params.get("dimensions") is None
    return first.reshape(own.dims) if is_reshape and first.size == own.size else None

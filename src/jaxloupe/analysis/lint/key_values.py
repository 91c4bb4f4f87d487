"""Which random keys are surely equal, by value numbering.

A raw key is an array of uint32 words, and a typed key wraps those as one element. Each typed key, each word and each
integer that goes into a key gets a number. Operations that only move elements move their numbers, and other operations
give equal numbers for equal operands. Equal numbers mean equal values, but values with different numbers may still be
equal.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxloupe.analysis.lint.context import Surroundings, is_called_by
from jaxloupe.analysis.lint.flow import literal_operand, literal_passed_to, type_of
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Source

Numbers = Int[np.ndarray, "..."]

SPLIT = "random_split"

_MAX_ELEMENTS = 256
"""A larger array has one number for all of it."""
_MAX_WORDS = 4
"""The numbers of typed keys lie this far apart, which leaves room for those of their words."""

_NO_LOOPS = frozenset[Cell]()
_IDENTITIES = traits.MARKERS | traits.RESHARDS | {"copy", "stage"}
_DETERMINISTIC = traits.ELEMENTWISE.union(
    traits.REARRANGING,
    ("concatenate", "dynamic_slice", "gather", "rev", "split", "stack", "tile", "unstack"),
    ("random_fold_in", "random_unwrap", "random_wrap", SPLIT),
)
"""Equal operands give equal results. A seed and a clone are left out, as they are how one asks for a key again."""


class KeyValue(NamedTuple):
    numbers: Numbers
    """In a loop, these are the numbers of the first trip."""
    varies_in: frozenset[Cell] = _NO_LOOPS
    """The loops in which it may change from one trip to the next."""
    is_from_flax: bool = False
    """Whether Flax's code derived it. Flax's loops reuse their keys on purpose."""


def may_make_keys(array: ArrayType) -> bool:
    """Returns whether an array is of keys, or of the integers or booleans that keys may be computed from."""
    return array.dtype.startswith(("key", "u", "i", "bool")) and not array.special_text


class KeyValues:
    """Numbers the results of some cells, which must be in topological order."""

    def __init__(self, cells: Iterable[Cell], surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._derived: dict[Source, KeyValue] = {}
        self._opaque: dict[Source, KeyValue] = {}
        self._first_numbers: dict[Hashable, int] = {}
        for cell in cells:
            operands = [] if cell.bodies else [self.of(wire.source) for wire in cell.wires]
            for result, array in enumerate(cell.node.types):
                value = self._derive(cell, result, operands) if may_make_keys(array) else None
                if value is not None:
                    self._derived[Source(cell, result)] = value

    def of(self, source: Source) -> KeyValue:
        """Returns the value of a result. One that cannot be followed is like no other, and varies in every loop."""
        if source in self._derived:
            return self._derived[source]
        if source not in self._opaque:
            loops = frozenset(self._surroundings.loops(source.cell))
            self._opaque[source] = KeyValue(self._numbers_for(source, type_of(source)), loops)
        return self._opaque[source]

    def results_made_from(self, cell: Cell, position: int | None) -> list[Source]:
        """Returns the results of a cell whose numbers follow from those of one of its operands."""
        results = [Source(cell, result) for result in range(len(cell.node.types))]
        if cell.node.op in _IDENTITIES and position is not None:
            results = results[position : position + 1]
        return [result for result in results if result in self._derived]

    def _numbers_for(self, identity: Hashable, array: ArrayType) -> Numbers:
        """Returns new numbers for the elements of an array, or the same as before for the same identity."""
        # Each identity has a range of numbers to itself, with room for the largest array that is numbered in full.
        next_free = len(self._first_numbers) * _MAX_ELEMENTS * _MAX_WORDS
        first = self._first_numbers.setdefault(identity, next_free)
        if array.size > _MAX_ELEMENTS or array.is_symbolic or not may_make_keys(array):
            return np.array(first)
        step = _MAX_WORDS if array.dtype.startswith("key") else 1
        return np.arange(first, first + array.size * step, step).reshape(array.dims)

    def _derive(self, cell: Cell, result: int, operands: list[KeyValue]) -> KeyValue | None:
        """Returns the value of a result given its operands', or None if the operation is not followed."""
        node = cell.node
        if node.kind == "constant":
            return KeyValue(self._numbers_for(id(node.params["value"]), node.types[result]))
        if node.kind == "input":
            return self._derive_input(cell, operands)
        if node.op in _IDENTITIES and len(operands) == len(node.types):
            return operands[result]
        if (node.op in _DETERMINISTIC or node.op in _IDENTITIES) and not node.has_symbolic_params:
            return self._derive_operation(cell, result, operands)
        return None

    def _derive_operation(self, cell: Cell, result: int, operands: list[KeyValue]) -> KeyValue | None:
        node, array = cell.node, cell.node.types[result]
        literals = {}
        if len(operands) < len(node.operands):
            wired = {wire.position for wire in cell.wires}
            literals = {i: literal_operand(cell, i) for i in range(len(node.operands)) if i not in wired}
        if None in literals.values():
            return None

        operand_numbers = [operand.numbers for operand in operands]
        operand_types = [type_of(wire) for wire in cell.wires]
        numbers = None
        has_all_elements = [n.shape for n in operand_numbers] == [t.shape for t in operand_types]
        if operands and not literals and has_all_elements and array.size <= _MAX_ELEMENTS and not array.is_symbolic:
            numbers = _moved(cell, result, operand_numbers)
        if numbers is None:
            inputs = *literals.items(), *(n.tobytes() for n in operand_numbers), *(t.text for t in operand_types)
            numbers = self._numbers_for((node.op, repr(node.params), result, array.text, inputs), array)

        varies_in, is_from_flax = _NO_LOOPS, is_called_by(cell, "flax")
        for operand in operands:
            if operand.varies_in:
                varies_in |= operand.varies_in
            is_from_flax = is_from_flax or operand.is_from_flax
        return KeyValue(numbers, varies_in, is_from_flax)

    def _derive_input(self, cell: Cell, operands: list[KeyValue]) -> KeyValue | None:
        """Returns what an input of a loop, a branch or a `shard_map` is, given the value that is passed in."""
        caller, array = cell.caller, cell.node.types[0]
        if caller is None:
            return None
        if operands:
            outer, outer_shape = operands[0], type_of(cell.wires[0]).shape
        else:
            literal = literal_passed_to(cell)
            if literal is None:
                return None
            outer, outer_shape = KeyValue(self._numbers_for((literal, array.text), array)), array.shape

        if cell.carried_from is not None:
            return outer._replace(varies_in=outer.varies_in | {caller})
        if outer_shape == array.shape:
            return outer
        if caller.node.op == "scan":
            row = -1 if caller.node.params["reverse"] else 0
            if outer.numbers.shape == outer_shape and outer_shape[0]:
                numbers = outer.numbers[row, ...]
            else:
                numbers = self._numbers_for(("row", row, outer.numbers.tobytes(), array.text), array)
            return outer._replace(numbers=numbers, varies_in=outer.varies_in | {caller})
        if caller.node.op == "shard_map":
            return outer._replace(numbers=self._numbers_for(cell, array))
        return None


def _moved(cell: Cell, result: int, operands: list[Numbers]) -> Numbers | None:
    """Applies an operation that only moves elements to their numbers. Returns None for any other operation."""
    params, array, first = cell.node.params, cell.node.types[result], operands[0]
    match cell.node.op:
        case "broadcast_in_dim" | "reshape" if params.get("dimensions") is None and first.size == array.size:
            return first.reshape(array.dims)
        case "concatenate":
            return np.concatenate(operands, params["dimension"])
        case "rev":
            return np.flip(first, tuple(params["dimensions"]))
        case "slice":
            strides = params["strides"] or [1] * first.ndim
            return np.asarray(first[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))])
        case "split":
            return np.split(first, np.cumsum(params["sizes"]), params["axis"])[result]
        case "squeeze":
            return first.squeeze(tuple(params["dimensions"]))
        case "stack":
            return np.stack(operands, params["axis"])
        case "transpose":
            return first.transpose(params["permutation"])
        case "unstack":
            return np.asarray(first.take(result, params["axis"]))
        case "random_unwrap" if array.dims[-1] <= _MAX_WORDS:
            return first[..., None] + np.arange(array.dims[-1])
        # Words make a known key only if they are all the words of that key, in order.
        case "random_wrap" if (first == first[..., :1] + np.arange(first.shape[-1])).all():
            return first[..., 0]
    return None

"""The arrays that the members of one kind hold, and members made again from them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxloupe import frameworks
from jaxloupe._compat import arrays
from jaxloupe.frameworks import nnx
from jaxloupe.pytree import device
from jaxloupe.pytree.edges import Lengths, with_edges
from jaxloupe.pytree.fields import with_fields
from jaxloupe.pytree.groups.classes import Rows, value_key
from jaxloupe.pytree.groups.kinds import Kind
from jaxloupe.pytree.groups.parameters import Parameters, Vector, gathered
from jaxloupe.pytree.groups.varying import Varying, Watch
from jaxloupe.pytree.leaves import as_jax, is_array, is_data, type_of
from jaxloupe.pytree.skeleton import fleshed_out
from jaxloupe.pytree.stack import repeated, tree_stack
from jaxloupe.pytree.unstack import corner, taken

# Up to this many objects in one field are told apart by tracing for each, which also serves a test by `is`.
_FEW_OBJECTS = 8


class StackLeaf(NamedTuple):
    position: int


class ParameterValue(NamedTuple):
    """One of the values of the parameter in a slot."""

    slot: int
    number: int


class Field(NamedTuple):
    """Metadata of the parameter in a slot."""

    slot: int
    name: str


InputSource = StackLeaf | ParameterValue | Field


class Inputs:
    def __init__(self, kind: Kind, stack: PyTree, parameters: Parameters, vector: Vector | None) -> None:
        self.kind, self.stack, self._parameters, self._vector = kind, stack, parameters, vector
        self._leaves, treedef = jax.tree.flatten(stack)
        self._treedef: Any = treedef
        self.rows: Rows = np.arange(len(kind.positions))
        self._first = [parameters.each[number] for number in kind.parameters[0]]
        self.values = [
            ParameterValue(slot, i) for slot, first in enumerate(self._first) for i in range(len(first.types))
        ]
        self.sources: list[InputSource] = [
            *(StackLeaf(i) for i, x in enumerate(self._leaves) if is_array(x)),
            *self.values,
        ]

    @functools.cached_property
    def ragged(self) -> dict[InputSource, Lengths]:
        lengths: dict[InputSource, Lengths] = {StackLeaf(position): own for position, own in self.kind.lengths.items()}
        lengths |= {value: self._parameters.lengths(self._held(value), value.number) for value in self.values}
        return {source: own for source, own in lengths.items() if (own != own[0]).any()}

    @functools.cached_property
    def codes(self) -> dict[Field, Rows]:
        """For the metadata that differs: a number for each row, equal where it is."""
        found = {
            Field(slot, name): self._parameters.codes(numbers, name)
            for slot, numbers in enumerate(self.kind.parameters.T)
            for name in self._parameters.names(numbers)
        }
        return {field: codes for field, codes in found.items() if (codes != codes[0]).any()}

    def marks(self) -> Int[np.ndarray, "members fields"]:
        """Equal for rows whose metadata a stand-in can hide. Nothing can stand in for None, or tell of an `is`."""
        held = self.kind.parameters
        # A parameter that a member holds twice is one object, so the first slot that has each one is a mark too.
        marks = [np.zeros(len(held), np.int32), *((held == own[:, None]).argmax(axis=1) for own in held.T[1:])]
        for field, codes in self.codes.items():
            values = [self._metadata(field, int(row)) for row in np.unique(codes, return_index=True)[1]]
            is_few = sum(not _is_plain_value(value) for value in values) <= _FEW_OBJECTS
            marks.append(self._parameters.codes(self._held(field), field.name, functools.partial(_mark, is_few)))
        return np.stack(marks, axis=1)

    def _held(self, source: ParameterValue | Field) -> Rows:
        return self.kind.parameters[:, source.slot]

    def _metadata(self, field: Field, row: int) -> Any:
        return self._parameters.each[self._held(field)[row]].metadata.get(field.name)

    def differing(self, rows: Rows) -> list[Field]:
        return [field for field, codes in self.codes.items() if (codes[rows] != codes[rows[0]]).any()]

    def number_type(self, field: Field, rows: Rows) -> Any:
        """The one type that this metadata has in these rows, if it is a number or an array. Otherwise None."""
        values = [self._metadata(field, row) for row in rows[np.unique(self.codes[field][rows], return_index=True)[1]]]
        if not all(map(is_data, values)) or len(types := set(map(type_of, values))) > 1:
            return None
        return arrays.abstract(*types.pop())

    def type_of(self, source: InputSource, row: int | None) -> Any:
        """For one member: at that row's own lengths or, for None, at the longest."""
        if isinstance(source, StackLeaf):
            longest = arrays.abstract_row(self._leaves[source.position])
        else:
            assert isinstance(source, ParameterValue)
            shape = tuple(self._parameters.lengths(self._held(source), source.number).max(axis=0).tolist())
            dtype = self._first[source.slot].types[source.number].dtype
            weak = self._parameters.is_weak(self._held(source), source.number)
            longest = arrays.abstract(shape, dtype, weak, like=self._vector)
        is_own = row is not None and source in self.ragged
        return longest.update(shape=tuple(self.ragged[source][row].tolist())) if is_own else longest

    def member(self, rows: Rows, given: Mapping[InputSource, Any], watch: Watch) -> PyTree:
        """One that stands for all these rows."""
        leaves = [given.get(StackLeaf(position), leaf) for position, leaf in enumerate(self._leaves)]
        tree = frameworks.named_as_member(self._treedef.unflatten(leaves))
        differing, made, nodes = self.differing(rows), {}, []
        for slot, numbers in enumerate(self.kind.parameters[rows].T):
            if (key := numbers.tobytes()) not in made:  # A parameter that a member holds twice is one object.
                own = self._parameters.each[numbers[0]]
                node = own.node(given[value] for value in self.values if value.slot == slot)
                others = {
                    field.name: given[field]
                    if field in given and field.name in own.children and isinstance(own.metadata[field.name], jax.Array)
                    else watch.stand_in(field, field.name, type(own.metadata[field.name]), given.get(field))
                    for field in differing
                    if field.slot == slot
                }
                if others and nnx.is_variable(node):
                    # JAX's caches compare metadata in the order of its names. This ends that before an array's `==`.
                    others["_batch"] = watch.stand_in(None, "batch", object)
                made[key] = with_fields(node, others) if others else node
            nodes.append(made[key])
        return fleshed_out(tree, nodes, self.kind.labels[0])

    def is_common(self, source: InputSource, rows: Rows) -> bool:
        """Whether all these rows have one parameter there, which then need not be copied for each."""
        return isinstance(source, ParameterValue) and bool(
            (self._held(source)[rows] == self._held(source)[rows[0]]).all()
        )

    def places(self, value: ParameterValue, rows: Rows, shape: tuple[int, ...]) -> Int[np.ndarray, "rows ..."]:
        return self._parameters.places(self._held(value)[rows], value.number, shape)

    def stacked(self, source: StackLeaf | Field, rows: Rows, shape: tuple[int, ...]) -> Any:
        if isinstance(source, Field):
            _, first, inverse = np.unique(self.codes[source][rows], return_index=True, return_inverse=True)
            return taken(tree_stack([self._metadata(source, row) for row in rows[first]]), inverse.astype(np.int32), 0)
        leaf = self._leaves[source.position]
        if not np.array_equal(rows, self.rows):
            leaf = taken(leaf, rows.astype(np.int32), 0)
        if source not in self.ragged:
            return leaf
        # The padding is written anew, so that its gradient reaches the edge and an optimizer cannot part the two.
        return with_edges(corner(as_jax(leaf), (len(rows), *shape)), self.ragged[source][rows])

    def whole(self, skeleton: PyTree = None) -> PyTree:
        """The stack with its parameters and ignored fields. `skeleton` may stand in for the rest."""
        types = [self.type_of(value, None) for value in self.values]
        places = [self.places(value, self.rows, own.shape) for value, own in zip(self.values, types, strict=True)]
        found = gathered(self._vector, places) if self._vector is not None else []
        values = iter([_as(array, own) for array, own in zip(found, types, strict=True)])
        nodes = []
        for slot, first in enumerate(self._first):
            own = [next(values) for _ in first.types]
            others = {name: repeated(first.metadata[name], len(self.rows), tree_stack) for name in first.children}
            for field in self.codes:
                if field.slot == slot:
                    is_stacked = field.name in first.children and self.number_type(field, self.rows) is not None
                    others[field.name] = self.stacked(field, self.rows, ()) if is_stacked else Varying(field.name)
            node = with_fields(first.node(own), others) if others else first.node(own)
            nodes.append(frameworks.named_as_stack(node))
        tree = self.stack if skeleton is None else skeleton
        return fleshed_out(tree, nodes, self.kind.labels[0], lambda label: repeated(label, len(self.rows), tree_stack))


def _as(array: Any, like: Any) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=like.dtype, weak_type=like.weak_type)
    return device.as_type(array, like.dtype, like.weak_type)


def _is_plain_value(value: Any) -> bool:
    """Whether code would compare it by `==`, and not by `is`."""
    return type(value) in (str, bytes, tuple, frozenset) or (is_data(value) and not isinstance(value, bool))


def _mark(is_few: bool, value: Any) -> Hashable:
    is_singleton = value is None or isinstance(value, bool | enum.Enum)
    return value_key(value) if is_singleton or (is_few and not _is_plain_value(value)) else id(type(value))

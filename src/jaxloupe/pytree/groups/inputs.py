"""The arrays that the members of one kind hold, and members made again from them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxloupe import frameworks
from jaxloupe._compat import arrays
from jaxloupe.frameworks import nnx
from jaxloupe.pytree import device
from jaxloupe.pytree.edges import Lengths, with_edges
from jaxloupe.pytree.fields import is_leaf, with_fields
from jaxloupe.pytree.groups import metadata
from jaxloupe.pytree.groups.classes import Rows, parted
from jaxloupe.pytree.groups.integers import Integers, with_integer_arrays
from jaxloupe.pytree.groups.kinds import Kind
from jaxloupe.pytree.groups.marks import RowOwners
from jaxloupe.pytree.groups.parameters import Parameters, Vector, gathered
from jaxloupe.pytree.groups.varying import Varying, Watch
from jaxloupe.pytree.leaves import as_jax, is_array, is_data, leaf_paths, type_of
from jaxloupe.pytree.skeleton import Slot, fleshed_out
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


class FieldLeaf(NamedTuple):
    field: Field
    position: int


InputSource = StackLeaf | ParameterValue | FieldLeaf
Detail = Field | StackLeaf
"""What Python code may need to know of each member: a parameter's metadata, or a Python int."""


class Inputs:
    def __init__(self, kind: Kind, stack: PyTree, parameters: Parameters, vector: Vector | None, title: str) -> None:
        self.kind, self.stack, self.parameters, self.vector, self.title = kind, stack, parameters, vector, title
        self.whole_kind = kind
        self.segments: Rows | None = None
        """If there are any, `stack` is a pair: of the members, and of the tree that `each=` has for their segments."""
        self._leaves, treedef = jax.tree.flatten(stack)
        self._treedef: Any = treedef
        self.rows: Rows = np.arange(len(kind.positions))
        self._first = [parameters.held[number] for number in kind.parameters[0]]
        self.values = [
            ParameterValue(slot, i) for slot, first in enumerate(self._first) for i in range(len(first.types))
        ]
        self.arrays: list[InputSource] = [StackLeaf(i) for i, leaf in enumerate(self._leaves) if is_array(leaf)]
        self.arrays += self.values
        self.integers = {StackLeaf(i): leaf.values for i, leaf in enumerate(self._leaves) if type(leaf) is Integers}

    def paired(self, part: Kind, pairs: PyTree, segments: Rows) -> Inputs:
        """Returns the inputs of some of these members, each beside the tree of its segment."""
        inputs = Inputs(part, pairs, self.parameters, self.vector, self.title)
        inputs.whole_kind, inputs.segments = self.kind, segments
        return inputs

    @functools.cached_property
    def ragged(self) -> dict[InputSource, Lengths]:
        """The members' shapes, for the arrays in which they differ."""
        shapes: dict[InputSource, Lengths] = {StackLeaf(i): lengths for i, lengths in self.kind.lengths.items()}
        shapes |= {value: self.parameters.lengths(self._held(value), value.number) for value in self.values}
        return {source: lengths for source, lengths in shapes.items() if (lengths != self._longest[source].shape).any()}

    def by_lengths(self, rows: Rows) -> list[Rows]:
        return parted(rows, np.concatenate(list(self.ragged.values()), axis=1)) if self.ragged else [rows]

    @functools.cached_property
    def codes(self) -> dict[Detail, Rows]:
        """For each detail that differs: a number for each row, equal where the detail is."""
        found: dict[Detail, Rows] = {}
        for slot, numbers in enumerate(self.kind.parameters.T):
            for name in self.parameters.names(numbers):
                found[Field(slot, name)] = self.parameters.codes(name)[numbers]
        for source, values in self.integers.items():
            found[source] = np.unique(values, return_inverse=True)[1]
        return {detail: codes for detail, codes in found.items() if (codes != codes[0]).any()}

    def differing(self, rows: Rows) -> list[Detail]:
        return [detail for detail, codes in self.codes.items() if (codes[rows] != codes[rows[0]]).any()]

    def marks(self) -> Int[np.ndarray, "members fields"]:
        """Returns keys that are equal for rows whose differences in metadata a stand-in can hide."""
        held = self.kind.parameters
        marks = [np.zeros(len(held), np.int32)]
        # A parameter that a member holds twice is one object, so the first slot that has each one is a mark too.
        is_node = held < len(self.parameters.each)
        marks += [((held == held[:, [slot]]) & is_node).argmax(axis=1) for slot in range(1, held.shape[1])]
        for field, codes in self.codes.items():
            if isinstance(field, Field):
                values = [self._metadata(field, int(row)) for row in np.unique(codes, return_index=True)[1]]
                is_few = sum(not metadata.is_plain_value(value) for value in values) <= _FEW_OBJECTS
                key = metadata.object_key if is_few else metadata.class_key
                marks.append(self.parameters.codes(field.name, key)[self._held(field)])
        return np.stack(marks, axis=1)

    def structures(self, field: Field) -> Rows:
        """Returns a number for each row, equal where this metadata differs only in numbers that can be traced."""
        return self.parameters.codes(field.name, metadata.structure_key)[self._held(field)]

    def has_one_structure(self, field: Field, rows: Rows) -> bool:
        structures = self.structures(field)[rows]
        return bool((structures == structures[0]).all())

    def _held(self, source: ParameterValue | Field) -> Rows:
        return self.kind.parameters[:, source.slot]

    def _metadata(self, field: Field, row: int) -> Any:
        return self.parameters.held[self._held(field)[row]].metadata.get(field.name)

    def types(self, rows: Rows, at: int | None, varying: Collection[Detail]) -> dict[InputSource, Any]:
        """Returns the inputs of a trace for one member: at the lengths of row `at` or, for None, at the longest."""
        types = {source: self.type_of(source, at) for source in self.arrays}
        for detail in varying:
            if isinstance(detail, StackLeaf):
                types[detail] = arrays.abstract(*type_of(self.integers[detail][rows[0]]))
            elif self.has_one_structure(detail, rows):
                for position, leaf in metadata.traceable_leaves(self._metadata(detail, rows[0])).items():
                    types[FieldLeaf(detail, position)] = arrays.abstract(*type_of(leaf))
        return types

    def type_of(self, source: InputSource, at: int | None) -> Any:
        longest = self._longest[source]
        if at is None or source not in self.ragged:
            return longest
        return longest.update(shape=tuple(self.ragged[source][at].tolist()))

    @functools.cached_property
    def _longest(self) -> dict[InputSource, Any]:
        types = {s: arrays.abstract_row(self._leaves[s.position]) for s in self.arrays if isinstance(s, StackLeaf)}
        for value in self.values:
            numbers = self._held(value)
            shape = tuple(self.parameters.lengths(numbers, value.number).max(axis=0).tolist())
            dtype = self._first[value.slot].types[value.number].dtype
            types[value] = arrays.abstract(shape, dtype, self.parameters.is_weak(numbers, value.number), self.vector)  # type: ignore[index]
        return types  # type: ignore[return-value]

    def member(self, rows: Rows, given: Mapping[InputSource, Any], varying: Collection[Detail], watch: Watch) -> PyTree:
        """Returns one that stands for all these rows. They agree in every detail that is not `varying`."""
        leaves = [leaf.values[rows[0]] if type(leaf) is Integers else leaf for leaf in self._leaves]
        leaves = [given.get(StackLeaf(position), leaf) for position, leaf in enumerate(leaves)]
        tree = frameworks.named_as_member(self._treedef.unflatten(leaves))
        made: dict[Any, Any] = {}
        nodes = []
        for slot, numbers in enumerate(self.kind.parameters[rows].T):
            # A parameter that a member holds twice is one object.
            key = numbers.tobytes() if numbers[0] < len(self.parameters.each) else slot
            if key not in made:
                node = self.parameters.held[numbers[0]].node(given[v] for v in self.values if v.slot == slot)
                fields = [field for field in varying if isinstance(field, Field) and field.slot == slot]
                others = {field.name: self._stand_in(field, rows, given, watch) for field in fields}
                if others and nnx.is_variable(node):
                    # JAX's caches compare metadata in the order of its names. This ends that before an array's `==`.
                    others["_batch"] = watch.stand_in(None, "batch", object)
                made[key] = with_fields(node, others) if others else node
            nodes.append(made[key])
        return fleshed_out(tree, nodes, self.kind.labels[0])

    def _stand_in(self, field: Field, rows: Rows, given: Mapping[InputSource, Any], watch: Watch) -> Any:
        example = self._metadata(field, rows[0])
        if not self.has_one_structure(field, rows) or (is_leaf(example) and not metadata.is_traceable(example)):
            return watch.stand_in(field, field.name, type(example))
        traced = [given[FieldLeaf(field, position)] for position in metadata.traceable_leaves(example)]
        if isinstance(example, jax.Array) and field.name in self._first[field.slot].children:
            return traced[0]
        return metadata.with_traced_leaves(example, traced, field, field.name, watch)

    def is_common(self, source: InputSource, rows: Rows) -> bool:
        """Whether all these rows have one parameter there, which then need not be copied for each."""
        if not isinstance(source, ParameterValue):
            return False
        numbers = self._held(source)[rows]
        return bool((numbers == numbers[0]).all())

    def places(self, value: ParameterValue, rows: Rows, shape: tuple[int, ...]) -> Int[np.ndarray, "rows ..."]:
        return self.parameters.places(self._held(value)[rows], value.number, shape)

    def stacked(self, source: StackLeaf | FieldLeaf, rows: Rows, shape: tuple[int, ...]) -> Any:
        """Returns the array of each of these rows, cut or padded to `shape`."""
        if isinstance(source, FieldLeaf):
            _, first, inverse = np.unique(self.codes[source.field][rows], return_index=True, return_inverse=True)
            values = [jax.tree.leaves(self._metadata(source.field, row))[source.position] for row in rows[first]]
            return taken(tree_stack(values), inverse.astype(np.int32), 0)
        if source in self.integers:
            return tree_stack([self.integers[source][row] for row in rows])
        leaf = self._leaves[source.position]
        if not np.array_equal(rows, self.rows):
            leaf = taken(leaf, rows.astype(np.int32), 0)
        if source not in self.ragged:
            return leaf
        # The padding is written anew, so that its gradient reaches the edge and an optimizer cannot part the two.
        return with_edges(corner(as_jax(leaf), (len(rows), *shape)), self.ragged[source][rows])

    @functools.cached_property
    def _paths(self) -> tuple[list[str], list[str]]:
        """Of the leaves, and of the slots."""
        member, each = (self.stack, None) if self.segments is None else self.stack
        nodes = jax.tree.leaves_with_path(member, lambda node: type(node) is Slot)
        slots = [jax.tree_util.keystr(keys) for keys, node in nodes if type(node) is Slot]
        return [*leaf_paths(member), *(f"each[segment]{path}" for path in leaf_paths(each))], slots

    def path_of(self, source: InputSource) -> str:
        """Returns where a member holds this input."""
        leaves, slots = self._paths
        if isinstance(source, FieldLeaf):
            return f"{slots[source.field.slot]}.{source.field.name}"
        return leaves[source.position] if isinstance(source, StackLeaf) else slots[source.slot]

    def owners(self, source: InputSource, rows: Rows) -> RowOwners:
        path = self.path_of(source)
        if self.segments is not None and path.startswith("each["):
            return RowOwners(path, "segment", self.segments[rows])
        return RowOwners(path, "member", self.kind.positions[rows])

    def whole(self, skeleton: PyTree = None) -> PyTree:
        """Returns the stack with its parameters and ignored fields. `skeleton` may stand in for the rest."""
        types = [self.type_of(value, None) for value in self.values]
        places = [self.places(value, self.rows, aval.shape) for value, aval in zip(self.values, types, strict=True)]
        found = gathered(self.vector, places) if self.vector is not None else []
        values = iter([_as(array, aval) for array, aval in zip(found, types, strict=True)])
        nodes = []
        for slot, first in enumerate(self._first):
            node = first.node([next(values) for _ in first.types])
            others = {name: repeated(first.metadata[name], len(self.rows), tree_stack) for name in first.children}
            for field in self.codes:
                if isinstance(field, Field) and field.slot == slot:
                    others[field.name] = self._stacked_metadata(field)
            nodes.append(frameworks.named_as_stack(with_fields(node, others) if others else node))
        tree = with_integer_arrays(self.stack) if skeleton is None else skeleton
        return fleshed_out(tree, nodes, self.kind.labels[0], lambda label: repeated(label, len(self.rows), tree_stack))

    def _stacked_metadata(self, field: Field) -> Any:
        values = [self._metadata(field, row) for row in self.rows]
        is_child = field.name in self._first[field.slot].children
        if is_child and all(map(is_data, values)) and len(set(map(type_of, values))) == 1:
            return tree_stack(values)
        return Varying(field.name)


def _as(array: Any, like: Any) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(dtype=like.dtype, weak_type=like.weak_type)
    return device.as_type(array, like.dtype, like.weak_type)

"""Describes the nodes that `shared=` picks. Their values are one flat vector, and the rest of each is its metadata."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from jaxloupe._compat import arrays
from jaxloupe.core.grouping import Numbered
from jaxloupe.frameworks import is_leaf, nnx
from jaxloupe.pytree import device, host
from jaxloupe.pytree.edges import Lengths, clamped_indices
from jaxloupe.pytree.fields import fields, name_of, with_fields
from jaxloupe.pytree.fixed import Fixed
from jaxloupe.pytree.groups.classes import Rows, value_key
from jaxloupe.pytree.leaves import (
    LeafError,
    LeafType,
    as_jax,
    describe,
    is_array,
    is_number,
    refuse_foreign_array,
    type_of,
)
from jaxloupe.pytree.placement import placement_of
from jaxloupe.pytree.skeleton import Ignored

Vector = Inexact[Array, " values"]


def is_float_array(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_float(leaf: Any) -> bool:
    return is_number(leaf) and not isinstance(leaf, int)


class Parameter:
    """Describes one parameter without its values, which are its floating arrays or, if it has none, its floats."""

    def __init__(self, node: Any, value_field_alone: bool = False) -> None:
        """With `value_field_alone`, any array outside the field `value` is metadata."""
        if is_leaf(node) and not is_array(node):
            _refuse_foreign_arrays([node], node)
            raise TypeError(
                f"shared picked {describe(node)}, which has no identity to tie by. Pick the nodes or the arrays"
                " that hold the parameters."
            )
        self.type_name = "Array" if is_array(node) else type(node).__name__
        self.is_variable = nnx.is_variable(node)
        self._value_field_alone = value_field_alone

        leaves, treedef = jax.tree.flatten(node)
        is_value = is_float_array if any(map(is_float_array, leaves)) else is_float
        positions = [position for position, leaf in enumerate(leaves) if is_value(leaf)]
        if value_field_alone:
            paths = [keys for keys, _ in jax.tree.leaves_with_path(node)]
            positions = [position for position in positions if name_of(paths[position][0]) == "value"]
        self._treedef: Any = treedef
        self._value_positions = positions
        self.types = [type_of(leaves[position]) for position in positions]
        """The type of each value."""
        self._other_leaves = list(leaves)
        for position in positions:
            self._other_leaves[position] = None
        _refuse_foreign_arrays(self._other_leaves, node)

        self.metadata: dict[str, Any] = {}
        self.child_metadata: set[str] = set()
        """The names of the metadata that is not static."""
        child_ids = set(map(id, jax.tree.leaves(node, lambda inner: inner is not node)))
        node_fields = {} if is_leaf(node) else fields(node)
        for name, field in node_fields.items():
            is_child = id(field) in child_ids
            if value_field_alone:
                holds_values = name == "value"
            else:
                holds_values = is_child and any(map(is_value, jax.tree.leaves(field)))
            if holds_values:
                continue
            self.metadata[name] = field
            if is_child:
                self.child_metadata.add(name)

    @functools.cached_property
    def value_paths(self) -> list[tuple[Any, ...]]:
        paths = [keys for keys, _ in jax.tree.leaves_with_path(self.build([0] * len(self.types)))]
        return [paths[position] for position in self._value_positions]

    def abstract_values(self, dtype: Any = None) -> list[jax.ShapeDtypeStruct]:
        if dtype is not None:
            return [jax.ShapeDtypeStruct(value.shape, dtype) for value in self.types]
        return [jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak) for value in self.types]

    def for_node(self, node: Any) -> Parameter:
        """Returns the description of another node, whose values are found by the same rule."""
        return Parameter(node, self._value_field_alone)

    def values_of(self, node: Any) -> list[Any]:
        leaves = jax.tree.leaves(node)
        return [leaves[position] for position in self._value_positions]

    def build(self, values: Iterable[Any]) -> Any:
        """Returns a new node with these values."""
        leaves = list(self._other_leaves)
        for position, value in zip(self._value_positions, values, strict=True):
            leaves[position] = value
        return self._treedef.unflatten(leaves)

    def build_without_metadata(self, values: Iterable[Any]) -> Any:
        """Returns the node with these values and blank metadata, so that names and bounds do not tell nodes apart."""
        node = self.build(values)
        names: Iterable[str] = self.metadata
        if self.is_variable:
            node, names = nnx.with_metadata(node, {}), self.child_metadata
        return with_fields(node, dict.fromkeys(names, Ignored(0))) if names else node

    def __reduce__(self) -> tuple[Any, ...]:
        # The structure of an Equinox module does not survive pickling, though the module does.
        return Parameter, (self.build(self.abstract_values()), self._value_field_alone)

    @property
    def key(self) -> Hashable:
        return Fixed((self._treedef, self._other_leaves, self.types))


def _refuse_foreign_arrays(leaves: Sequence[Any], node: Any) -> None:
    try:
        for leaf in leaves:
            if leaf is not None and not is_array(leaf):
                refuse_foreign_array(leaf)
    except LeafError as error:
        raise ValueError(f"tree_group failed at a value of a shared {type(node).__name__}: {error.message}") from None


class ValueOf(NamedTuple):
    """One of a parameter's arrays."""

    parameter: int
    number: int


class Parameters:
    """All the parameters, in the vector's order. It is static: the vector is kept beside it."""

    def __init__(self, entries: Sequence[Parameter], paths: Sequence[str], bare_values: Sequence[ValueOf] = ()) -> None:
        self.entries = entries
        """The parameters. A parameter's *number* is its index here."""
        self.paths = paths
        """Where each was found."""
        self.bare_values = bare_values
        """The arrays that members hold without their parameter, as evermore's modifiers do."""
        self.slot_entries = list(entries)
        """All that a member's slot can hold: the parameters, and then each bare value as a parameter of its own."""
        self.starts: list[list[int]] = []
        """For each of `slot_entries`, where in the vector each of its values starts."""
        self.size = 0

        dtypes = set()
        for parameter in entries:
            self.starts.append([])
            for value in parameter.types:
                self.starts[-1].append(self.size)
                self.size += math.prod(value.shape)
                dtypes.add(value.dtype)
        for number, index in bare_values:
            self.slot_entries.append(Parameter(entries[number].abstract_values()[index]))
            self.starts.append([self.starts[number][index]])
        with jax.numpy_dtype_promotion("standard"):
            self._dtype = jnp.result_type(*dtypes, float)
        self.has_variables = any(parameter.is_variable for parameter in entries)
        self._metadata_codes: dict[Hashable, Rows] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (self.entries, self.paths, self.bare_values)  # Without what is cached.

    def with_dtype_of(self, vector: Vector | None) -> Parameters:
        """Returns the parameters with the dtype of a vector that has been cast, as by `tree_cast`."""
        dtype = getattr(vector, "dtype", self._dtype)
        if dtype == self._dtype or not jnp.issubdtype(dtype, jnp.inexact):
            return self
        cast = [parameter.for_node(parameter.build(parameter.abstract_values(dtype))) for parameter in self.entries]
        return Parameters(cast, self.paths, self.bare_values)

    def with_metadata(self, changed: Mapping[int, dict[str, Any]]) -> Parameters:
        """Returns a copy in which the NNX Variables of these numbers have other metadata."""
        entries = list(self.entries)
        for number, metadata in changed.items():
            variable = entries[number].build(entries[number].abstract_values())
            entries[number] = Parameter(nnx.with_metadata(variable, metadata))
        return Parameters(entries, self.paths, self.bare_values)

    @functools.cached_property
    def key(self) -> Hashable:
        return tuple(parameter.key for parameter in self.entries), tuple(self.paths), tuple(self.bare_values)

    def values_of(self, nodes: Sequence[Any]) -> list[Any]:
        """Returns the values of a node for each parameter, in the vector's order."""
        values = []
        for parameter, node in zip(self.entries, nodes, strict=True):
            values += parameter.values_of(node)
        return values

    def vector_of(self, nodes: Sequence[Any]) -> Vector:
        return join_values(self.values_of(nodes), self._dtype)

    def nodes(self, vector: Vector) -> list[Any]:
        """Returns new parameters with these values."""
        on_host = host.suits_host(vector, len(self.entries))
        source: Any = np.asarray(vector) if on_host else vector

        def value(start: int, like: LeafType) -> Any:
            if isinstance(vector, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak)
            part = source[start : start + math.prod(like.shape)].reshape(like.shape)
            if not on_host:
                return device.as_type(part, like.dtype, like.weak)
            part = part if jnp.issubdtype(like.dtype, jnp.complexfloating) else part.real
            return arrays.from_host([np.array(part, like.dtype)], like.weak, placement_of(vector), copy=False)[0]

        pairs = zip(self.entries, self.starts, strict=False)
        return [parameter.build(map(value, starts, parameter.types)) for parameter, starts in pairs]

    def slot_contents(self, nodes: Sequence[Any]) -> list[Any]:
        """Returns an object for each of `slot_entries`, given one for each parameter."""
        contents = list(nodes)
        for number, index in self.bare_values:
            contents.append(self.entries[number].values_of(nodes[number])[index])
        return contents

    def slot_entries_of(self, number: int) -> list[int]:
        """Returns the indices in `slot_entries` of one parameter and of its bare values."""
        values = enumerate(self.bare_values, len(self.entries))
        return [number, *(index for index, value in values if value.parameter == number)]

    def number_at(self, index: int) -> int:
        """Returns the number of the parameter at an index of the vector."""
        starts = enumerate(self.starts[: len(self.entries)])
        return max(number for number, value_starts in starts if value_starts and value_starts[0] <= index)

    def lengths(self, numbers: Rows, value: int) -> Lengths:
        """Returns the shape of value number `value` for each of these slot entries."""
        return self._tabulate(numbers, lambda number: self.slot_entries[number].types[value].shape)

    def is_weak(self, numbers: Rows, value: int) -> bool:
        return all(self.slot_entries[number].types[value].weak for number in np.unique(numbers))

    def vector_indices(self, numbers: Rows, value: int, shape: tuple[int, ...]) -> Int[np.ndarray, "n ..."]:
        """Returns where in the vector each element of that value is, padded to `shape` by repeating its edge."""
        lengths = self.lengths(numbers, value)
        per_row = (-1, *[1] * len(shape))
        indices = np.zeros((len(numbers), *shape), np.int32)
        for axis, size in enumerate(shape):
            indices = indices * lengths[:, axis].reshape(per_row) + clamped_indices(lengths, axis, size)
        return indices + self._tabulate(numbers, lambda number: self.starts[number][value]).reshape(per_row)

    def metadata_codes(self, name: str, key: Callable[[Any], Hashable] = value_key) -> Rows:
        """Returns a code for each slot entry: equal where this metadata has an equal key, and -1 where it is absent."""
        if (name, key) not in self._metadata_codes:
            code_of = Numbered()
            codes = [
                code_of(key(entry.metadata[name])) if name in entry.metadata else -1 for entry in self.slot_entries
            ]
            self._metadata_codes[name, key] = np.array(codes, np.int32)
        return self._metadata_codes[name, key]

    def metadata_names(self, numbers: Rows) -> list[str]:
        """Returns the names of the metadata that any of these slot entries has."""
        metadata: dict[str, Any] = {}
        for number in np.unique(numbers):
            metadata.update(self.slot_entries[number].metadata)
        return list(metadata)

    @staticmethod
    def _tabulate(numbers: Rows, fun: Callable[[int], Any]) -> Int[np.ndarray, "n ..."]:
        """Returns `fun(number)` for each number, with one call for each distinct one."""
        distinct, inverse = np.unique(numbers, return_inverse=True)
        return np.array([fun(number) for number in distinct.tolist()], np.int32)[inverse]


def join_values(values: Sequence[Any], dtype: Any) -> Vector:
    """Returns the elements of these arrays and numbers as one vector."""
    if any(isinstance(value, jax.ShapeDtypeStruct) for value in values):
        size = sum(math.prod(type_of(value).shape) for value in values)
        return jax.ShapeDtypeStruct((size,), dtype)  # type: ignore[return-value]
    if all(map(host.suits_host, values)):
        flat = np.concatenate([np.empty(0, dtype), *(np.asarray(value, dtype).ravel() for value in values)])
        placement = next(filter(None, map(placement_of, values)), None)
        return arrays.from_host([flat], False, placement, copy=False)[0]
    return device.concatenate([_flat(as_jax(value), dtype) for value in values], 0)


def _flat(value: Any, dtype: Any) -> Vector:
    for axis in range(value.ndim):
        value = device.replicate_axis(value, axis)
    return device.as_type(value, dtype, False).ravel()


def gather_values(vector: Vector, indices: Sequence[Int[np.ndarray, "..."]]) -> list[Inexact[Array, "..."]]:
    """Returns `vector[index]` for each index, by one gather. Each gather is a slow-to-compile scatter in a gradient."""
    if not indices:
        return []
    if isinstance(vector, jax.ShapeDtypeStruct):
        return [vector.update(shape=index.shape) for index in indices]
    if host.suits_host(vector, len(vector)):
        source, placement = np.asarray(vector), placement_of(vector)
        return [arrays.from_host([np.asarray(source[index])], False, placement, copy=False)[0] for index in indices]
    flat = device.take_rows(vector, np.concatenate([index.ravel() for index in indices]))
    parts = jax.lax.split(flat, [index.size for index in indices])
    return [part.reshape(index.shape) for part, index in zip(parts, indices, strict=True)]

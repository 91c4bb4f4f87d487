"""The nodes that `shared=` picks out. Their values are one flat vector, and the rest of each is its metadata."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from jaxloupe._compat import arrays
from jaxloupe.core.grouping import Numbered
from jaxloupe.frameworks import nnx
from jaxloupe.pytree import device, host
from jaxloupe.pytree.edges import Lengths, clamped
from jaxloupe.pytree.fields import fields, is_leaf, name_of, with_fields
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
from jaxloupe.pytree.skeleton import Label

Vector = Inexact[Array, " values"]


def is_float_array(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_float(leaf: Any) -> bool:
    return is_number(leaf) and not isinstance(leaf, int)


class Parameter:
    """All of one node but its values. Those are its floating arrays or, if it has none, its Python floats."""

    def __init__(self, node: Any, value_field_alone: bool = False) -> None:
        """With `value_field_alone`, any array outside the field `value` is metadata."""
        if is_leaf(node) and not is_array(node):
            raise TypeError(
                f"shared picked {describe(node)}, which has no identity to tie by. Pick the nodes or the arrays"
                " that hold the parameters."
            )
        leaves, treedef = jax.tree.flatten(node)
        is_value = is_float_array if any(map(is_float_array, leaves)) else is_float
        self._treedef: Any = treedef
        self.type_name = "Array" if is_array(node) else type(node).__name__
        self.is_variable = nnx.is_variable(node)
        self._places = [place for place, leaf in enumerate(leaves) if is_value(leaf)]
        self._value_field_alone = value_field_alone
        if value_field_alone:
            paths = [keys for keys, _ in jax.tree.leaves_with_path(node)]
            self._places = [place for place in self._places if name_of(paths[place][0]) == "value"]
        self._others = list(leaves)
        for place in self._places:
            self._others[place] = None
        self.types = [type_of(leaves[place]) for place in self._places]
        try:
            for leaf in self._others:
                if not is_array(leaf):
                    refuse_foreign_array(leaf)
        except LeafError as error:
            raise ValueError(
                f"tree_group failed at a value of a shared {type(node).__name__}: {error.message}"
            ) from None

        named = {} if is_leaf(node) else fields(node)
        children = {id(child) for child in jax.tree.leaves(node, lambda inner: inner is not node)}
        with_values = [
            name
            for name, value in named.items()
            if id(value) in children and any(map(is_value, jax.tree.leaves(value)))
        ]
        value_fields = ["value"] if value_field_alone else with_values
        self.metadata = {name: value for name, value in named.items() if name not in value_fields}
        self.children = {name for name, value in self.metadata.items() if id(value) in children}
        """The names of the metadata that is not static."""

    @functools.cached_property
    def value_paths(self) -> list[tuple[Any, ...]]:
        paths = [keys for keys, _ in jax.tree.leaves_with_path(self.node([0] * len(self.types)))]
        return [paths[place] for place in self._places]

    def abstract_values(self, dtype: Any = None) -> list[jax.ShapeDtypeStruct]:
        if dtype is not None:
            return [jax.ShapeDtypeStruct(value.shape, dtype) for value in self.types]
        return [jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak) for value in self.types]

    def of(self, node: Any) -> Parameter:
        """Returns the description of another node, whose values are found by the same rule."""
        return Parameter(node, self._value_field_alone)

    def values_of(self, node: Any) -> list[Any]:
        leaves = jax.tree.leaves(node)
        return [leaves[place] for place in self._places]

    def node(self, values: Iterable[Any]) -> Any:
        leaves = list(self._others)
        for place, value in zip(self._places, values, strict=True):
            leaves[place] = value
        return self._treedef.unflatten(leaves)

    def blank(self, values: Iterable[Any]) -> Any:
        """Without its metadata."""
        node = self.node(values)
        if self.is_variable:
            node = nnx.with_metadata(node, {})
            return with_fields(node, dict.fromkeys(self.children, Label(0))) if self.children else node
        return with_fields(node, dict.fromkeys(self.metadata, Label(0))) if self.metadata else node

    def __reduce__(self) -> tuple[Any, ...]:
        """The structure of an Equinox module does not survive pickling, though the module does."""
        return Parameter, (self.node(self.abstract_values()), self._value_field_alone)

    @property
    def key(self) -> Hashable:
        return Fixed((self._treedef, self._others, self.types))


class ValueOf(NamedTuple):
    """One of a parameter's arrays."""

    parameter: int
    number: int


class Parameters:
    """All the parameters, in the vector's order. It is static: the vector is kept beside it."""

    def __init__(self, each: Sequence[Parameter], paths: Sequence[str], held_values: Sequence[ValueOf] = ()) -> None:
        """`paths` say where each was found. `held_values` are the arrays that members hold without their parameter."""
        self.each, self.paths, self.held_values = each, paths, held_values
        bare = [Parameter(each[number].abstract_values()[index]) for number, index in held_values]
        self.held = [*each, *bare]
        """What a member's slot can hold. A held value is like a parameter that is a bare array."""
        sizes = [[math.prod(value.shape) for value in parameter.types] for parameter in each]
        ends = itertools.accumulate(itertools.chain.from_iterable(sizes), initial=0)
        self.starts = [[next(ends) for _ in values] for values in sizes]
        """For each of `held`, where in the vector each of its values starts."""
        self.size = next(ends)
        self.starts += [[self.starts[number][index]] for number, index in held_values]
        with jax.numpy_dtype_promotion("standard"):
            self._dtype = jnp.result_type(*{value.dtype for parameter in each for value in parameter.types}, float)
        self.has_variables = any(parameter.is_variable for parameter in each)
        self._codes: dict[Hashable, Rows] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (self.each, self.paths, self.held_values)  # Without what is cached.

    def held_in(self, vector: Vector | None) -> Parameters:
        """A vector that has been cast, as by `tree_cast`, gives its dtype to all the values."""
        dtype = getattr(vector, "dtype", self._dtype)
        if dtype == self._dtype or not jnp.issubdtype(dtype, jnp.inexact):
            return self
        cast = [parameter.of(parameter.node(parameter.abstract_values(dtype))) for parameter in self.each]
        return Parameters(cast, self.paths, self.held_values)

    def with_metadata(self, changed: Mapping[int, dict[str, Any]]) -> Parameters:
        """Returns a copy in which the NNX Variables of these numbers have other metadata."""
        each = list(self.each)
        for number, metadata in changed.items():
            each[number] = Parameter(nnx.with_metadata(each[number].node(each[number].abstract_values()), metadata))
        return Parameters(each, self.paths, self.held_values)

    @functools.cached_property
    def key(self) -> Hashable:
        return tuple(parameter.key for parameter in self.each), tuple(self.paths), tuple(self.held_values)

    def vector_of(self, nodes: Sequence[Any]) -> Vector:
        values = [x for parameter, node in zip(self.each, nodes, strict=True) for x in parameter.values_of(node)]
        return joined(values, self._dtype)

    def nodes(self, vector: Vector) -> list[Any]:
        """Returns new parameters with these values."""
        on_host = host.suits_host(vector, len(self.each))
        source: Any = np.asarray(vector) if on_host else vector

        def value(start: int, like: LeafType) -> Any:
            if isinstance(vector, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak)
            part = source[start : start + math.prod(like.shape)].reshape(like.shape)
            if not on_host:
                return device.as_type(part, like.dtype, like.weak)
            part = part if jnp.issubdtype(like.dtype, jnp.complexfloating) else part.real
            return arrays.from_host([np.array(part, like.dtype)], like.weak, placement_of(vector), copy=False)[0]

        pairs = zip(self.each, self.starts, strict=False)
        return [parameter.node(map(value, starts, parameter.types)) for parameter, starts in pairs]

    def with_held_values(self, nodes: Sequence[Any]) -> list[Any]:
        """Returns an object for each of `held`, given one for each parameter."""
        return [*nodes, *(self.each[number].values_of(nodes[number])[index] for number, index in self.held_values)]

    def holdings_of(self, number: int) -> list[int]:
        """Returns the places in `held` of one parameter and of its values."""
        values = enumerate(self.held_values, len(self.each))
        return [number, *(place for place, value in values if value.parameter == number)]

    def number_at(self, place: int) -> int:
        """Of the parameter that has this place in the vector."""
        starts = enumerate(self.starts[: len(self.each)])
        return max(number for number, values in starts if values and values[0] <= place)

    def lengths(self, numbers: Rows, value: int) -> Lengths:
        """The shapes of these parameters' value number `value`."""
        return self._each_once(numbers, lambda number: self.held[number].types[value].shape)

    def is_weak(self, numbers: Rows, value: int) -> bool:
        return all(self.held[number].types[value].weak for number in np.unique(numbers))

    def places(self, numbers: Rows, value: int, shape: tuple[int, ...]) -> Int[np.ndarray, "n ..."]:
        """Where in the vector each element of that value is. A shorter value repeats its edge."""
        lengths = self.lengths(numbers, value)
        column = (-1, *[1] * len(shape))
        places = np.zeros((len(numbers), *shape), np.int32)
        for axis, size in enumerate(shape):
            places = places * lengths[:, axis].reshape(column) + clamped(lengths, axis, size)
        return places + self._each_once(numbers, lambda number: self.starts[number][value]).reshape(column)

    def codes(self, name: str, key: Callable[[Any], Hashable] = value_key) -> Rows:
        """Returns a number for each of `held`, equal where this metadata has an equal key, and -1 without it."""
        if (name, key) not in self._codes:
            number = Numbered()
            codes = [number(key(each.metadata[name])) if name in each.metadata else -1 for each in self.held]
            self._codes[name, key] = np.array(codes, np.int32)
        return self._codes[name, key]

    def names(self, numbers: Rows) -> list[str]:
        return list(dict.fromkeys(name for number in np.unique(numbers) for name in self.held[number].metadata))

    @staticmethod
    def _each_once(numbers: Rows, fun: Callable[[int], Any]) -> Int[np.ndarray, "n ..."]:
        distinct, inverse = np.unique(numbers, return_inverse=True)
        return np.array([fun(number) for number in distinct.tolist()], np.int32)[inverse]


def joined(values: Sequence[Any], dtype: Any) -> Vector:
    """Returns the elements of these arrays and numbers as one vector."""
    if any(isinstance(value, jax.ShapeDtypeStruct) for value in values):
        return jax.ShapeDtypeStruct((sum(math.prod(type_of(value).shape) for value in values),), dtype)  # type: ignore[return-value]
    if all(map(host.suits_host, values)):
        flat = np.concatenate([np.empty(0, dtype), *(np.asarray(value, dtype).ravel() for value in values)])
        placement = next(filter(None, map(placement_of, values)), None)
        return arrays.from_host([flat], False, placement, copy=False)[0]
    return device.concatenate([_flat(as_jax(value), dtype) for value in values], 0)


def _flat(value: Any, dtype: Any) -> Vector:
    for axis in range(value.ndim):
        value = device.whole_along(value, axis)
    return device.as_type(value, dtype, False).ravel()


def gathered(vector: Vector, places: Sequence[Int[np.ndarray, "..."]]) -> list[Inexact[Array, "..."]]:
    """By one gather, since each would be a scatter in the gradient, and those are slow to compile."""
    if not places:
        return []
    if isinstance(vector, jax.ShapeDtypeStruct):
        return [vector.update(shape=own.shape) for own in places]
    if host.suits_host(vector, len(vector)):
        source, placement = np.asarray(vector), placement_of(vector)
        return [arrays.from_host([np.asarray(source[own])], False, placement, copy=False)[0] for own in places]
    flat = device.rows_of(vector, np.concatenate([own.ravel() for own in places]))
    parts = jax.lax.split(flat, [own.size for own in places])
    return [part.reshape(own.shape) for part, own in zip(parts, places, strict=True)]

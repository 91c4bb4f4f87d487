"""Names the parameters and the elements of the vector, and sets values by name."""

from __future__ import annotations

import difflib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe.core.units import first_few
from jaxloupe.frameworks import is_leaf, nnx
from jaxloupe.pytree.groups.parameters import Parameter, Parameters, Vector, gather_values, join_values
from jaxloupe.pytree.leaves import describe, is_array, is_data

NO_PARAMETERS_HINT = "Pass `shared=` to `tree_group` to have parameters."
_MAX_LISTED = 5


def path_text(root: str, keys: Iterable[Any]) -> str:
    """Returns a pytree path as a short name: `jes.low` for `['jes'].low`, and `root[2]` for `[2]`."""
    text = ""
    for key in keys:
        step = _plain_key(key)
        if isinstance(step, str):
            text += f".{step}" if text else step
        else:
            text = f"{text or root}[{step}]"
    return text or root


def _plain_key(key: Any) -> Any:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name
    if isinstance(key, jax.tree_util.SequenceKey):
        return key.idx
    return key.key if isinstance(key, jax.tree_util.DictKey | jax.tree_util.FlattenedIndexKey) else key


class Span(NamedTuple):
    """The part of the vector that has one array of a parameter, or one element of it."""

    start: int
    shape: tuple[int, ...]


class VectorNames:
    """The unique names of the parameters and of their elements. Two parameters of one name get their paths after it."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        declared = list(map(_declared_name, parameters.entries))
        names = [name or path for name, path in zip(declared, parameters.paths, strict=True)]
        # Names that still clash with their paths after them get their numbers too.
        for suffixes in (parameters.paths, range(len(names))):
            for number in _clashing(names, parameters.entries):
                names[number] += f" ({suffixes[number]})"
        self.parameters = names
        """The name of each parameter."""
        self.spans: dict[str, Span] = {}
        """The span of each array of each parameter, by name and in the vector's order."""
        for number, parameter in enumerate(parameters.entries):
            for value, value_type in enumerate(parameter.types):
                name = names[number] + _value_suffix(parameter, value)
                self.spans[name] = Span(parameters.starts[number][value], value_type.shape)

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        labels = []
        for name, span in self.spans.items():
            labels += _labels(name, span.shape)
        return tuple(labels)

    def span(self, name: object) -> Span:
        """Returns the part of the vector that has this name or label."""
        if name in self.spans:
            return self.spans[name]  # type: ignore[index]
        if name in self._indices:
            return Span(self._indices[name], ())
        text = str(name)
        close = [candidate for candidate in self.spans if candidate.startswith((f"{text} (", f"{text}."))]
        close = close or difflib.get_close_matches(text, self.spans, cutoff=0.55)
        if close:
            hint = f"Did you mean {' or '.join(map(repr, close[:_MAX_LISTED]))}?"
        elif self.spans:
            hint = f"The names are {first_few(map(repr, self.spans), _MAX_LISTED)}."
        else:
            hint = NO_PARAMETERS_HINT
        raise ValueError(f"There is no parameter {describe(name)}. {hint}")

    @functools.cached_property
    def _indices(self) -> dict[object, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def by_name(self, nodes: Sequence[Any]) -> dict[str, Any]:
        """Returns the values of these nodes, which are the parameters in order."""
        return dict(zip(self.spans, self._parameters.values_of(nodes), strict=True))

    def checked_parameters(self, nodes: Any) -> Sequence[Any]:
        """Returns `nodes` if it is a sequence with a node like each parameter, and raises otherwise."""
        entries = self._parameters.entries
        if not isinstance(nodes, list | tuple) or len(nodes) != len(entries):
            given = f"a {type(nodes).__name__} of {len(nodes)}" if isinstance(nodes, list | tuple) else describe(nodes)
            raise TypeError(
                f"with_values takes a dict by name, or {len(entries)} parameters like `shared`, not {given}."
            )
        for name, parameter, node in zip(self.parameters, entries, nodes, strict=True):
            if is_leaf(node) and not is_array(node):
                raise TypeError(f"with_values takes numbers in a dict by name, but got {describe(node)} in a list.")
            other = parameter.for_node(node)
            other_name = _declared_name(other)
            if other.value_paths != parameter.value_paths or other_name != _declared_name(parameter):
                given = f"{other.type_name} {other_name!r}" if other_name else other.type_name
                raise ValueError(f"with_values needs parameters like `shared`, in order, but got {given} for {name!r}.")
        return nodes

    def updated(self, vector: Vector, values: Mapping[str, Any]) -> Vector:
        """Returns `vector` with other values at these names or labels."""
        indices, new_values = [], []
        for name, value in values.items():
            start, shape = self.span(name)
            indices.append(np.arange(start, start + math.prod(shape)))
            new_values.append(_checked_value(value, name, shape, vector.dtype))
        if not new_values:
            return vector
        changed = np.concatenate(indices)
        set_twice = np.flatnonzero(np.bincount(changed) > 1)
        if len(set_twice):
            raise ValueError(f"with_values got two values for {self.labels[set_twice[0]]!r}.")
        # The new values go after the old vector, and one gather picks each element from either.
        sources = np.arange(len(vector), dtype=np.int32)
        sources[changed] = len(vector) + np.arange(len(changed))
        return gather_values(join_values([vector, *new_values], vector.dtype), [sources])[0]


def _declared_name(parameter: Parameter) -> str:
    name = parameter.metadata.get("name")
    return name if isinstance(name, str) else ""


def _value_suffix(parameter: Parameter, value: int) -> str:
    """Returns the path to one of a parameter's arrays, or "" if the parameter's name says enough."""
    keys = parameter.value_paths[value]
    if keys and _plain_key(keys[0]) == "value":
        keys = keys[1:]
    if not keys or (len(parameter.types) == 1 and _declared_name(parameter)):
        return ""
    return path_text("", ["_", *keys]).removeprefix("_")  # A first step makes the others start with a dot.


def _labels(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)] if shape else [name]


def _clashing(names: Sequence[str], parameters: Sequence[Parameter]) -> list[int]:
    """Returns the numbers of the parameters whose name is that of another, or could be a label of another."""
    full_names = []
    for name, parameter in zip(names, parameters, strict=True):
        full_names.append([name + _value_suffix(parameter, value) for value in range(len(parameter.types))])
    counts = Counter(itertools.chain.from_iterable(full_names))

    def clashes(name: str) -> bool:
        return counts[name] > 1 or (name.endswith("]") and name.rpartition("[")[0] in counts)

    return [number for number, group in enumerate(full_names) if any(map(clashes, group))]


def _checked_value(value: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns `value` as an array of this shape. One number serves for all the elements."""
    if nnx.is_variable(value):
        value = value.get_raw_value()
    if isinstance(value, list | tuple):
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
    if not is_data(value):
        raise TypeError(f"with_values needs a number or an array for {name!r}, not {describe(value)}.")
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"with_values got a complex value for {name!r}, but the parameters are real.")
    if np.shape(value) not in (shape, ()):
        raise ValueError(f"with_values needs the shape {shape} for {name!r}, but got {np.shape(value)}.")
    return jnp.broadcast_to(value, shape) if isinstance(value, jax.Array) else np.broadcast_to(value, shape)

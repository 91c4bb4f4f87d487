"""Names for the parameters and for the elements of the vector, and setting values by name."""

from __future__ import annotations

import difflib
import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe.core.units import first_few
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.fields import is_leaf
from jaxloupe.pytree.groups.parameters import Parameter, Parameters, Vector, gathered, joined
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
    """Two parameters of one name get their paths after it, so every name and every label is there once."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        declared = list(map(_declared_name, parameters.each))
        names = [name or path for name, path in zip(declared, parameters.paths, strict=True)]
        for suffixes in (parameters.paths, range(len(names))):
            for number in _clashing(names, parameters.each):
                names[number] += f" ({suffixes[number]})"
        self.parameters = names
        """One for each parameter."""
        self.spans: dict[str, Span] = {}
        """One for each array of each parameter, in the vector's order."""
        for number, parameter in enumerate(parameters.each):
            for value, value_type in enumerate(parameter.types):
                name = names[number] + _value_suffix(parameter, value)
                self.spans[name] = Span(parameters.starts[number][value], value_type.shape)

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for name, span in self.spans.items() for label in _labels(name, span.shape))

    def span(self, name: object) -> Span:
        """Returns the part of the vector that has this name or label."""
        if name in self.spans:
            return self.spans[name]  # type: ignore[index]
        if name in self._places:
            return Span(self._places[name], ())
        text = str(name)
        close = [known for known in self.spans if known.startswith((f"{text} (", f"{text}."))]
        close = close or difflib.get_close_matches(text, self.spans, cutoff=0.55)
        if close:
            hint = f"Did you mean {' or '.join(map(repr, close[:_MAX_LISTED]))}?"
        elif self.spans:
            hint = f"The names are {first_few(map(repr, self.spans), _MAX_LISTED)}."
        else:
            hint = NO_PARAMETERS_HINT
        raise ValueError(f"There is no parameter {describe(name)}. {hint}")

    @functools.cached_property
    def _places(self) -> dict[object, int]:
        return {label: place for place, label in enumerate(self.labels)}

    def by_name(self, nodes: Sequence[Any]) -> dict[str, Any]:
        """Returns the values of these nodes, which are the parameters in order."""
        pairs = zip(self._parameters.each, nodes, strict=True)
        return dict(zip(self.spans, (x for parameter, node in pairs for x in parameter.values_of(node)), strict=True))

    def checked_parameters(self, nodes: Any) -> Sequence[Any]:
        """Refuses anything but a sequence with a node like each parameter."""
        each = self._parameters.each
        if not isinstance(nodes, list | tuple) or len(nodes) != len(each):
            found = f"a {type(nodes).__name__} of {len(nodes)}" if isinstance(nodes, list | tuple) else describe(nodes)
            raise TypeError(f"with_values takes a dict by name, or {len(each)} parameters like `shared`, not {found}.")
        for name, parameter, node in zip(self.parameters, each, nodes, strict=True):
            if is_leaf(node) and not is_array(node):
                raise TypeError(f"with_values takes numbers in a dict by name, but got {describe(node)} in a list.")
            other = parameter.of(node)
            if other.value_paths != parameter.value_paths or _declared_name(other) != _declared_name(parameter):
                found = f"{other.type_name} {_declared_name(other)!r}" if _declared_name(other) else other.type_name
                raise ValueError(f"with_values needs parameters like `shared`, in order, but got {found} for {name!r}.")
        return nodes

    def updated(self, vector: Vector, values: Mapping[str, Any]) -> Vector:
        """Returns `vector` with other values at these names or labels."""
        places, parts = [], []
        for name, value in values.items():
            start, shape = self.span(name)
            places.append(np.arange(start, start + math.prod(shape)))
            parts.append(_checked(value, name, shape, vector.dtype))
        if not parts:
            return vector
        sources = np.arange(len(vector), dtype=np.int32)
        changed = np.concatenate(places)
        for place in np.flatnonzero(np.bincount(changed) > 1):
            raise ValueError(f"with_values got two values for {self.labels[place]!r}.")
        sources[changed] = len(vector) + np.arange(len(changed))
        return gathered(joined([vector, *parts], vector.dtype), [sources])[0]


def _declared_name(parameter: Parameter) -> str:
    name = parameter.metadata.get("name")
    return name if isinstance(name, str) else ""


def _value_suffix(parameter: Parameter, value: int) -> str:
    """The path to one of a parameter's arrays, where that says something."""
    keys = parameter.value_paths[value]
    if keys and _plain_key(keys[0]) == "value":
        keys = keys[1:]
    if not keys or (len(parameter.types) == 1 and _declared_name(parameter)):
        return ""
    return path_text("", ["_", *keys]).removeprefix("_")


def _labels(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)] if shape else [name]


def _clashing(names: Sequence[str], parameters: Sequence[Parameter]) -> list[int]:
    """Returns the numbers of the parameters whose name is that of another, or could be a label of another."""
    full_names = [
        [name + _value_suffix(parameter, value) for value in range(len(parameter.types))]
        for name, parameter in zip(names, parameters, strict=True)
    ]
    counts = Counter(name for group in full_names for name in group)

    def clashes(name: str) -> bool:
        return counts[name] > 1 or (name.endswith("]") and name.rpartition("[")[0] in counts)

    return [number for number, group in enumerate(full_names) if any(map(clashes, group))]


def _checked(value: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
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

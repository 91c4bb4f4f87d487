"""The modules and arrays inside any object of the user's."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator

import jax
import numpy as np

from jaxloupe import frameworks
from jaxloupe.call.leaves import Leaf, nnx_path_of, walk
from jaxloupe.frameworks import hijax, nnx

# Most attributes of a layer are these, and Flax's `isinstance` is slow.
_SETTINGS = {type(None), bool, int, float, str, types.FunctionType}


def contents_of(tree: object) -> list[Leaf]:
    """Returns the modules and arrays in a pytree or an NNX graph, itself included."""
    # Any object of the user's comes by here: a dict with unsortable keys, a module half way through its __init__.
    # That it cannot be walked is no fault of the call.
    with contextlib.suppress(Exception):
        return list(_walked(tree))
    return []


def _walked(tree: object) -> Iterator[Leaf]:
    nnx_types, wanted = nnx.node_types(), (jax.Array, np.ndarray, *frameworks.module_types())
    for node in walk(Leaf(0, (), (), tree), nnx_types)[0]:
        if type(node.value) in _SETTINGS:
            continue
        if isinstance(node.value, nnx_types):
            for parts, inner in nnx.walk(node.value):
                if type(inner) in _SETTINGS:
                    continue
                value = hijax.readable(inner).get_raw_value() if nnx.is_variable(inner) else inner
                if isinstance(value, wanted):
                    yield Leaf(0, node.keys, node.path + nnx_path_of(parts), value, node.inside, (parts, inner))
        elif isinstance(node.value, wanted):
            yield node

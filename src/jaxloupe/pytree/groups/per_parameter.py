"""`Groups.map_shared`. The parameters are grouped as members are, and the results are laid out as the vector is."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxloupe.core.grouping import grouped
from jaxloupe.frameworks import is_leaf
from jaxloupe.pytree import device
from jaxloupe.pytree.groups import results
from jaxloupe.pytree.groups.batches import batches_of
from jaxloupe.pytree.groups.inputs import Inputs
from jaxloupe.pytree.groups.kinds import Kind
from jaxloupe.pytree.groups.parameters import Parameter, Parameters, Vector
from jaxloupe.pytree.groups.running import BatchJob, run_jobs
from jaxloupe.pytree.groups.sorter import Sorter
from jaxloupe.pytree.groups.tracing import Batch, MemberCall
from jaxloupe.pytree.groups.varying import Varying
from jaxloupe.pytree.leaves import describe, is_data
from jaxloupe.pytree.skeleton import Slot, fill_skeleton

_kinds_cache = weakref.WeakKeyDictionary[Parameters, list[Kind]]()
"""A fit traces several times, and sorting thousands of parameters takes longer than tracing for them."""


def batches_for(parameters: Parameters, vector: Vector, call: MemberCall) -> list[Batch]:
    batches = []
    for inputs in _as_members(parameters, vector):
        example = parameters.entries[inputs.kind.positions[0]]
        if example.types:
            batches += batches_of([inputs], call.wrapped(_for_each_element(call.fn, example)))
    return batches


def _as_members(parameters: Parameters, vector: Vector) -> list[Inputs]:
    """Returns the parameters sorted into kinds, as members that each consist of one slot."""
    if parameters not in _kinds_cache:
        forms = Sorter(broadcast=False, pad=True).forms_of(parameters.entries)
        by_form = [np.array(numbers, np.int32) for numbers in grouped(range(len(forms)), forms.__getitem__).values()]
        _kinds_cache[parameters] = [Kind(numbers, numbers[:, None], {}, [()]) for numbers in by_form]
    return [
        Inputs(kind, Slot(0), parameters, vector, parameters.entries[kind.positions[0]].type_name)
        for kind in _kinds_cache[parameters]
    ]


def _for_each_element(fn: Callable[..., PyTree], example: Parameter) -> Callable[..., PyTree]:
    """Wraps `fn` so that each part of its result is a vector, with an entry for each element of the parameter."""

    def values_of(node: Any) -> list[Any]:
        # By path, since stand-ins for metadata shift the positions of leaves.
        leaves = dict(jax.tree.leaves_with_path(node))
        return [leaves.get(path) for path in example.value_paths]

    def flat_fn(parameter: Any, *args: Any) -> PyTree:
        shapes = [jnp.shape(value) for value in values_of(parameter)]

        def is_like_parameter(node: Any) -> bool:
            if type(node) is not type(parameter) or is_leaf(node):
                return False
            return all(value is not None for value in values_of(node))

        def flatten_part(part: Any) -> Shaped[Array, " elements"]:
            values = values_of(part) if is_like_parameter(part) else [part] * len(shapes)
            return jnp.concatenate([_broadcast(x, shape).ravel() for x, shape in zip(values, shapes, strict=True)])

        def is_part(node: Any) -> bool:
            return node is None or issubclass(type(node), Varying) or is_like_parameter(node)

        return jax.tree.map(flatten_part, fn(parameter, *args), is_leaf=is_part)

    return flat_fn


def _broadcast(value: Any, shape: tuple[int, ...]) -> Shaped[Array, "..."]:
    if not issubclass(type(value), Varying) and not is_data(value):
        hint = " For a missing bound, give `np.inf`." if value is None else ""
        raise TypeError(f"The function of map_shared must give numbers, not {describe(value)}.{hint}")
    return jnp.broadcast_to(jnp.asarray(value), shape)


def run_in_vector_order(batches: Sequence[Batch], parameters: Parameters, vector: Vector, call: MemberCall) -> PyTree:
    """Runs the batches, and returns each array of their result in the vector's order."""
    results.check_alike(batches, call)
    # A padded batch has more entries than its parameters have elements, and a gather leaves those out.
    sizes = [sum(math.prod(value.shape) for value in parameter.types) for parameter in parameters.entries]
    batch_results = run_jobs([BatchJob(batch, batch.rows) for batch in batches], vector)
    vectors = []
    for parts in zip(*batch_results, strict=True):
        sources, offset = np.zeros(parameters.size, np.int32), 0
        for batch, part in zip(batches, parts, strict=True):
            for row, number in enumerate(batch.positions.tolist()):
                start, first = parameters.starts[number][0], offset + row * part.shape[1]
                sources[start : start + sizes[number]] = np.arange(first, first + sizes[number])
            offset += part.size
        vectors.append(device.take_rows(jnp.concatenate([part.ravel() for part in parts]), sources))
    return fill_skeleton(batches[0].treedef.unflatten(vectors))

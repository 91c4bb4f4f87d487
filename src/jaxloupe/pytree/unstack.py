"""`tree_unstack` and `tree_take`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxloupe import frameworks
from jaxloupe._compat import arrays
from jaxloupe.frameworks.axes import indexing
from jaxloupe.pytree import device, host
from jaxloupe.pytree.axes import existing_axis, integer_axis
from jaxloupe.pytree.edges import Lengths
from jaxloupe.pytree.leaves import LeafError, as_jax, describe, is_array, leaf_paths, refuse_foreign_array
from jaxloupe.pytree.members import error_at_leaf, place
from jaxloupe.pytree.placement import after_axis_change, fit_to_shape, jit_with_placement, placement_of
from jaxloupe.pytree.ties import tie_restorer


class Stacked:
    """A pytree whose arrays all have the same length along one axis."""

    def __init__(self, tree: PyTree, axis: int, function: str) -> None:
        self._tree, self._function = tree, function
        self.leaves, treedef = jax.tree.flatten(tree)
        self._treedef: Any = treedef
        self.axes: dict[int, int] = {}
        """The members' axis in each array, by the array's position among the leaves."""
        self.length: int | None = None
        axis = integer_axis(axis)
        for position, leaf in enumerate(self.leaves):
            try:
                if not is_array(leaf):
                    refuse_foreign_array(leaf)
                    continue
                self.axes[position] = existing_axis(axis, leaf.shape)
            except LeafError as error:
                raise error_at_leaf(error, tree, position, function) from None
            if self.length not in (None, leaf.shape[axis]):
                paths = leaf_paths(tree)
                raise ValueError(
                    f"{function} needs arrays of one length along axis {axis}, but"
                    f" {place(paths[min(self.axes)])} has {self.length}"
                    f" and {place(paths[position])} has {leaf.shape[axis]}."
                )
            self.length = leaf.shape[axis]

    def required_length(self) -> int:
        if self.length is None:
            raise ValueError(f"{self._function} found no arrays in this tree, so it has no members to count.")
        return self.length

    def map(self, fun: Callable[[Any, int], Any]) -> dict[int, Any]:
        """Returns `fun(array, axis)` for each array, by its position among the leaves."""
        results = {}
        for position, axis in self.axes.items():
            try:
                results[position] = fun(self.leaves[position], axis)
            except LeafError as error:
                raise error_at_leaf(error, self._tree, position, self._function) from None
        return results

    def with_arrays(self, changed: dict[int, Any], index_rank: int | None) -> PyTree:
        """Returns the tree with other arrays, which were picked by an index of this rank, or by a slice if None."""
        tree = self._treedef.unflatten([changed.get(i, leaf) for i, leaf in enumerate(self.leaves)])
        if index_rank is not None:
            tree = frameworks.with_axes_named(
                tree, lambda i: indexing(len(self.leaves[i].shape), self.axes[i], index_rank)
            )
        return self._restore_ties(tree)

    @functools.cached_property
    def _restore_ties(self) -> Callable[[PyTree], PyTree]:
        return tie_restorer(self._tree, [self.leaves])

    def members(self, count: int, lengths: Mapping[int, Lengths] | None = None) -> list[PyTree]:
        """Returns the `count` members. `lengths` has their shapes before padding, for the leaves that are padded."""
        if not count:
            return []
        rows = self.map(_unstack_leaf)
        for position, shapes in (lengths or {}).items():
            pairs = zip(rows[position], shapes.tolist(), strict=True)
            rows[position] = [crop(row, tuple(shape)) for row, shape in pairs]
        # Flax's axis names are a part of the structure, so they are updated once, on the first member.
        first_member = self.with_arrays({position: row[0] for position, row in rows.items()}, 0)
        treedef: Any = jax.tree.structure(first_member)
        columns = [rows.get(i) or itertools.repeat(leaf, count) for i, leaf in enumerate(self.leaves)]
        members = zip(*columns, strict=True) if columns else [()] * count
        return [self._restore_ties(treedef.unflatten(leaves)) for leaves in members]


def tree_unstack(tree: PyTree, *, axis: int = 0) -> list[PyTree]:
    """Returns one pytree for each position along `axis`. It is the inverse of `tree_stack`.

    Leaves that are not arrays go to every member as they are.

    Examples:
        >>> jl.tree_unstack({"mu": jnp.array([1.0, 2.0]), "name": "signal"})
        [{'mu': Array(1., dtype=float32), 'name': 'signal'}, {'mu': Array(2., dtype=float32), 'name': 'signal'}]
    """
    stacked = Stacked(tree, axis, "tree_unstack")
    return stacked.members(stacked.required_length())


def _unstack_leaf(leaf: Any, axis: int) -> Sequence[Any]:
    length = leaf.shape[axis]
    if isinstance(leaf, jax.ShapeDtypeStruct) or leaf.dtype == jax.dtypes.float0:
        return [take_leaf(leaf, 0, axis)] * length
    leaf = as_jax(leaf)
    if isinstance(leaf, jax.core.Tracer):
        return device.unstack_traced(device.replicate_axis(leaf, axis), axis)
    placement = placement_of(leaf)
    if host.suits_host(leaf, length):
        rows = np.moveaxis(np.asarray(leaf), axis, 0)
        # Iterating over a vector would give NumPy scalars, and not arrays.
        row_list = list(rows) if rows.ndim > 1 else [rows[i, ...] for i in range(length)]
        return arrays.from_host(row_list, leaf.weak_type, placement, copy=True)
    with arrays.outside_any_trace():
        return device.unstack(
            device.replicate_axis(leaf, axis), axis, after_axis_change(placement, indexing(leaf.ndim, axis, 0))
        )


def crop(leaf: Any, shape: tuple[int, ...]) -> Any:
    """Returns the leading corner of a leaf that has this shape."""
    if leaf.shape == shape:
        return leaf
    placement = fit_to_shape(placement_of(leaf), shape)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(shape=shape, sharding=placement)
    if leaf.dtype == jax.dtypes.float0:
        return np.zeros(shape, leaf.dtype)
    if isinstance(leaf, jax.core.Tracer):
        return _sliced(leaf, shape)
    if host.suits_host(leaf, leaf.shape[0]):
        values = np.array(np.asarray(leaf)[tuple(map(slice, shape))])
        return arrays.from_host([values], getattr(leaf, "weak_type", False), placement, copy=False)[0]
    with arrays.outside_any_trace():
        return jit_with_placement(_sliced, placement, static_argnums=1)(leaf, shape)


def _sliced(array: Any, shape: tuple[int, ...]) -> Any:
    for axis, size in enumerate(shape):
        if size < array.shape[axis]:
            array = device.replicate_axis(array, axis)
    return jax.lax.slice(array, (0,) * len(shape), shape)


def tree_take(tree: PyTree, index: int | slice | ArrayLike | Sequence[int], *, axis: int = 0) -> PyTree:
    """Picks members out of a stacked pytree.

    Args:
        tree: As `tree_stack` returns it.
        index: An integer gives one member. A slice, or an array or list of integers or of bools, gives a stack.
            It may be traced, and is then clamped as in `array[index]`.
        axis: The axis along which the tree is stacked.

    Raises:
        IndexError: A concrete index is out of range.

    Examples:
        >>> jl.tree_take({"mu": jnp.array([1.0, 2.0, 3.0]), "name": "signal"}, [2, 0])
        {'mu': Array([3., 1.], dtype=float32), 'name': 'signal'}
    """
    stacked = Stacked(tree, axis, "tree_take")
    checked = _checked_index(index, stacked.required_length())
    rank = None if isinstance(checked, slice) else np.ndim(checked)
    return stacked.with_arrays(stacked.map(lambda leaf, axis: take_leaf(leaf, checked, axis)), rank)


def _checked_index(index: Any, length: int) -> Any:
    if isinstance(index, slice):
        range(length)[index]  # Python's own errors for a bad slice are the clearest.
        return index
    if isinstance(index, list | tuple | range) and any(isinstance(i, jax.core.Tracer) for i in index):
        index = jnp.asarray(index)
    if isinstance(index, jax.core.Tracer):
        if jnp.issubdtype(index.dtype, jnp.integer):
            return index
        raise TypeError(f"A traced index must hold integers, but this one is {describe(index)}.")
    array = np.asarray(index)
    if array.dtype == bool and array.ndim == 1:
        if len(array) != length:
            raise IndexError(f"A mask of {len(array)} bools does not fit a stack of {length} members.")
        return np.flatnonzero(array).astype(np.int32)
    if array.size and array.dtype.kind not in "iu" and type(index) is not int:
        raise TypeError(f"index must be an integer, a slice, or an array of integers or bools, not {describe(index)}.")
    for extreme in (array.min(), array.max()) if array.size else ():
        if not -length <= operator.index(extreme) < length:
            raise IndexError(f"Index {extreme} is out of range for a stack of {length} members.")
    return array.astype(np.int32)


def take_leaf(leaf: Any, index: Any, axis: int) -> Any:
    """Indexes a leaf along one axis, and keeps its placement. A concrete index must be in range."""
    if isinstance(index, slice):
        index_shape: tuple[int, ...] = (len(range(leaf.shape[axis])[index]),)
    else:
        index_shape = np.shape(index)
    shape = (*leaf.shape[:axis], *index_shape, *leaf.shape[axis + 1 :])
    placement = after_axis_change(placement_of(leaf), indexing(len(leaf.shape), axis, len(index_shape)))
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=placement, weak_type=leaf.weak_type)
    if leaf.dtype == jax.dtypes.float0:
        return np.zeros(shape, leaf.dtype)

    leaf = as_jax(leaf)
    if isinstance(leaf, jax.core.Tracer) or isinstance(index, jax.core.Tracer):
        is_single_index = isinstance(index, np.ndarray) and not index_shape
        return _indexed(leaf, int(index) if is_single_index else index, axis)
    if isinstance(index, slice):
        index = np.arange(*index.indices(leaf.shape[axis]), dtype=np.int32)
    if host.suits_host(leaf, leaf.shape[axis]):
        taken = np.asarray(np.take(np.asarray(leaf), index, axis))
        return arrays.from_host([taken], leaf.weak_type, placement, copy=False)[0]
    with arrays.outside_any_trace(), jax.transfer_guard_host_to_device("allow"):
        return jit_with_placement(_indexed, placement, static_argnums=2)(leaf, index, axis)


def _indexed(array: Any, index: Any, axis: int) -> Any:
    return device.index_along(device.replicate_axis(array, axis), index, axis)

"""`tree_group` and `Groups`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxloupe._compat import frameworks
from jaxloupe.pytree.concatenate import concatenated
from jaxloupe.pytree.diff import differences
from jaxloupe.pytree.fixed import Fixed, fixed, unfixed
from jaxloupe.pytree.leaves import inside_equinox_module, is_data, type_of
from jaxloupe.pytree.members import Members, listed
from jaxloupe.pytree.placement import replacing, with_nnx_axes
from jaxloupe.pytree.stack import broadcast_shape, stacked_members
from jaxloupe.pytree.unstack import Stacked, tree_take

_Positions = tuple[bytes, ...]
"""The members of each stack. As bytes, which jit can hash and compare at once however many there are."""


@jax.tree_util.register_pytree_with_keys_class
class Groups:
    """A mixed list of pytrees, as one stack for each kind. `tree_group` makes one.

    It is a pytree whose leaves are the stacks' arrays alone, so it passes through `jax.jit`, `jax.grad` and
    Optax as it is. What was not stacked, such as a function or a module's setting that is equal in all
    members, goes along unchanged, into gradients too.
    """

    def __init__(self, fixed_stacks: tuple[PyTree, ...], positions: _Positions) -> None:
        self._fixed_stacks = fixed_stacks
        self._positions = positions

    @property
    def stacks(self) -> tuple[PyTree, ...]:
        """One stacked pytree for each kind, in the order the kinds first appear. Editing them changes nothing
        here until they are given to `replace`."""
        return unfixed(self._fixed_stacks)

    @property
    def indices(self) -> tuple[Int[np.ndarray, " n"], ...]:
        """For each stack, the positions of its members in the original list."""
        return tuple(np.frombuffer(positions, np.int32) for positions in self._positions)

    def replace(self, stacks: Iterable[PyTree]) -> Groups:
        """The same grouping with other stacks, which must be as many and as long."""
        new = tuple(listed(stacks, "Groups.replace"))
        if len(new) != len(self._positions):
            raise ValueError(f"Groups.replace needs {len(self._positions)} stacks, one a kind, but got {len(new)}.")
        for number, (stack, indices) in enumerate(zip(new, self.indices, strict=True)):
            length = Stacked(stack, 0, f"Groups.replace, in stack {number},").length
            if length not in (None, len(indices)):
                raise ValueError(f"Stack {number} must have {len(indices)} members, but its arrays have {length}.")
        return Groups(fixed(new), self._positions)

    def ungroup(self) -> list[PyTree]:
        """The members as a list, in their original order."""
        members: list[PyTree] = [None] * sum(map(len, self.indices))
        for stack, indices in zip(self.stacks, self.indices, strict=True):
            found = Stacked(stack, 0, "Groups.ungroup").members(len(indices))
            for index, member in zip(indices.tolist(), found, strict=True):
                members[index] = member
        return members

    def map(self, fn: Callable[..., PyTree], /, *shared: Any, batch_size: int | None = None) -> PyTree:
        """`fn(member, *shared)` for every member, stacked in the original order, by one `vmap` for each kind.

        Args:
            fn: Must give the same structure and shapes for every kind.
            *shared: Passed to every call as they are.
            batch_size: Run this many members at a time, in a loop, to bound the memory taken.
        """
        if batch_size is not None and operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")

        def one(member: PyTree) -> PyTree:
            member = unfixed(member)
            leaves = jax.tree.leaves(member)
            member = with_nnx_axes(member, lambda i: (leaves[i].ndim + 1, replacing(0, 0)))
            return fixed(frameworks.with_traced_attributes_as_data(fn(member, *shared)), is_data)

        indices, results = self.indices, []
        for stack, own in zip(self._fixed_stacks, indices, strict=True):
            if batch_size is None or batch_size >= len(own) or not jax.tree.leaves(stack):
                results.append(unfixed(jax.vmap(one, axis_size=len(own))(stack)))
            else:
                results.append(unfixed(jax.lax.map(one, stack, batch_size=batch_size)))
        _check_alike(results, indices)
        joined = concatenated(Members(results, "Groups.map", [int(own[0]) for own in indices]), 0)
        order = np.concatenate(indices)
        is_in_order = bool(np.all(order[:-1] < order[1:]))
        has_arrays = any(map(is_data, jax.tree.leaves(joined)))
        return tree_take(joined, np.argsort(order)) if has_arrays and not is_in_order else joined

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Positions]:
        return [(jax.tree_util.GetAttrKey("stacks"), self._fixed_stacks)], self._positions

    @classmethod
    def tree_unflatten(cls, positions: _Positions, children: Sequence[Any]) -> Groups:
        return cls(children[0], positions)

    def __repr__(self) -> str:
        kinds = zip(self.indices, self._fixed_stacks, strict=True)
        return f"<Groups: {', '.join(f'{len(own)} × {type(stack).__name__}' for own, stack in kinds)}>"


def _check_alike(results: Sequence[PyTree], indices: Sequence[np.ndarray]) -> None:
    def for_one_member(result: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) if is_data(x) else x, result)

    for result, own in zip(results[1:], indices[1:], strict=True):
        for found in differences(for_one_member(results[0]), for_one_member(result), ("structure", "static", "shape")):
            raise ValueError(
                f"Groups.map stacks its function's results, but `result{found.path}` has the {found.kind}"
                f" {found.left} for member {indices[0][0]} and {found.right} for member {own[0]}."
                " Broadcast or pad them inside the function."
            )


def tree_group(trees: Iterable[PyTree], *, broadcast_leaves: bool = False) -> Groups:
    """Sorts a mixed list of pytrees into kinds, and stacks each kind.

    Two members are of one kind if they agree in structure, static fields, shapes, dtypes and the leaves that
    cannot be stacked. Bools inside Equinox modules must agree too, since code branches on them.

    Args:
        trees: Any iterable of pytrees, with at least one.
        broadcast_leaves: Put members whose shapes broadcast into one kind. They keep the broadcast shapes.

    Examples:
        >>> groups = jl.tree_group([{"scale": 2.0}, {"shift": 1.0}, {"scale": 3.0}])
        >>> [positions.tolist() for positions in groups.indices]
        [[0, 2], [1]]
        >>> groups.map(lambda m, x: x * m.get("scale", 1) + m.get("shift", 0), 10.0).tolist()
        [20.0, 11.0, 30.0]
    """
    members = listed(trees, "tree_group")
    kinds = _kinds(members, broadcast_leaves)
    stacks = [
        stacked_members(Members([members[i] for i in kind], "tree_group", kind), broadcast_leaves) for kind in kinds
    ]
    return Groups(fixed(tuple(stacks)), tuple(np.array(kind, np.int32).tobytes() for kind in kinds))


class _Structure:
    """A treedef as a dict key, even if its static fields are arrays."""

    def __init__(self, tree: PyTree, treedef: Any) -> None:
        self.tree, self._treedef = tree, treedef

    @functools.cached_property
    def in_module(self) -> list[bool]:
        return list(inside_equinox_module(self.tree))

    def __hash__(self) -> int:
        return hash(self._treedef)

    def __eq__(self, other: Any) -> bool:
        try:
            return bool(self._treedef == other._treedef)
        except (ValueError, TypeError):
            return not any(differences(self.tree, other.tree, ("structure", "static")))


def _kinds(members: Sequence[PyTree], broadcast: bool) -> list[list[int]]:
    structures: dict[_Structure, _Structure] = {}
    by_signature: dict[Hashable, dict[tuple[tuple[int, ...], ...], list[int]]] = {}
    for index, member in enumerate(members):
        leaves, treedef = jax.tree.flatten(member)
        structure = _Structure(member, treedef)
        structure = structures.setdefault(structure, structure)
        marks: list[Hashable] = [id(structure)]
        shapes = []
        for position, leaf in enumerate(leaves):
            if not is_data(leaf) or (type(leaf) is bool and structure.in_module[position]):
                marks.append(Fixed(leaf))
            else:
                shape, dtype, _ = type_of(leaf)
                marks.append(dtype)
                shapes.append(shape)
        by_signature.setdefault(tuple(marks), {}).setdefault(tuple(shapes), []).append(index)
    kinds = (_broadcastable(by_shapes) if broadcast else by_shapes.values() for by_shapes in by_signature.values())
    return sorted(kind for found in kinds for kind in found)


def _broadcastable(by_shapes: dict[tuple[tuple[int, ...], ...], list[int]]) -> list[list[int]]:
    """Each set of shapes joins the first kind that it broadcasts with."""
    kinds: list[tuple[list[Any], list[int]]] = []
    for shapes, indices in by_shapes.items():
        for common, members in kinds:
            widened = list(map(broadcast_shape, common, shapes))
            if None not in widened:
                common[:] = widened
                members += indices
                break
        else:
            kinds.append((list(shapes), list(indices)))
    return [sorted(members) for _, members in kinds]

"""Sorting skeletons into kinds, and stacking each kind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxloupe.frameworks import equinox
from jaxloupe.pytree.column import Column
from jaxloupe.pytree.edges import Lengths, with_edges
from jaxloupe.pytree.fixed import Fixed
from jaxloupe.pytree.groups.broadcasting import Shapes, broadcastable
from jaxloupe.pytree.groups.classes import Structures
from jaxloupe.pytree.groups.integers import Integers, is_integer
from jaxloupe.pytree.groups.parameters import Parameter
from jaxloupe.pytree.leaves import is_array, is_data, same, type_of
from jaxloupe.pytree.members import Members
from jaxloupe.pytree.pad import padded
from jaxloupe.pytree.stack import rebuilt, stacked_members


class FlatTree(NamedTuple):
    tree: PyTree
    leaves: list[Any]
    treedef: Any


def flattened(trees: list[PyTree]) -> list[FlatTree]:
    """Flattens each tree once, which is most of the work of grouping. Equal `eqx.nn.Shared` are made identical."""
    flat = [FlatTree(tree, *jax.tree.flatten(tree)) for tree in trees]
    if equinox.has_placeholder(leaf for member in flat for leaf in member.leaves):
        return [FlatTree(tree, *jax.tree.flatten(tree)) for tree in equinox.with_ties_alike(trees, same)]
    return flat


class Sorter:
    def __init__(self, *, broadcast: bool, pad: bool) -> None:
        self._broadcast, self._pad = broadcast, pad
        self._structures = Structures()
        self._in_module: dict[int, list[bool]] = {}

    def forms_of(self, parameters: Sequence[Parameter]) -> list[int]:
        """Returns numbers that are equal for parameters that may stand at one place in one kind."""
        blanks = flattened([parameter.blank([0] * len(parameter.types)) for parameter in parameters])
        forms: dict[Hashable, int] = {}
        numbers = []
        for parameter, (blank, leaves, treedef) in zip(parameters, blanks, strict=True):
            types = tuple((value.dtype, self._telling(value.shape)) for value in parameter.types)
            form = self._structures.number(blank, treedef), tuple(map(Fixed, leaves)), types
            numbers.append(forms.setdefault(form, len(forms)))
        return numbers

    def _telling(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns what is left of a shape to tell kinds apart. An empty array has no edge to be padded with."""
        return (1,) * len(shape) if self._pad and 0 not in shape else shape

    def kinds(self, members: Sequence[FlatTree], forms: Sequence[Hashable]) -> list[list[int]]:
        """Returns the positions of each kind's members. `forms` has the forms of each member's parameters."""
        by_signature: dict[Hashable, dict[Shapes, list[int]]] = {}
        for index, ((member, leaves, treedef), form) in enumerate(zip(members, forms, strict=True)):
            structure = self._structures.number(member, treedef)
            marks: list[Hashable] = [structure, form]
            shapes = []
            for position, leaf in enumerate(leaves):
                if not is_data(leaf) or (type(leaf) is bool and self._is_in_module(structure, position)):
                    marks.append(Fixed(leaf))
                else:
                    shape, dtype, _ = type_of(leaf)
                    marks += [dtype, shape] if self._pad and 0 in shape else [dtype]
                    marks.append(not self._broadcast and is_integer(leaf))
                    shapes.append(self._telling(shape))
            by_signature.setdefault(tuple(marks), {}).setdefault(tuple(shapes), []).append(index)
        kinds: list[list[int]] = []
        for by_shapes in by_signature.values():
            kinds += broadcastable(by_shapes) if self._broadcast else by_shapes.values()
        return sorted(kinds)

    def _is_in_module(self, structure: int, position: int) -> bool:
        if structure not in self._in_module:
            self._in_module[structure] = list(equinox.inside_module(self._structures.examples[structure]))
        return self._in_module[structure][position]

    def stacked(
        self, trees: Sequence[FlatTree], positions: Sequence[int], function: str
    ) -> tuple[PyTree, dict[int, Lengths]]:
        """Returns the stack of one kind as it is stored, and the members' shapes for each padded leaf."""
        kind = [trees[position] for position in positions]
        members = Members([member.tree for member in kind], function, positions, [member.leaves for member in kind])
        stack, lengths = self._padded(members) if self._pad else (stacked_members(members, self._broadcast), {})
        leaves, treedef = jax.tree.flatten(stack)
        stacked = (position for position, leaf in enumerate(leaves) if is_array(leaf))
        of_integers = [position for position in stacked if all(map(is_integer, members.columns[position]))]
        for position in of_integers:
            leaves[position] = Integers(tuple(members.columns[position]))
        return jax.tree.unflatten(treedef, leaves) if of_integers else stack, lengths

    def _padded(self, members: Members) -> tuple[PyTree, dict[int, Lengths]]:
        ragged: dict[int, Lengths] = {}

        def join(leaves: Sequence[Any]) -> Any:
            if self._broadcast:
                rank = max(map(np.ndim, leaves))
                leaves = [leaf if np.ndim(leaf) >= rank else jnp.array(leaf, ndmin=rank) for leaf in leaves]
            stack, lengths = padded(Column(leaves))
            if lengths is not None:
                stack = with_edges(stack, lengths)
                ragged[id(stack)] = lengths
            return stack

        leaves = members.combine(join)
        return rebuilt(members, leaves, 0), {i: ragged[id(leaf)] for i, leaf in enumerate(leaves) if id(leaf) in ragged}

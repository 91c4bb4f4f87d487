"""Defines `tree_group`, which finds the members' ties, sorts the members into kinds and stacks each kind."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jaxloupe.core.collector import without_full_collections
from jaxloupe.errors import UntiedWarning
from jaxloupe.pytree.fixed import fixed
from jaxloupe.pytree.groups.groups import Groups
from jaxloupe.pytree.groups.kinds import Grouping, Kind
from jaxloupe.pytree.groups.picking import Ties
from jaxloupe.pytree.groups.rounding import rounding_message
from jaxloupe.pytree.groups.sorter import Sorter, flatten_members
from jaxloupe.pytree.groups.untied import untied_message
from jaxloupe.pytree.members import member_list
from jaxloupe.pytree.skeleton import check_ignored_names_exist, ignored_names
from jaxloupe.pytree.ties import warn_if_untied


def tree_group(
    trees: Iterable[PyTree],
    *,
    broadcast_leaves: bool = False,
    shared: PyTree | Callable[[Any], bool] | None = None,
    pad: bool = False,
    ignore: Iterable[str] = (),
) -> Groups:
    """Sorts a mixed list of pytrees into kinds, and stacks each kind.

    Two members are of one kind if they agree in structure, static fields, shapes, dtypes and the leaves that
    cannot be stacked. Bools inside Equinox modules must agree too, since code branches on them.
    `Groups.explain` says what parted them.

    Args:
        trees: Any iterable of pytrees, with at least one.
        broadcast_leaves: Put members whose shapes broadcast into one kind. They keep the broadcast shapes.
        shared: The parameters, in any pytree or NNX module. A member is tied to one if it holds that object, or
            the very array that is its value, as evermore's modifiers do. `shared` can also be a function that
            says whether a node of a member is a parameter. A parameter's values are its floating arrays or, if it
            has none, its Python floats. The rest, such as a name or bounds, may differ within a kind.
        pad: Put members that differ only in the lengths of axes into one kind. A shorter one repeats its edge,
            which is valid for a function that treats the bins independently. `Groups.map` and `Groups.reduce`
            check that, and run any other function on each length by itself.
        ignore: Names of fields, attributes or dict keys, at any depth, that may differ within a kind. A stack,
            and so a mapped function, has its first member's value there. `Groups.ungroup` restores each.

    Warns:
        UntiedWarning: No member holds one of the parameters, a kind of member holds none or hides one, or two
            members hold an NNX Variable that is not shared.
        UserWarning: The Python floats of one field, such as timestamps, differ by less than float32 can hold.

    Raises:
        ValueError: Two parameters hold one array.

    Examples:
        >>> groups = jl.tree_group([{"scale": 2.0}, {"shift": 1.0}, {"scale": 3.0}])
        >>> [positions.tolist() for positions in groups.indices]
        [[0, 2], [1]]
        >>> groups.map(lambda m, x: x * m.get("scale", 1) + m.get("shift", 0), 10.0).tolist()
        [20.0, 11.0, 30.0]
    """
    trees = member_list(trees, "tree_group")
    ignored = ignored_names(ignore)
    with without_full_collections():
        ties = Ties(trees, shared, ignored)
        members = flatten_members([skeleton.tree for skeleton in ties.skeletons])
    _check_ignored_names(ignored, ties)

    sorter = Sorter(broadcast=broadcast_leaves, pad=pad)
    forms = sorter.forms_of(ties.parameters.slot_entries)
    member_forms = [tuple(forms[number] for number in slots) for slots in ties.slots]
    stacks, kinds = [], []
    for positions in sorter.sort_into_kinds(members, member_forms):
        stack, lengths = sorter.stack_kind(members, positions, "tree_group")
        message = rounding_message([members[i] for i in positions])
        if message:
            warnings.warn(message, stacklevel=2)
        slots = np.array([ties.slots[i] for i in positions], np.int32)
        ignored_values = [ties.skeletons[i].ignored_values for i in positions]
        stacks.append(stack)
        kinds.append(Kind(np.array(positions, np.int32), slots, lengths, ignored_values))
    grouping = Grouping(kinds, ties.parameters, bool(pad), ties.start_values())

    if shared is not None:
        message = untied_message(ties, members, grouping, stacks)
        if message:
            warnings.warn(message, UntiedWarning, stacklevel=2)
    unshared = [list(itertools.filterfalse(ties.is_tied_by_value, skeleton.variables)) for skeleton in ties.skeletons]
    warn_if_untied(trees, unshared, "tree_group")
    vector = ties.parameters.vector_of(ties.nodes) if ties.nodes else None
    return Groups(fixed(tuple(stacks)), vector, grouping, ties.nodes)


def _check_ignored_names(ignored: frozenset[str], ties: Ties) -> None:
    existing: set[str] = set()
    for skeleton in ties.skeletons:
        existing.update(skeleton.ignored_names)
    for parameter in ties.parameters.entries:
        existing.update(parameter.metadata)
    check_ignored_names_exist(ignored, existing)

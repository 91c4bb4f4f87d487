"""Finding which member of the list that was given to `tree_group` an element belongs to."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.analysis.nans.chase import Footprint
from jaxloupe.analysis.nans.elements import Index
from jaxloupe.analysis.nans.levels import Nesting
from jaxloupe.analysis.nans.report import Membership
from jaxloupe.call.resolving import Call
from jaxloupe.core import traits
from jaxloupe.core.paths import Path, path_text, starts_with
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.groups.groups import Groups
from jaxloupe.pytree.groups.marks import MembersTag

_KEEP_MEMBERS_FIRST = frozenset().union(
    traits.ELEMENTWISE, traits.REARRANGING, traits.MARKERS, traits.ALONG_AXES, traits.PLAIN_CALLS, ["pad"]
)
"""`vmap` leaves its axis in front through these."""


def of_argument(call: Call, path: Path, at: Index) -> Membership:
    """Returns the members that hold this element of the argument at `path`, if that is part of a `Groups`."""
    for argument in call.arguments:
        for keys, groups in jax.tree.leaves_with_path(argument.value, lambda node: isinstance(node, Groups)):
            if not isinstance(groups, Groups):
                continue
            groups_path = (argument.name, *map(str, keys))
            if path == (*groups_path, ".vector"):
                number, holders = groups._grouping.holders(at[0])
                return Membership(tuple(holders), shared_parameter=f"{path_text(groups_path)}.shared[{number}]")
            for number, positions in enumerate(groups.indices):
                if starts_with(path, (*groups_path, ".stacks", f"[{number}]")):
                    return Membership((int(positions[at[0]]),))
    return Membership()


def of_operation(trail: Sequence[Footprint]) -> Membership:
    """Returns the members for which the last step of a chase may have run.

    The Jaxpr does not say which axis is the members'. Any axis of the right length may be, so this collects the
    element's coordinates along all of those, and then rules out what it can.
    """
    tag = _members_tag(trail[-1]) if trail else None
    if tag is None:
        return Membership()
    # These are the steps within the mapped function, in the order of execution.
    steps = list(itertools.takewhile(lambda step: _members_tag(step) is tag, reversed(trail)))
    culprit = steps[0]
    positions = _batch_positions(culprit.nesting, tag)
    rows = set(_possible_rows(culprit, len(positions)))

    has_outer_vmap = stacks.vmaps_in(culprit.name_stack[: culprit.name_stack.index(tag)]) > 0
    if not has_outer_vmap and _keeps_members_first(culprit.nesting, tag):
        rows &= set(culprit.at[:1]) if culprit.shape[:1] == positions.shape else set()
    if not any(step.backward for step in steps):
        # The members run apart, so the element stays in one row all the way to their stacked results.
        for step in steps:
            possible = _possible_rows(step, len(positions))
            # There may be none, since a convolution merges the members' axis with another.
            if possible and _is_mapped(step.name_stack, tag):
                rows &= set(possible)
        if not has_outer_vmap and tag.batch_size is None:
            rows &= set(_possible_rows(steps[-1], len(positions))[:1])
    return Membership(tuple(sorted({int(positions[row]) for row in rows})))


def _members_tag(step: Footprint) -> MembersTag | None:
    """Returns the outermost tag, since its list holds those of any others."""
    return next((entry for entry in step.name_stack if isinstance(entry, MembersTag)), None)


def _is_mapped(name_stack: tuple[Any, ...], tag: MembersTag) -> bool:
    return tag in name_stack and stacks.vmaps_in(name_stack[name_stack.index(tag) :]) > 0


def _level_around_vmap(nesting: Nesting, tag: MembersTag) -> Nesting:
    while nesting.parent is not None and _is_mapped(nesting.name_stack, tag):
        nesting = nesting.parent
    return nesting


def _batch_positions(nesting: Nesting, tag: MembersTag) -> Rows:
    """Returns the positions in the list of the members that run together here."""
    size = tag.batch_size
    if size is None:
        return tag.positions
    nesting = _level_around_vmap(nesting, tag)
    # Whole batches run in a scan, and the remainder after it.
    batch = nesting.iterations[-1] if tag in nesting.name_stack else len(tag.positions) // size
    return tag.positions[batch * size : (batch + 1) * size]


def _possible_rows(step: Footprint, member_count: int) -> list[int]:
    return [i for i, length in zip(step.at, step.shape, strict=True) if length == member_count]


def _keeps_members_first(nesting: Nesting, tag: MembersTag) -> bool:
    """Returns whether every operation under the members' `vmap` leaves their axis in front."""
    nesting = _level_around_vmap(nesting, tag)
    mapped = (eqn for eqn in nesting.jaxpr.eqns if _is_mapped(nesting.name_stack + stacks.source_of(eqn)[1], tag))
    return all(map(_keeps_first_axis, mapped))


def _keeps_first_axis(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "dot_general":
        _, batch_axes = eqn.params["dimension_numbers"]
        return all(tuple(axes[:1]) == (0,) for axes in batch_axes)
    if name == "transpose":
        return eqn.params["permutation"][0] == 0
    if name not in _KEEP_MEMBERS_FIRST:
        return False
    return all(all(map(_keeps_first_axis, body.jaxpr.eqns)) for body in jaxprs.bodies_of(eqn))

"""Which member of the list that was given to `tree_group` an element belongs to."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, stacks
from jaxloupe.analysis.nans.chase import Footprint
from jaxloupe.analysis.nans.elements import Index
from jaxloupe.analysis.nans.levels import Nesting
from jaxloupe.capture.call import Call
from jaxloupe.core import traits
from jaxloupe.pytree.groups.classes import Rows
from jaxloupe.pytree.groups.groups import Groups
from jaxloupe.pytree.groups.marks import MembersTag

_KEEP_MEMBERS_FIRST = frozenset().union(
    traits.ELEMENTWISE, traits.REARRANGING, traits.MARKERS, traits.ALONG_AXES, traits.PLAIN_CALLS, ["pad"]
)
"""`vmap` leaves its axis in front through these."""
_MAX_NAMED = 6


class Membership(NamedTuple):
    member: int | None = None
    text: str = ""


def of_argument(call: Call, path: str, at: Index) -> Membership:
    for argument in call.arguments:
        for keys, node in jax.tree.leaves_with_path(argument.value, lambda node: isinstance(node, Groups)):
            if not isinstance(node, Groups):
                continue
            name = argument.name + jax.tree_util.keystr(keys)
            if path == f"{name}.vector":
                number, holders = node._grouping.holders(at[0])
                text = f"which is in {name}.shared[{number}], held by {_named(holders, 'and')}"
                return Membership(holders[0] if len(holders) == 1 else None, text)
            for number, positions in enumerate(node.indices):
                if path.startswith(f"{name}.stacks[{number}]"):
                    return Membership(member := int(positions[at[0]]), f"in {_named([member], 'and')}")
    return Membership()


def of_operation(trail: Sequence[Footprint]) -> Membership:
    """For the last hop of a chase. The Jaxpr does not say which axis is the members', so it may name several."""
    if not trail or (tag := _tag(trail[-1])) is None:
        return Membership()
    inside = list(itertools.takewhile(lambda hop: _tag(hop) is tag, reversed(trail)))
    maker, positions = inside[0], _positions(inside[0].place, tag)
    rows = set(_coordinates(maker, len(positions)))
    is_outermost = not stacks.vmaps_in(maker.entries[: maker.entries.index(tag)])
    if is_outermost and _keeps_members_first(maker.place, tag):
        rows &= set(maker.at[:1] if maker.shape[:1] == positions.shape else ())
    if not any(hop.backward for hop in inside):
        # The members run apart, so the element has been in one row ever since it was in their stacked results.
        for hop in inside:
            # A convolution merges the members' axis with another.
            if _is_mapped(hop.entries, tag) and (coordinates := _coordinates(hop, len(positions))):
                rows &= set(coordinates)
        if is_outermost and tag.batch_size is None:
            rows &= set(_coordinates(inside[-1], len(positions))[:1])
    members = sorted({int(positions[row]) for row in rows})
    return Membership(members[0] if len(members) == 1 else None, f"for {_named(members, 'or')}" if members else "")


def _tag(hop: Footprint) -> MembersTag | None:
    """The outermost, whose list holds any other."""
    return next((entry for entry in hop.entries if isinstance(entry, MembersTag)), None)


def _is_mapped(entries: tuple[Any, ...], tag: MembersTag) -> bool:
    return tag in entries and stacks.vmaps_in(entries[entries.index(tag) :]) > 0


def _around_the_vmap(place: Nesting, tag: MembersTag) -> Nesting:
    while place.outside is not None and _is_mapped(place.entries, tag):
        place = place.outside
    return place


def _positions(place: Nesting, tag: MembersTag) -> Rows:
    """Of the members that run together here."""
    if (size := tag.batch_size) is None:
        return tag.positions
    place = _around_the_vmap(place, tag)
    trip = place.iterations[-1] if tag in place.entries else len(tag.positions) // size
    return tag.positions[trip * size :][:size]


def _coordinates(hop: Footprint, count: int) -> list[int]:
    return [i for i, length in zip(hop.at, hop.shape, strict=True) if length == count]


def _keeps_members_first(place: Nesting, tag: MembersTag) -> bool:
    place = _around_the_vmap(place, tag)
    return all(
        _is_orderly(eqn) for eqn in place.jaxpr.eqns if _is_mapped(place.entries + stacks.source_of(eqn)[1], tag)
    )


def _is_orderly(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "dot_general":
        return all(tuple(axes[:1]) == (0,) for axes in eqn.params["dimension_numbers"][1])
    if eqn.primitive.name == "transpose":
        return eqn.params["permutation"][0] == 0
    inner = (own for body in jaxprs.bodies_of(eqn) for own in body.jaxpr.eqns)
    return eqn.primitive.name in _KEEP_MEMBERS_FIRST and all(map(_is_orderly, inner))


def _named(members: Sequence[int], joint: str) -> str:
    names = list(map(str, members[:_MAX_NAMED])) + [f"{len(members) - _MAX_NAMED} more"] * (len(members) > _MAX_NAMED)
    listed = f" {joint} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
    return f"member{'s' * (len(members) > 1 and joint == 'and')} {listed} of the list"

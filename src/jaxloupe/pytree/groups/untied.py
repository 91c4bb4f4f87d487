"""The ways in which a parameter can drop out of a fit, each as a sentence for an `UntiedWarning`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe._compat import jaxprs
from jaxloupe.call.reach import Part, data_and_code_parts, reachable
from jaxloupe.core.units import first_few
from jaxloupe.errors import UntiedWarning
from jaxloupe.frameworks import evermore, is_leaf
from jaxloupe.pytree.fields import one_level
from jaxloupe.pytree.groups.kinds import Grouping
from jaxloupe.pytree.groups.picking import Ties
from jaxloupe.pytree.groups.sorter import FlatTree
from jaxloupe.pytree.groups.titles import titles_of
from jaxloupe.pytree.groups.tracing import Batch
from jaxloupe.pytree.leaves import is_data
from jaxloupe.pytree.members import place
from jaxloupe.pytree.skeleton import Placeholder

_MAX_NAMED = 4
_MAX_OBJECTS_SEARCHED = 2000
_RULE = (
    "A member is tied to a parameter if it holds that object, or the very array that is its value, where JAX can"
    " see it. A value that was computed from one, or that is in a closure or a plain dataclass, stays constant."
)


def untied_message(ties: Ties, members: Sequence[FlatTree], grouping: Grouping, stacks: Sequence[PyTree]) -> str:
    """Returns what may have dropped out, or nothing."""
    if not ties.nodes:
        return (
            "shared picked no node of any member, so nothing is tied. evermore's own modifiers hold a parameter's"
            " value and not the parameter, so pass the parameters themselves: `shared=[mu, lumi]`."
        )
    names = grouping.names.parameters
    sentences = []
    reached = {ties.number_of(node) for skeleton in ties.skeletons for node in skeleton.parameters}
    unreached = [repr(names[number]) for number in range(len(ties.nodes)) if number not in reached]
    if unreached:
        plural = "s" if len(unreached) > 1 else ""
        sentences.append(f"No member holds the parameter{plural} {first_few(unreached, _MAX_NAMED)}.")

    titles = titles_of(grouping, stacks)
    search, problems = _Search(ties, names), []
    for number, kind in enumerate(grouping.kinds):
        first = int(kind.positions[0])
        problem = next(search.problems_in(ties.skeletons[first].tree, ""), None)
        if not kind.parameters.size:
            problem = f"no parameter was found, and {problem}" if problem else "no parameter was found"
        if problem:
            noun = "members" if len(kind.positions) > 1 else "member"
            positions = first_few(map(str, kind.positions), _MAX_NAMED)
            problems.append(f"In {noun} {positions}, of the kind {titles[number]}, {problem}.")
    sentences += problems[:_MAX_NAMED]
    if len(problems) > _MAX_NAMED:
        sentences.append(f"The like holds for {len(problems) - _MAX_NAMED:,} more kinds.")
    if ties.is_by_predicate:
        sentences += _values_beside_parameters(ties, members, names)
    if not sentences:
        return ""
    remedy = " A function picks only objects, so pass the parameters themselves." if ties.is_by_predicate else ""
    return "\n".join(["Part of the model may be left out of the fit.", *sentences, _RULE + remedy])


class _Search:
    """Looks through the skeleton of one member of each kind. What it finds there is alike in the other members."""

    def __init__(self, ties: Ties, names: Sequence[str]) -> None:
        self._ties, self._names = ties, names
        self._searched: dict[int, object] = {}

    def problems_in(self, node: Any, path: str) -> Iterator[str]:
        if node is None or isinstance(node, Placeholder) or is_data(node):
            return
        if is_leaf(node):
            yield from self._hidden_in(node, path)
            return
        if evermore.is_modifier(node) and is_data(node.value):
            yield f"{place(path + '.value')} is not the value of a shared parameter"
        if evermore.is_free_parameter(node) and is_data(node.get_raw_value()) and not self._ties.is_by_predicate:
            yield f"{place(path)} is a parameter that is not in `shared`"
        children = one_level(node)[0]
        visible = {id(child) for _, child in children}
        for name, value in frameworks.attributes(node).items():
            if id(value) not in visible:
                yield from self._hidden_in(value, f"{path}.{name}")
        for key, child in children:
            yield from self.problems_in(child, f"{path}{key}")

    def _hidden_in(self, root: object, path: str) -> Iterator[str]:
        """Searches what JAX cannot look into, nearest first."""
        parts = reachable([Part((), root)], data_and_code_parts, self._searched)
        for _, value in itertools.islice(parts, _MAX_OBJECTS_SEARCHED):
            if self._ties.is_parameter_or_value(value):
                # Another kind may hide it too.
                del self._searched[id(value)]
                yield f"{place(path)} hides the parameter {self._names[self._ties.number_of(value)]!r}"
                return


def _values_beside_parameters(ties: Ties, members: Sequence[FlatTree], names: Sequence[str]) -> list[str]:
    for position, member in enumerate(members):
        for leaf in filter(ties.is_parameter_or_value, member.leaves):
            path = next(keys for keys, other in jax.tree.leaves_with_path(member.tree) if other is leaf)
            where, name = place(jax.tree_util.keystr(path)), names[ties.number_of(leaf)]
            return [f"In member {position}, {where} is the very array of the parameter {name!r}, and stays constant."]
    return []


def warn_if_read_directly(grouping: Grouping, batches: Sequence[Batch], each: PyTree = None) -> None:
    """Warns if the function gets one of the user's own parameters, whose value the vector does not change."""
    if not grouping.start_values:
        return
    constants = jax.tree.leaves(each)
    for body in (body for batch in batches for body in jaxprs.nested(batch.program)):
        atoms = [*body.jaxpr.outvars, *(atom for eqn in body.jaxpr.eqns for atom in eqn.invars)]
        constants += body.constants
        constants += [atom.val for atom in atoms if isinstance(atom, Literal)]
    for number in map(grouping.started_from, constants):
        if number is not None:
            name = grouping.names.parameters[number]
            warnings.warn(
                f"The function reads your own parameter {name!r} from outside the members, and that stays constant"
                f" whatever the vector is. Use `groups.with_vector(vector).values[{name!r}]`, or a copy of the array"
                " if the constant is meant.",
                UntiedWarning,
                stacklevel=3,
            )
            return

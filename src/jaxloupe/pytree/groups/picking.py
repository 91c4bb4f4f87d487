"""Interprets `shared=`: finds which nodes are the parameters, and where the members hold them."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import jax
from jaxtyping import PyTree

from jaxloupe import frameworks
from jaxloupe._compat.arrays import concrete_type
from jaxloupe.frameworks import evermore, is_leaf, nnx
from jaxloupe.pytree.fields import KeyPath, fields, one_level, outermost
from jaxloupe.pytree.groups.names import VectorNames, path_text
from jaxloupe.pytree.groups.parameters import Parameter, Parameters, ValueOf, is_float, is_float_array
from jaxloupe.pytree.leaves import describe, is_data
from jaxloupe.pytree.members import pytree_hint
from jaxloupe.pytree.skeleton import Skeleton, Slot

_USAGE = (
    "shared takes the parameters, in a list or any other pytree, or a function of one node such as"
    " `lambda node: isinstance(node, Param)`"
)


class Ties:
    """The parameters of some members, and the members' skeletons without them."""

    def __init__(self, members: Sequence[PyTree], shared: Any, ignore: Collection[str]) -> None:
        self.nodes: list[Any] = []
        """The parameters, as the user holds them."""
        self.is_by_predicate = shared is not None and _is_predicate(shared)
        self._paths: list[str] = []
        self._numbers: dict[int, int] = {}
        """Each parameter's number, by the id of its node."""
        self._value_owners: dict[int, list[ValueOf]] = {}
        """By the id of an array, the parameters that have it as a value."""
        self._entries: list[Parameter] = []
        if shared is None:
            self.skeletons = [Skeleton(member, None, ignore) for member in members]
        elif self.is_by_predicate:
            self.skeletons = self._skeletons_by_predicate(shared, members, ignore)
        else:
            self._add_all(shared)
            self.skeletons = [Skeleton(member, self.is_parameter_or_value, ignore) for member in members]

        bare_values: dict[ValueOf, int] = {}
        self.slots: list[list[int]] = []
        """What each slot of each member holds, as an index into `parameters.slot_entries`."""
        for skeleton in self.skeletons:
            self.slots.append([self._slot_entry(node, bare_values) for node in skeleton.parameters])
        self.parameters = Parameters(self._entries, self._paths, list(bare_values))

    def is_parameter_or_value(self, node: object) -> bool:
        return id(node) in self._numbers or id(node) in self._value_owners

    def is_tied_by_value(self, variable: Any) -> bool:
        """Returns whether a Variable outside `shared`, such as a copy of one, holds the value of one inside it."""
        return not self.is_by_predicate and id(variable.get_raw_value()) in self._value_owners

    def number_of(self, node: object) -> int:
        """Returns the number of the parameter that `node` is, or is a value of."""
        return self._numbers[id(node)] if id(node) in self._numbers else self._value_owners[id(node)][0].parameter

    def start_values(self) -> dict[int, tuple[weakref.ref[Any], int]]:
        """Returns the parameters' concrete arrays by id, each as a weak reference with its parameter's number."""
        values = {}
        for number, (parameter, node) in enumerate(zip(self._entries, self.nodes, strict=True)):
            for value in parameter.values_of(node):
                if type(value) is concrete_type():
                    values[id(value)] = weakref.ref(value), number
        return values

    def _add(self, node: Any, path: str) -> None:
        number = len(self.nodes)
        parameter = Parameter(node, value_field_alone=not self.is_by_predicate and _has_value_field(node))
        self.nodes.append(node)
        self._paths.append(path)
        self._entries.append(parameter)
        self._numbers.setdefault(id(node), number)
        for index, value in enumerate(parameter.values_of(node)):
            if is_float_array(value):  # A Python float has no identity.
                self._value_owners.setdefault(id(value), []).append(ValueOf(number, index))

    def _add_all(self, shared: PyTree) -> None:
        tree = list(shared) if isinstance(shared, Iterator | ValuesView) else shared
        for keys, node in _parameters_in(tree, ()):
            if id(node) not in self._numbers or is_leaf(node):
                self._add(node, path_text("shared", keys))
        if not self.nodes and jax.tree.leaves(tree):
            raise TypeError(f"{_USAGE}, but {_outline(shared)} holds no floating array.")
        for owners in self._value_owners.values():
            self._refuse_if_several(owners)

    def _skeletons_by_predicate(
        self, predicate: Callable[[Any], bool], members: Sequence[PyTree], ignore: Collection[str]
    ) -> list[Skeleton]:
        skeletons = [Skeleton(member, predicate, ignore) for member in members]
        for position, skeleton in enumerate(skeletons):
            if all(id(node) in self._numbers for node in skeleton.parameters):
                continue  # Paths are slow to make, and only a new parameter needs one.
            for keys, slot in jax.tree.leaves_with_path(skeleton.tree, lambda node: type(node) is Slot):
                if type(slot) is Slot and id(skeleton.parameters[slot.number]) not in self._numbers:
                    self._add(skeleton.parameters[slot.number], path_text("members", (position, *keys)))
        _check_innermost(self.nodes, skeletons, predicate)
        pairs = zip(members, skeletons, strict=True)
        return [self._with_modifiers_tied(member, skeleton, ignore) for member, skeleton in pairs]

    def _with_modifiers_tied(self, member: PyTree, skeleton: Skeleton, ignore: Collection[str]) -> Skeleton:
        """Returns the skeleton with slots also for the parameter values that evermore's modifiers hold.

        A predicate picks only objects. Any other bare array may be the template that a parameter started from.
        """
        modifiers = outermost(skeleton.tree, evermore.modifier_types())
        values = {id(modifier.value) for modifier in modifiers if id(modifier.value) in self._value_owners}
        if not values:
            return skeleton
        return Skeleton(member, lambda node: id(node) in self._numbers or id(node) in values, ignore)

    def _slot_entry(self, node: Any, bare_values: dict[ValueOf, int]) -> int:
        """Returns the index in `Parameters.slot_entries` for a node, and adds a new bare value to `bare_values`."""
        if id(node) in self._numbers:
            return self._numbers[id(node)]
        owners = self._value_owners[id(node)]
        self._refuse_if_several(owners)
        return len(self.nodes) + bare_values.setdefault(owners[0], len(bare_values))

    def _refuse_if_several(self, owners: Sequence[ValueOf]) -> None:
        if len(owners) > 1:
            names = VectorNames(Parameters(self._entries, self._paths)).parameters
            first, second = (names[owner.parameter] for owner in owners[:2])
            raise ValueError(
                f"The parameters {first!r} and {second!r} hold one array, so a member that holds it could mean"
                " either. Give each its own, as with `jnp.copy(value)`, before you make the members."
            )


def _is_predicate(shared: Any) -> bool:
    """Tells a predicate from a pytree of parameters. Modules and Variables are callable too, but are parameters."""
    if isinstance(shared, type):
        raise TypeError(f"{_USAGE}, not the class {shared.__name__}.")
    if not callable(shared) or isinstance(shared, nnx.node_types()):
        return False
    if not frameworks.as_partial(shared) and any(map(is_float_array, jax.tree.leaves(shared))):
        return False
    try:
        inspect.signature(shared).bind(None)
    except TypeError:
        raise TypeError(f"{_USAGE}, but {_outline(shared)} cannot be called with one argument.") from None
    except ValueError:  # Some builtins have no signature.
        pass
    return True


def _outline(shared: Any) -> str:
    return describe(shared) if is_leaf(shared) and not isinstance(shared, Set) else f"this {type(shared).__name__}"


def _parameters_in(node: Any, keys: KeyPath, in_module: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the Variables, the nodes that wrap one value and the other floating arrays, in JAX's order."""
    if nnx.is_variable(node):
        holds_only_integers = all(is_data(leaf) and not _is_floating(leaf) for leaf in jax.tree.leaves(node))
        if not holds_only_integers:
            yield keys, node
        return

    variables = _variables_of_module(node)
    if variables:  # The bare arrays beside them are the module's constants.
        for inner_keys, variable in variables:
            yield from _parameters_in(variable, (*keys, *inner_keys))
    elif evermore.is_modifier(node):
        path = path_text("shared", keys)
        raise TypeError(f"`{path}` is a Modifier. shared takes the parameters that the modifiers were made from.")
    elif is_float_array(node) or _wraps_one_value(node):
        yield keys, node
    elif not is_leaf(node):
        in_module = in_module or frameworks.is_layer(node)
        for key, child in one_level(node)[0]:
            yield from _parameters_in(child, (*keys, key), in_module)
    elif not in_module:
        _refuse_if_hidden(node, path_text("shared", keys))


def _is_floating(leaf: Any) -> bool:
    return is_float_array(leaf) or is_float(leaf)


def _variables_of_module(node: Any) -> list[tuple[KeyPath, Any]]:
    if not isinstance(node, nnx.node_types()):
        return []
    return [(keys, inner) for keys, inner in nnx.walk(node) if nnx.is_variable(inner)]


def _wraps_one_value(node: Any) -> bool:
    """Returns whether a node is like `Param(value, name="mu", lower=0.0)`."""
    if is_leaf(node) or isinstance(node, Mapping | Sequence):
        return False
    if _has_value_field(node):
        return True
    children = [child for _, child in one_level(node)[0]]
    arrays = list(filter(is_float_array, jax.tree.leaves(node)))
    if arrays:
        return len(arrays) == 1 and any(child is arrays[0] for child in children)
    # The floats of a layer that has no arrays, such as a dropout, are settings.
    return any(map(is_float, children)) and not callable(node)


def _has_value_field(node: Any) -> bool:
    """Returns whether a node has a floating array called `value`. Its other arrays, such as bounds, are metadata."""
    if is_leaf(node) or isinstance(node, Mapping | Sequence) or outermost(node, nnx.variable_types()):
        return False
    return is_float_array(fields(node).get("value"))


def _refuse_if_hidden(leaf: Any, path: str) -> None:
    """Raises for a leaf of `shared` that looks like a parameter, since skipping it would leave it out of the fit."""
    if is_float(leaf):
        raise TypeError(f"`{path}` is the number {leaf}, which has no identity to tie by. Make an array of it.")
    if isinstance(leaf, Set):
        raise TypeError(f"`{path}` is a set, which has no order for the vector. Pass a list.")
    holds_variables = any(map(nnx.is_variable, frameworks.attributes(leaf).values()))
    if holds_variables or pytree_hint(leaf):
        raise TypeError(
            f"`{path}` is a {type(leaf).__name__}, which is not a pytree, so the parameters in it cannot be found."
            " Put them in a dict or a list."
        )


def _check_innermost(nodes: Sequence[Any], skeletons: Sequence[Skeleton], predicate: Callable[[Any], bool]) -> None:
    """Raises if a picked node contains a parameter or a Variable that is also held somewhere else."""
    seen_ids = set(map(id, nodes))
    for skeleton in skeletons:
        seen_ids.update(map(id, skeleton.variables))
    for node in nodes:

        def is_inner(inner: Any, node: Any = node) -> bool:
            return inner is not node and (nnx.is_variable(inner) or bool(predicate(inner)))

        for keys, inner in jax.tree.leaves_with_path(node, is_inner):
            if not is_inner(inner):
                continue
            if id(inner) in seen_ids:
                raise ValueError(
                    f"shared picked a {type(node).__name__} whose `{jax.tree_util.keystr(keys)}` is held elsewhere"
                    " too, and that tie would be lost. Pick the innermost nodes alone."
                )
            seen_ids.add(id(inner))

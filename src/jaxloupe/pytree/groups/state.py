"""Noticing that a mapped function changes a member's NNX state, which an immutable `Groups` could not keep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jax.tree_util import GetAttrKey
from jaxtyping import PyTree

from jaxloupe._compat import jaxprs
from jaxloupe.core import traits
from jaxloupe.frameworks import is_leaf, nnx
from jaxloupe.pytree.fields import KeyPath, one_level
from jaxloupe.pytree.groups.varying import VaryingNumber
from jaxloupe.pytree.leaves import is_data, is_number, same
from jaxloupe.pytree.members import place

_KEEP_VALUES = traits.MARKERS | {"copy", "stop_gradient", traits.PROBE}


class Write(NamedTuple):
    path: str
    before: Any
    """It is None if the function added the value."""
    after: Any


class StateWatch:
    """Notes the NNX state of a member, to tell later what a function has written."""

    def __init__(self, member: PyTree) -> None:
        self._member = member
        self._before = _state_of(member)

    def writes(self, result: PyTree) -> list[Write]:
        """Returns what was written since the watch began, unless an NNX object in the result keeps it."""
        state = _state_of(self._member)
        changed = [keys for keys, after in state.items() if not _is_same(self._before.get(keys), after)]
        returned = set(map(id, _state_of(result).values())) if changed else set()
        lost = [keys for keys in changed if id(state[keys]) not in returned]
        # A static number that is new is a cache, such as of a size.
        lost = [keys for keys in lost if keys in self._before or not is_number(state[keys])]
        return [Write(jax.tree_util.keystr(keys), self._before.get(keys), state[keys]) for keys in lost]


def _state_of(tree: PyTree, keys: KeyPath = (), is_inside: bool = False) -> dict[KeyPath, Any]:
    """Returns the arrays and numbers in NNX objects, static ones too. A bool is a mode, such as `eval` sets."""
    if is_leaf(tree):
        return {keys: tree} if is_inside and is_data(tree) else {}
    state: dict[KeyPath, Any] = {}
    if issubclass(type(tree), nnx.node_types()):
        is_inside = True
        attributes = getattr(tree, "__dict__", {}).items()
        state = {(*keys, GetAttrKey(name)): value for name, value in attributes if type(value) in (int, float)}
    if type(tree) is not VaryingNumber:
        for key, child in one_level(tree)[0]:
            state |= _state_of(child, (*keys, key), is_inside)
    return state


def _is_same(before: Any, after: Any) -> bool:
    return after is before or (is_number(after) and is_number(before) and same(after, before))


def check_unchanged(program: jaxprs.AnyJaxpr, paths: Sequence[str], function: str) -> None:
    """Refuses a real change. `nnx.jit` and its kin write all of a module's state back, changed or not.

    The last results of `program` are each write's value before and after.
    """
    names = _names_of_results(jaxprs.as_body(program), [object() for _ in jaxprs.opened(program).invars])
    pairs = names[len(names) - 2 * len(paths) :]
    for path, before, after in zip(paths, pairs[::2], pairs[1::2], strict=True):
        if before != after:
            raise ValueError(
                f"{function} cannot keep the change that its function makes to {place(path)}, since groups are"
                " immutable. Return the member with the result, and group those members for the next call, or pass"
                " what changes, such as a key, as an argument."
            )


def _names_of_results(body: jaxprs.SubJaxpr, inputs: Sequence[object]) -> list[object]:
    """Gives each value a name, which it keeps while it is only handed on."""

    def apply(eqn: JaxprEqn, operands: list[object]) -> list[object]:
        if eqn.primitive.name in _KEEP_VALUES:
            return operands[:1]
        if eqn.primitive.name == "transpose":
            return [_transposed(operands[0], eqn.params["permutation"])]
        bodies = [inner for inner in jaxprs.bodies_of(eqn) if inner.role != "cond"]
        if not bodies or any(inner.feeds is None for inner in bodies):
            return [object() for _ in eqn.outvars]
        results = [_names_of_results(inner, [operands[i] for i in inner.feeds or ()]) for inner in bodies]
        return [names[0] if len(set(names)) == 1 else object() for names in zip(*results, strict=True)]

    constants = [object() for _ in body.constants]
    return jaxprs.evaluate(body._replace(constants=constants), inputs, apply, lambda _: object())


def _transposed(name: object, permutation: Sequence[int]) -> object:
    """Returns the name of a transposed array, which is the original's again once the transpositions cancel.

    `nnx.vmap` and `nnx.scan` move an axis to the front and back again, which is no change of state.
    """
    original, axes = name if isinstance(name, tuple) else (name, range(len(permutation)))
    axes = tuple(axes[axis] for axis in permutation)
    return original if axes == tuple(sorted(axes)) else (original, axes)

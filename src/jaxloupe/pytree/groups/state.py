"""Noticing that a mapped function changes a member's NNX state, which an immutable `Groups` could not keep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jaxtyping import PyTree

from jaxloupe._compat import jaxprs
from jaxloupe.core import traits
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.fields import outermost
from jaxloupe.pytree.leaves import is_data, is_number, same
from jaxloupe.pytree.members import place

_KEEP_VALUES = traits.MARKERS | {"copy", "stop_gradient", traits.PROBE}


class Write(NamedTuple):
    path: str
    before: Any
    """None if the function added it."""
    after: Any


class StateWatch:
    def __init__(self, member: PyTree) -> None:
        self._member = member
        self._before = self._state() if outermost(member, nnx.node_types()) else None

    def _state(self) -> dict[tuple[Any, ...], Any]:
        state: dict[tuple[Any, ...], Any] = {}
        for keys, node in jax.tree.leaves_with_path(self._member, lambda node: isinstance(node, nnx.node_types())):
            if isinstance(node, nnx.node_types()):
                state |= {keys + inner: leaf for inner, leaf in jax.tree.leaves_with_path(node) if is_data(leaf)}
        return state

    def writes(self, result: PyTree) -> list[Write]:
        """Returns what was written since the watch began, unless the result holds it, and so nothing is lost."""
        if self._before is None:
            return []
        returned = set(map(id, jax.tree.leaves(result)))
        found = []
        for keys, after in self._state().items():
            before = self._before.get(keys)
            is_kept = after is before or (is_number(after) and is_number(before) and same(after, before))
            if not is_kept and id(after) not in returned:
                found.append(Write(jax.tree_util.keystr(keys), before, after))
        return found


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
    """`nnx.vmap` and `nnx.scan` move an axis to the front, and back again."""
    original, axes = name if isinstance(name, tuple) else (name, range(len(permutation)))
    axes = tuple(axes[axis] for axis in permutation)
    return original if axes == tuple(sorted(axes)) else (original, axes)

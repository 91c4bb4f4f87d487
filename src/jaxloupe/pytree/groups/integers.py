"""Python ints and bools in members. Code branches on them, and JAX treats `x**2` otherwise than `x**array(2)`.

So a `Groups` keeps them as they are, and not as leaves. They are traced, which keeps a thousand different indices in
one batch, only where that gives the program that the Python number gives.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import PyTree

from jaxloupe._compat import arrays, equations, jaxprs
from jaxloupe.core import traits
from jaxloupe.core.grouping import Numbered
from jaxloupe.pytree.groups.classes import value_key
from jaxloupe.pytree.leaves import is_array
from jaxloupe.pytree.stack import tree_stack

# Indexing with a traced number takes other operations than with a Python int, and gives the same.
_MOVES = traits.REARRANGING | {"dynamic_slice", "gather", traits.PROBE}


def is_integer(leaf: object) -> bool:
    return isinstance(leaf, int | np.integer | np.bool_) and not isinstance(leaf, enum.Enum)


@dataclasses.dataclass(frozen=True, repr=False)
class Integers:
    """In a stored stack, a leaf that has each member's number."""

    values: tuple[Any, ...]

    def __repr__(self) -> str:
        return "a Python int or bool"


def with_integer_arrays(stack: PyTree) -> PyTree:
    """Returns a stored stack as users see it, with an array for each `Integers`."""
    return _with_integers_replaced(stack, tree_stack)


def with_integers_of_row(member: PyTree, row: int) -> PyTree:
    """Returns a member that was taken from a stored stack, with its own number for each `Integers`."""
    return _with_integers_replaced(member, lambda values: values[row])


def _with_integers_replaced(tree: PyTree, replace: Callable[[tuple[Any, ...]], Any]) -> PyTree:
    if not any(type(leaf) is Integers for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda leaf: replace(leaf.values) if type(leaf) is Integers else leaf, tree)


def with_integers_of(old: PyTree, new: PyTree) -> PyTree:
    """Returns the stack `new` with `Integers` where the stored stack `old` has them, as far as its values are known."""
    columns = {path: leaf for path, leaf in jax.tree.leaves_with_path(old) if type(leaf) is Integers}

    def stored(path: Any, leaf: Any) -> Any:
        if path not in columns or not is_array(leaf) or isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            return leaf
        if leaf.ndim != 1 or not (jax.dtypes.issubdtype(leaf.dtype, np.integer) or leaf.dtype == bool):
            return leaf
        was_numpy = isinstance(columns[path].values[0], np.generic)
        return Integers(tuple(np.asarray(leaf) if was_numpy else leaf.tolist()))

    return jax.tree.map_with_path(stored, new) if columns else new


class _Scalar(NamedTuple):
    """A number that follows from the integers and literals alone."""

    value: Any


def compute_alike(
    traced: jaxprs.AnyJaxpr,
    traced_inputs: Sequence[str],
    integers: Mapping[str, Any],
    exact: jaxprs.AnyJaxpr,
    exact_inputs: Sequence[str],
) -> bool:
    """Whether `traced`, given these integers, is the program `exact` that was traced with them as Python numbers.

    The arithmetic among the integers is carried out, so an overflow shows. The inputs are given by name.
    """
    expressions = Numbered()

    def name_of(value: Any) -> Hashable:
        if not isinstance(value, _Scalar):
            return value
        number = np.asarray(value.value).item()
        return "number", f"{number:.6g}" if isinstance(number, float) and not number.is_integer() else number

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if operands and all(isinstance(operand, _Scalar) for operand in operands) and _gives_scalars(eqn):
            with arrays.outside_any_trace():
                typed = [_typed(operand.value, var.aval) for operand, var in zip(operands, eqn.invars, strict=True)]
                return [_Scalar(result) for result in equations.run(eqn, typed)]
        if eqn.primitive.name in _MOVES and operands:
            return operands[:1]
        if eqn.primitive.name in traits.PLAIN_CALLS:
            return results_of(jaxprs.bodies_of(eqn)[0], operands)
        expression = expressions((eqn.primitive, *map(name_of, operands)))
        return [("result", expression, number) for number in range(len(eqn.outvars))]

    def literal(atom: Literal) -> Any:
        value = jaxprs.data_of(atom.val)
        return value_key(value) if np.ndim(value) else _Scalar(value)

    def results_of(body: jaxprs.SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(body._replace(constants=list(map(value_key, body.constants))), inputs, apply, literal)

    given = [_Scalar(integers[name]) if name in integers else name for name in traced_inputs]
    found, wanted = results_of(jaxprs.as_body(traced), given), results_of(jaxprs.as_body(exact), exact_inputs)
    return list(map(name_of, found)) == list(map(name_of, wanted))


def _gives_scalars(eqn: JaxprEqn) -> bool:
    types: list[Any] = [var.aval for var in eqn.outvars]
    is_scalar = all(getattr(aval, "shape", None) == () and isinstance(aval.dtype, np.dtype) for aval in types)
    return is_scalar and not eqn.effects and eqn.primitive.name in traits.ELEMENTWISE | traits.BOUNDARIES


def _typed(value: Any, aval: Any) -> Any:
    return np.asarray(value).astype(aval.dtype)

"""Which product each transposition is applied to.

XLA folds a transposition into the product before it, and keeps only the transposition's stack. That is often another
layer's, since `vmap` transposes after the layer has returned.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax.extend.core import Jaxpr, Var

from jaxloupe._compat import jaxprs
from jaxloupe.core import traits
from jaxloupe.core.origin import Origin

Maker = Origin | int | None
"""Of a value, before any transposition: a product, the position of an input of the body, or neither."""


def transposed_operands(bodies: Sequence[Jaxpr], origins: Mapping[int, Origin]) -> dict[int, tuple[Maker, ...]]:
    """By the id of each transposition, and of each call whose body transposes an input. Callees come first."""
    found: dict[int, tuple[Maker, ...]] = {}
    makers: dict[object, Maker] = {}
    transposed_inputs: dict[Jaxpr, set[Maker]] = {}

    def maker_of(atom: object) -> Maker:
        return makers.get(atom) if isinstance(atom, Var) else None

    for body in bodies:
        makers.update((var, position) for position, var in enumerate(body.invars))
        transposed = transposed_inputs[body] = set()
        for eqn in body.eqns:
            if (name := eqn.primitive.name) in traits.PRODUCTS:
                makers[eqn.outvars[0]] = origins[id(eqn)]
            elif name == "transpose":
                maker = makers[eqn.outvars[0]] = maker_of(eqn.invars[0])
                found[id(eqn)] = (maker,)
                transposed.add(maker)
            elif name in traits.PLAIN_CALLS and (callee := jaxprs.bodies_of(eqn)[0]).feeds is not None:
                given, wanted = list(map(maker_of, eqn.invars)), transposed_inputs[callee.jaxpr]
                if not wanted.isdisjoint(callee.feeds):
                    found[id(eqn)] = tuple(maker if i in wanted else None for i, maker in enumerate(given))
                    transposed.update(found[id(eqn)])
                for result, inner in zip(eqn.outvars, map(maker_of, callee.jaxpr.outvars), strict=False):
                    makers[result] = (
                        given[inner] if isinstance(inner, int) else inner and inner.within(origins[id(eqn)])
                    )
    return found

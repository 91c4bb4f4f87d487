"""Finds the product, such as a `dot_general`, whose result each transposition is applied to.

XLA folds a transposition into the product before it, and keeps only the transposition's stack. That is often another
layer's, since `vmap` transposes after the layer has returned.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxloupe._compat import jaxprs
from jaxloupe.core import traits
from jaxloupe.core.origin import Origin

Maker = Origin | int | None
"""What made a value, looking through transpositions: a product's origin, an input's position, or None otherwise."""


def transposed_operands(bodies: Sequence[Jaxpr], origins: Mapping[int, Origin]) -> dict[int, tuple[Maker, ...]]:
    """Returns the makers of the operands that each equation transposes, by the id of the equation.

    That covers transpositions, and calls whose body transposes an input. `bodies` must list callees first.
    """
    finder = _Finder(origins)
    for body in bodies:
        finder.visit(body)
    return finder.transposed_operands


class _Finder:
    def __init__(self, origins: Mapping[int, Origin]) -> None:
        self.transposed_operands: dict[int, tuple[Maker, ...]] = {}
        self._origins = origins
        self._makers: dict[Var, Maker] = {}
        self._transposed_in_body: dict[Jaxpr, set[Maker]] = {}

    def _maker_of(self, atom: object) -> Maker:
        return self._makers.get(atom) if isinstance(atom, Var) else None

    def visit(self, body: Jaxpr) -> None:
        for position, var in enumerate(body.invars):
            self._makers[var] = position
        transposed: set[Maker] = set()
        for eqn in body.eqns:
            name = eqn.primitive.name
            if name in traits.PRODUCTS:
                self._makers[eqn.outvars[0]] = self._origins[id(eqn)]
            elif name == "transpose":
                maker = self._maker_of(eqn.invars[0])
                self._makers[eqn.outvars[0]] = maker
                self.transposed_operands[id(eqn)] = (maker,)
                transposed.add(maker)
            elif name in traits.PLAIN_CALLS:
                self._visit_call(eqn)
                transposed.update(self.transposed_operands.get(id(eqn), ()))
        self._transposed_in_body[body] = transposed

    def _visit_call(self, eqn: JaxprEqn) -> None:
        callee = jaxprs.bodies_of(eqn)[0]
        if callee.feeds is None:
            return
        operand_makers = [self._maker_of(atom) for atom in eqn.invars]
        transposed = self._transposed_in_body[callee.jaxpr]
        if not transposed.isdisjoint(callee.feeds):
            self.transposed_operands[id(eqn)] = tuple(
                maker if position in transposed else None for position, maker in enumerate(operand_makers)
            )
        for result, callee_output in zip(eqn.outvars, callee.jaxpr.outvars, strict=False):
            maker = self._maker_of(callee_output)
            if isinstance(maker, int):
                maker = operand_makers[maker]
            elif maker is not None:
                maker = maker.within(self._origins[id(eqn)])
            self._makers[result] = maker

"""The base class of the analyses that run a Jaxpr."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxloupe._compat import equations, jaxprs


class Interpreter:
    """Runs a body equation by equation, and keeps every value. Override `run_equation` to watch or change one."""

    def __init__(self, body: jaxprs.SubJaxpr) -> None:
        self.body = body
        self.values: dict[Any, Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(self.body, inputs, self.run_equation, self.read, self.values)

    def run_equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Returns the results of one equation.

        A call or a loop is one step. To go inside, run `jaxprs.bodies_of(eqn)` with another interpreter.
        """
        return equations.run(eqn, operands)

    def read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self.values[atom]

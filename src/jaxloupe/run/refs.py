"""Turning a program that reads and writes refs into a pure one, which can run any number of times."""

from __future__ import annotations

from typing import Any

import jax

from jaxloupe._compat import equations, jaxprs


def pure_body(jaxpr: jaxprs.AnyJaxpr) -> jaxprs.SubJaxpr:
    """Returns the same program without refs, so that running it changes nothing of the user's.

    A ref among the inputs becomes an array. A ref that the program closes over becomes a constant, with the contents
    that it has now. The final contents of both kinds come after the program's own outputs.
    """
    body = jaxprs.as_body(jaxpr)
    # JAX hoists the refs that inner bodies close over, so the outermost constants have them all.
    contents = {i: constant[...] for i, constant in enumerate(body.constants) if isinstance(constant, jax.Ref)}

    def run_on_copies(*inputs: Any) -> list[Any]:
        copies = {i: jax.new_ref(content) for i, content in contents.items()}
        constants = [copies.get(i, constant) for i, constant in enumerate(body.constants)]
        outputs = equations.run_body(body._replace(constants=constants), inputs)
        return [*outputs, *(copy[...] for copy in copies.values())]

    if contents:
        jaxpr = jax.make_jaxpr(run_on_copies)(*(var.aval for var in body.jaxpr.invars))
    return jaxprs.as_body(equations.without_refs(jaxpr))

"""NNX Variables with `hijax=True`, which JAX sees as values of their own type and not as pytrees."""

from __future__ import annotations

import sys
from typing import Any

import jax

from jaxloupe._compat import jaxprs, tracers
from jaxloupe.frameworks import nnx


def has_hijax_variables(jaxpr: jaxprs.AnyJaxpr) -> bool:
    variable_type = getattr(_variable_library(), "AbstractVariable", ())
    if not variable_type or not tracers.has_hijax(jaxpr):
        return False
    atoms = [*jaxprs.opened(jaxpr).invars, *(atom for eqn in jaxprs.equations_in(jaxpr) for atom in eqn.invars)]
    return any(isinstance(atom.aval, variable_type) for atom in atoms)


def sets_hijax_variables(jaxpr: jaxprs.AnyJaxpr) -> bool:
    return any(eqn.primitive.name == "set_variable" for eqn in jaxprs.equations_in(jaxpr))


def _variable_library() -> Any:
    return sys.modules.get("flax.nnx.variablelib")


def readable(variable: Any) -> Any:
    """Returns a plain Variable with the contents of a hijax one, which can be read without a trace noticing."""
    if not nnx.is_hijax(variable):
        return variable
    if not isinstance(variable, jax.core.Tracer):
        return jax.tree.unflatten(variable._treedef, variable._leaves)
    with tracers.in_trace_of(variable):
        return _variable_library()._get_hijax_state(variable)


def with_hijax(variable: Any, hijax: bool, value: Any) -> Any:
    """Returns a new Variable of the same type and metadata, with this value."""
    plain = readable(variable)
    return plain.from_metadata(value, plain.get_metadata() | {"hijax": hijax})


def stand_in_for_hijax(variable: Any, value: Any) -> Any:
    """Returns a Variable that behaves in a trace as this one does outside it.

    In Flax 0.12.8 a transformation can change a hijax Variable. In 0.12.12 it can only if that holds a ref, which is
    how a plain Variable behaves too.
    """
    transformations_can_mutate = hasattr(_variable_library().AbstractVariable, "lo_ty_qdd")  # Only the older has it.
    return with_hijax(variable, transformations_can_mutate and not isinstance(value, jax.Ref), value)

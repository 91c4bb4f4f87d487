"""The graph of a function that `jax.export` has serialized."""

from __future__ import annotations

import functools

import jax

from jaxloupe._compat import hlo
from jaxloupe.core.graph import Region
from jaxloupe.stages.hlo.graph import hlo_graph
from jaxloupe.stages.hlo.text import HloListing


def exported_graph(exported: jax.export.Exported) -> Region | None:
    """Returns the function's HLO graph, or None if it has symbolic lengths or XLA cannot read it."""
    for aval in exported.in_avals:
        if any(map(jax.export.is_symbolic_dim, aval.shape)):
            return None
    return _graph(exported.mlir_module_serialized)


@functools.lru_cache(maxsize=8)
def _graph(bytecode: bytes) -> Region | None:
    try:
        module = hlo.parse("bytecode", bytecode)
    except ValueError:
        return None
    return hlo_graph(module, HloListing(module), None, module.name, (), ())

"""See what a JAX function turns into, and batch thousands of small pytrees.

The names below are the public ones. Submodules are free to change.
"""

from jaxloupe.errors import JaxloupeError
from jaxloupe.graph.model import Graph
from jaxloupe.program import Program, show, trace
from jaxloupe.render.picture import Picture, write_graph
from jaxloupe.tracing.call import static
from jaxloupe.tracing.dump import dump_hlo_graph, dump_jaxpr

__all__ = [
    "Graph",
    "JaxloupeError",
    "Picture",
    "Program",
    "dump_hlo_graph",
    "dump_jaxpr",
    "show",
    "static",
    "trace",
    "write_graph",
]

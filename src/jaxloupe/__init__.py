"""See what a JAX function turns into, and batch thousands of small pytrees.

The names below are the public ones. Submodules are free to change.
"""

from jaxloupe.errors import JaxloupeError
from jaxloupe.graph.model import Graph
from jaxloupe.program import Program, load_hlo, show, trace
from jaxloupe.pytree.cast import tree_cast
from jaxloupe.pytree.concatenate import tree_concatenate
from jaxloupe.pytree.diff import tree_diff
from jaxloupe.pytree.group import Groups, tree_group
from jaxloupe.pytree.stack import tree_pad_stack, tree_stack
from jaxloupe.pytree.unstack import tree_take, tree_unstack
from jaxloupe.render.picture import Picture, write_graph
from jaxloupe.table import Table
from jaxloupe.tracing.call import static
from jaxloupe.tracing.dump import dump_hlo_graph, dump_jaxpr

__all__ = [
    "Graph",
    "Groups",
    "JaxloupeError",
    "Picture",
    "Program",
    "Table",
    "dump_hlo_graph",
    "dump_jaxpr",
    "load_hlo",
    "show",
    "static",
    "trace",
    "tree_cast",
    "tree_concatenate",
    "tree_diff",
    "tree_group",
    "tree_pad_stack",
    "tree_stack",
    "tree_take",
    "tree_unstack",
    "write_graph",
]

"""One call from a function to text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxloupe.capture.call import resolve_call
from jaxloupe.capture.capture import capture_with_inputs
from jaxloupe.core.collector import without_full_collections
from jaxloupe.draw.whole import Graph
from jaxloupe.stages.stages import Stages, TextOptions


def dump_jaxpr(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The Jaxpr of `fun(*args, **kwargs)` in JAX's syntax, with named scopes as comments.

    Takes whatever `trace` takes, and runs nothing. The same as `trace(...).text()`.

    Examples:
        >>> print(jl.dump_jaxpr(lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2, jnp.ones(3)))
        { lambda ; a:f32[3]. let
            b:f32[3] = sin a
            c:f32[3] = integer_pow[y=2] b
            d:f32[3] = cos a
            e:f32[3] = integer_pow[y=2] d
            f:f32[3] = add c e
          in (f,) }
    """
    return Stages(capture_with_inputs(resolve_call(fun, args, kwargs))[0]).text("jaxpr", TextOptions())


def dump_hlo_graph(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The whole lowered HLO program of `fun(*args, **kwargs)` as Graphviz source, in pure ASCII.

    Takes whatever `trace` takes, and runs nothing. The same as `trace(...).graph("hlo").to_dot()`.

    Examples:
        >>> graph = jl.dump_hlo_graph(lambda x: x + 1.0, jnp.ones(3))
        >>> graph.startswith("digraph") and graph.isascii()
        True
        >>> jl.write_graph(graph, "graph.gv").name
        'graph.gv'
    """
    with without_full_collections():
        return Graph(Stages(capture_with_inputs(resolve_call(fun, args, kwargs))[0]).graph("hlo")).to_dot()

"""One call from a function to text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxloupe.call.resolving import resolve_call
from jaxloupe.capture.as_jit import capture_with_inputs
from jaxloupe.core.collector import without_full_collections
from jaxloupe.draw.whole import Graph
from jaxloupe.stages.stages import Stages, TextOptions


def dump_jaxpr(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Returns the Jaxpr of `fun(*args, **kwargs)` in JAX's syntax, with named scopes as comments.

    It takes whatever `trace` takes, runs nothing, and is the same as `trace(...).text()`.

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
    capture, _ = capture_with_inputs(resolve_call(fun, args, kwargs))
    return Stages(capture).text("jaxpr", TextOptions())


def dump_hlo_graph(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Returns the whole lowered HLO program of `fun(*args, **kwargs)` as Graphviz source, in pure ASCII.

    It takes whatever `trace` takes, runs nothing, and is the same as `trace(...).graph("hlo").to_dot()`.

    Examples:
        >>> graph = jl.dump_hlo_graph(lambda x: x + 1.0, jnp.ones(3))
        >>> graph.startswith("digraph") and graph.isascii()
        True
        >>> jl.write_graph(graph, "graph.gv").name
        'graph.gv'
    """
    with without_full_collections():
        capture, _ = capture_with_inputs(resolve_call(fun, args, kwargs))
        return Graph(Stages(capture).graph("hlo")).to_dot()

"""Every operation of a tensor backend traces, lowers for every platform, and becomes DOT that Graphviz reads."""

import pytest
from catalogue import CATALOGUE
from support import nodes

import jaxloupe as jl
from jaxloupe.draw.bundled_dot import NEXT_GRAPH
from jaxloupe.draw.layout import lay_out


@pytest.mark.parametrize("name", CATALOGUE)
def test_operation(name):
    program = jl.trace(*CATALOGUE[name])
    views = [(program, "jaxpr"), *((program.for_platform(p), "hlo") for p in ("cpu", "cuda", "rocm", "tpu"))]
    source = NEXT_GRAPH.join(view.graph(stage).to_dot() for view, stage in views)
    layouts = lay_out(source, "plain", timeout=None).decode().split("\nstop\n")[:-1]
    drawn = [sum(line.startswith("node n") for line in layout.splitlines()) for layout in layouts]
    assert drawn == [len(nodes(view, stage)) for view, stage in views]

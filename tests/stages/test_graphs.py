"""The graph has exactly what JAX and XLA have, and its DOT text shows it."""

import re
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from hypothesis import example, given, strategies as st
from jax import lax
from jax.experimental import pallas
from jax.extend.core import Primitive, jaxprs_in_params
from support import names, nodes, parsed, shown

import jaxloupe as jl
from jaxloupe.core import graph as graph_module
from jaxloupe.draw.dot import DotText
from jaxloupe.draw.labels import MAX_LENGTH
from jaxloupe.draw.whole import main_region

X = jnp.arange(1.0, 9.0)
MESH = jax.sharding.Mesh(np.array(jax.devices()), ("d",))


@jax.custom_vjp
def custom(x):
    return jnp.tanh(x)


custom.defvjp(lambda x: (custom(x), x), lambda x, g: (g * x,))


def tanh_kernel(x, out):
    out[...] = jnp.tanh(x[...])


# Each has a `tanh` inside a body, and none outside.
NESTED = {
    "jit": jax.jit(lambda x: jax.jit(lambda y: jnp.tanh(y))(x)),
    "scan": lambda x: lax.scan(lambda c, v: (c + jnp.tanh(v), c), 0.0, x),
    "while": lambda x: lax.while_loop(lambda c: c[0] < x[1], lambda c: c + jnp.tanh(x), x),
    "switch": lambda x: lax.switch(x[0].astype(int), [jnp.sin, jnp.tanh, jnp.cos], x),
    "remat": lambda x: jax.checkpoint(jnp.tanh)(x),
    "custom_vjp": lambda x: custom(x),
    "custom_root": lambda x: lax.custom_root(lambda y: y - x, x, lambda f, y: jnp.tanh(y), lambda g, y: y),
    "linear_solve": lambda x: lax.custom_linear_solve(lambda v: 2 * v, x, lambda f, b: jnp.tanh(b)),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + lax.tanh(b), (0,)),
    "shard_map": lambda x: jax.shard_map(jnp.tanh, mesh=MESH, in_specs=jax.P("d"), out_specs=jax.P("d"))(x),
    "pallas": lambda x: pallas.pallas_call(tanh_kernel, jax.ShapeDtypeStruct((8,), x.dtype), interpret=True)(x),
}


@pytest.mark.parametrize("name", NESTED)
def test_bodies_are_boxes(name):
    program = jl.trace(NESTED[name], X)
    drawn, _, clusters = parsed(program.graph().to_dot())
    inside = {index for cluster in clusters for index in cluster.get("nodes", [])}
    assert [node["_gvid"] in inside for node in drawn if ">tanh<" in node["label"]] == [True]
    for stage in ("hlo", "optimized"):
        assert "tanh" in shown(program.graph(stage).to_dot())


def test_a_primitive_we_have_never_heard_of():
    novel = Primitive("novel")
    novel.def_abstract_eval(lambda x, **params: x)
    parts = tuple(jax.make_jaxpr(f)(1.0) for f in (jnp.tanh, jnp.exp))
    program = jl.trace(lambda x: novel.bind(x, parts=parts, rounds=3, state=object()), X)
    assert {"novel", "rounds=3", "novel: parts 0", "tanh", "exp"} <= set(shown(program.graph().to_dot()))


CASES = {
    **{name: (fun, (X,)) for name, fun in NESTED.items() if name != "custom_root"},
    "sort and scatter": (lambda x: (jnp.sort(x), x.at[x.astype(int)].add(1), lax.top_k(x, 2)), (X,)),
}


def case(name):
    return CASES[name] if name in CASES else programs.ALL[name](*([] if name == "ode" else [2]))


@pytest.mark.parametrize("name", [*CASES, *programs.ALL])
def test_node_for_node(name):
    fun, args = case(name)
    program = jl.trace(fun, *args)
    pending, seen, equations = [program._stages.capture.traced.jaxpr.jaxpr], set(), Counter()
    while pending:
        if (jaxpr := pending.pop()) not in seen:
            seen.add(jaxpr)
            equations.update(eqn.primitive.name for eqn in jaxpr.eqns)
            pending += [inner for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params)]
    if "call_hi_primitive" not in equations:
        assert Counter(node.op for node in nodes(program) if node.kind == "operation") == equations

    for stage in ("hlo", "optimized"):
        module = program._stages._module(stage)
        theirs = {
            (c.name, i.name): [o.name for o in i.operands()] for c in module.computations() for i in c.instructions()
        }
        ours = {}
        for region in graph_module.regions(main_region(program.graph(stage))):
            for node in region.nodes:
                if node.kind != "output":
                    ours[node.key] = [region.nodes[port.node].instruction for port in node.operands]
        # Output nodes stand for the root tuple.
        missing = theirs.keys() - ours.keys()
        assert [name.partition(".")[0] for _, name in missing] in ([], ["tuple"])
        assert ours == {key: operands for key, operands in theirs.items() if key not in missing}


@pytest.mark.parametrize("stage", ["jaxpr", "hlo", "optimized"])
def test_dot_has_every_node(stage):
    fun, args = programs.training(1)
    program = jl.trace(fun, *args)
    drawn, _, _ = parsed(program.graph(stage).to_dot())
    assert sum(not node["name"].startswith("return") for node in drawn) == len(nodes(program, stage))


@pytest.mark.parametrize("stage", ["jaxpr", "hlo", "optimized"])
def test_names_survive_dropped_arguments_hoisted_constants_and_tokens(stage):
    table = np.arange(1000, dtype=np.float32)

    def fun(unused, params, x):
        jax.debug.print("{}", x, ordered=True)
        return {"y": params["mu"] * table, "z": x}

    program = jl.trace(fun, 1.0, {"mu": jnp.ones(1)}, jnp.ones(2))
    types = {node.name: node.type_texts for node in main_region(program.graph(stage)).nodes}
    assert (types["params['mu']"], types["x"], types["result['y']"]) == (
        ("f32[1]",),
        ("f32[2]",),
        ("f32[1000]",),
    )
    assert names(program, "output", stage)[-2:] == ["result['y']", "result['z']"]


@pytest.mark.parametrize("stage", ["jaxpr", "hlo"])
def test_operand_order_shows_where_it_matters(stage):
    def labels(fun):
        drawn, edges, _ = parsed(jl.trace(fun, X, X).graph(stage).to_dot())
        title = {node["_gvid"]: re.search("<b>(.*?)</b>", node["label"])[1] for node in drawn}
        return {title[edge["tail"]]: edge.get("headlabel", "") for edge in edges if title[edge["tail"]] in "ab"}

    assert labels(lambda a, b: b - a) == {"b": "0", "a": "1"}
    assert labels(lambda a, b: b + a) == {"b": "", "a": ""}


def test_literals_and_attributes_are_written_in():
    program = jl.trace(lambda x: jnp.sum(1.5 - x > 0, axis=0), X)
    assert {"sub(1.5, •)", "axes=(0,)", "f32[8]"} <= set(shown(program.graph().to_dot()))
    assert {"1.5", "direction=GT", "dimensions={0}"} <= set(shown(program.graph("hlo").to_dot()))


def test_bodies_shared_at_every_level_are_drawn_once():
    def doubled(inner):
        return jax.jit(lambda x: inner(inner(x)))

    fun = jnp.sin
    for _ in range(30):
        fun = doubled(fun)
    program = jl.trace(fun, X)
    assert len(program.graph().to_dot()) < 50_000
    assert len(program.text(compact=True, source=True)) < 50_000


def named(name):
    def fun(x):
        return x

    fun.__name__ = name
    return jl.trace(fun, 1.0).graph().to_dot()


@given(st.text(min_size=1, max_size=MAX_LENGTH).filter(lambda text: text.isprintable() and text.strip()))
@example("<lambda>")
@example('μ "q" \\N \\l &amp; &#65; 😀 ]]> -- \\')
@example("a:b|{c} -> <b>")
def test_any_name_is_shown_as_text(name):
    source = named(name)
    assert source.isascii()
    assert name.strip() in [text.strip() for text in shown(source)]


def test_control_characters_are_escaped_and_long_names_cut():
    assert "a\\x00\\n\\ud800b" in shown(DotText("a\0\n\ud800b").__str__())
    (title,) = [text for text in shown(named("head" + "\\" * 20_000 + "tail")) if "head" in text]
    assert len(title) == MAX_LENGTH
    assert title.endswith("tail")


def test_a_long_chain_takes_linear_work():
    def work(length):
        def chain(x):
            for _ in range(length):
                x = lax.sin(x)
            return x

        program, calls = jl.trace(chain, 1.0), Counter()
        sys.setprofile(lambda frame, event, arg: calls.update([event]) if event == "call" else None)
        try:
            size = len(program.graph().to_dot())
        finally:
            sys.setprofile(None)
        return calls["call"] / length, size / length

    for small, large in zip(work(1000), work(10_000), strict=True):
        assert large < 1.1 * small

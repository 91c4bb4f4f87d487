"""A product keeps its layer when XLA folds a transposition into it, or the answer says that it may not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from stacks import DEPTH, FRAMEWORKS, X, network

import jaxloupe as jl

SIZE = 128
FLOPS = 2 * SIZE**3
BATCH = jnp.ones((SIZE, SIZE))
LAYERS = [eqx.nn.Linear(SIZE, SIZE, use_bias=False, key=jax.random.key(seed)) for seed in range(3)]


def apply(layer, x):
    return layer(x)


@jax.jit
def transposed(x):
    return x.T


def chain(call):
    def run(layers, x):
        for layer in layers:
            x = jnp.tanh(call(layer, x))
        return x.sum()

    return run


def batched(call):
    return chain(jax.vmap(call, (None, 0)))


def scanned(layers, x):
    return jax.lax.scan(lambda x, _: (x * batched(apply)(layers, x), None), x, length=2)[0]


PROGRAMS = {
    "vmap": (batched(apply), 1),
    "jit inside": (batched(jax.jit(apply)), 1),
    "jit outside": (chain(jax.jit(jax.vmap(apply, (None, 0)))), 1),
    "remat": (batched(jax.checkpoint(apply)), 1),
    "by hand": (chain(lambda layer, x: layer(x).T), 1),
    "in a callee": (chain(lambda layer, x: transposed(layer(x))), 1),
    "two calls deep": (chain(lambda layer, x: jax.jit(lambda _, y: transposed(y))(x, layer(x))), 1),
    "in a remat": (chain(lambda layer, x: jax.checkpoint(jnp.transpose)(layer(x))), 1),
    "through a callee": (chain(lambda layer, x: jax.jit(lambda a, b: (a + 1, b))(x, layer(x))[1].T), 1),
    "scan": (scanned, 2),
    "grad": (jax.grad(batched(apply), (0, 1)), 3),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_layer_has_its_own_products(name):
    fun, products = PROGRAMS[name]
    table = jl.profile(lambda layers, x: fun(layers, x), LAYERS, BATCH).time("module")
    flops = {row.name: row.flops for row in table if row.name.startswith("layers")}
    assert flops == {f"layers[{i}]": products * FLOPS for i in range(3)}
    assert "transposition" not in str(table)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_head_whose_caller_transposes_it(framework):
    model, call, name = network(framework, "unrolled")
    measured = jl.profile(lambda model, x: call(model, x).T, model, jnp.tile(X, (64, 1)))
    flops = {row.name: row.flops for row in measured.time("module")}
    assert flops[f"{name}.head"] == 2 * 256 * 8 * 2
    assert sum(row.endswith("dense") for row in flops) == DEPTH


def test_one_callee_transposes_two_layers_products():
    def run(layers, x):
        a, b = jax.jit(lambda *ys: [y.T for y in ys])(layers[0](x), layers[1](x[:, :64]))
        return jnp.tanh(a).sum() + jnp.tanh(b).sum()

    flops = {row.name: row.flops for row in jl.profile(run, LAYERS, BATCH).time("module")}
    assert (flops["layers[0]"], flops["layers[1]"]) == (FLOPS, FLOPS // 2)


def saved(tmp_path, fun, *args):
    (tmp_path / "module.txt").write_text(jax.jit(fun).lower(*args).compile().as_text())
    return jl.load_hlo(tmp_path / "module.txt")


def test_a_saved_module_is_doubted_wherever_it_names_lines(tmp_path):
    program = saved(tmp_path, batched(apply), LAYERS, BATCH)
    for table in (program.cost(), program.cost("function"), program.kernels()):
        assert "merged with a transposition" in table.to_markdown()
        assert "merged with a transposition" in table._repr_html_()
    assert "transposition" not in program.cost("primitive").to_markdown()
    assert "line and layer not sure" in program.draw().source
    traced = jl.trace(batched(apply), LAYERS, BATCH)
    assert "transposition" not in traced.kernels().to_markdown()
    assert "not sure" not in traced.graph("optimized").to_dot()


@pytest.mark.parametrize("fun", [lambda w, x: (x @ w).T, jax.grad(lambda w, x: jnp.tanh(x @ w).sum())])
def test_plain_text_has_the_doubt_too(tmp_path, fun):
    program = saved(tmp_path, fun, BATCH, BATCH)
    for table in (program.cost(), program.kernels()):
        assert "merged with a transposition" in str(table)
        assert "merged with a transposition" in table.to_markdown()


def test_an_einsum_transposes_its_own_product(tmp_path):
    program = saved(tmp_path, lambda a, b: jnp.einsum("ij,jk->ki", a, b), BATCH, BATCH)
    assert "transposition" not in program.cost().to_markdown()


def test_a_saved_trace_is_doubted(tmp_path):
    step = jax.jit(batched(apply))
    step(LAYERS, BATCH).block_until_ready()
    with jax.profiler.trace(tmp_path):
        for _ in range(3):
            step(LAYERS, BATCH).block_until_ready()
    assert "merged with a transposition" in str(jl.load_profile(tmp_path).time())

"""`upcast` in Flax layers, `missed-donation` and `outer-broadcast`, each beside its innocent look-alikes."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import line_with

import jaxloupe as jl

S, KEY, BF16 = jax.ShapeDtypeStruct, jax.random.key(0), jnp.bfloat16
HALF = S((2, 3, 4), BF16)
MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))


def findings(fun, *args):
    return list(jl.trace(fun, *args).lint())


def in_nnx(make, x=HALF):
    return findings(lambda layer, x: layer(x), nnx.eval_shape(lambda: make(nnx.Rngs(0))), x)


def in_linen(layer, x=HALF):
    return findings(lambda variables, x: layer.apply(variables, x), jax.eval_shape(layer.init, KEY, x), x)


LAYERS = {
    "nnx.Linear": lambda **kw: in_nnx(lambda r: nnx.Linear(4, 4, rngs=r, **kw)),
    "nnx.Conv": lambda **kw: in_nnx(lambda r: nnx.Conv(4, 4, (2,), rngs=r, **kw)),
    "nnx.Einsum": lambda **kw: in_nnx(lambda r: nnx.Einsum("bti,io->bto", (4, 4), rngs=r, **kw)),
    "nnx.LayerNorm": lambda **kw: in_nnx(lambda r: nnx.LayerNorm(4, rngs=r, **kw)),
    "nnx.MultiHeadAttention": lambda **kw: in_nnx(lambda r: nnx.MultiHeadAttention(2, 4, decode=False, rngs=r, **kw)),
    "nn.Dense": lambda **kw: in_linen(nn.Dense(4, **kw)),
    "nn.Conv": lambda **kw: in_linen(nn.Conv(4, (2,), **kw)),
    "nn.Einsum": lambda **kw: in_linen(nn.Einsum((4, 4), "bti,io->bto", **kw)),
    "nn.RMSNorm": lambda **kw: in_linen(nn.RMSNorm(**kw)),
    "nn.MultiHeadAttention": lambda **kw: in_linen(nn.MultiHeadAttention(2, **kw)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_flax_layer_without_dtype(name):
    (row,) = LAYERS[name]()
    assert (row.rule, row.line.partition(":")[0]) == ("upcast", "test_lint_arrays.py")
    assert "Give it dtype=jnp.bfloat16" in row.message
    assert LAYERS[name](dtype=BF16) == LAYERS[name](dtype=jnp.float32) == LAYERS[name](param_dtype=BF16) == []


def test_narrow_parameters_may_only_be_saving_memory():
    single = S(HALF.shape, jnp.float32)
    assert in_linen(nn.Dense(4, param_dtype=BF16), single) == []
    assert in_nnx(lambda rngs: nnx.Linear(4, 4, param_dtype=BF16, rngs=rngs), single) == []


def test_an_embedding_promotes_only_when_it_attends():
    embed, variables = nn.Embed(5, 4), {"params": {"embedding": S((5, 4), jnp.float32)}}
    assert in_linen(embed, S((3,), jnp.int32)) == []
    assert [row.rule for row in findings(functools.partial(embed.apply, method="attend"), variables, HALF)] == [
        "upcast"
    ]


def test_a_layer_of_the_users_may_ask_for_a_dtype_itself():
    class Attending(nn.Module):
        dtype: object = None

        def __call__(self, x):
            return nn.dot_product_attention(x, x, x, dtype=jnp.float32)

    assert in_linen(Attending()) == []


class Normed(nnx.Module):
    def __init__(self, rngs, dtype):
        self.norm, self.linear = nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 4, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(x))
        return self.linear(x)


def test_a_norm_is_blamed_only_if_its_result_stays_wide_by_accident():
    assert in_nnx(lambda rngs: Normed(rngs, BF16)) == in_nnx(lambda rngs: Normed(rngs, jnp.float32)) == []
    (row,) = in_nnx(lambda rngs: Normed(rngs, None))
    assert row.line == line_with(Normed, "self.norm(x)")
    assert "layer.norm (BatchNorm) has no dtype" in row.message


class Forgetful(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.Dense(4, dtype=BF16)(x)
        return nn.Dense(4, name="forgot")(x).astype(BF16), None


@pytest.mark.parametrize(
    "lift",
    [nn.remat, nn.jit, functools.partial(nn.scan, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)],
)
def test_a_layer_is_found_under_transformations_and_in_a_cached_body(lift):
    model = lift(Forgetful)()
    variables = jax.eval_shape(model.init, KEY, HALF, None)
    loss = jax.jit(lambda variables, x: model.apply(variables, x, None)[0].sum())
    jax.eval_shape(loss, variables, HALF)
    for _ in range(2):
        (row,) = findings(jax.grad(loss), variables, HALF)
        assert row.line == line_with(Forgetful, "forgot")
        assert ".forgot (Dense)" in row.message


LARGE, ROWS = S((3000, 3000), jnp.float32), S((8, 3000), jnp.float32)
ADAM = optax.adamw(1e-3)
STATE = jax.eval_shape(ADAM.init, LARGE)


def loss(weights, x):
    return jnp.sum(jnp.tanh(x @ weights)) + jnp.sum(weights**2)


def train(weights, state, x):
    updates, state = ADAM.update(jax.grad(loss)(weights, x), state, weights)
    return weights + updates, state


def donation(fun, *args):
    return "".join(row.message for row in findings(fun, *args) if row.rule == "missed-donation")


def test_the_remedy_saves_what_it_says():
    (row,) = findings(jax.jit(train), LARGE, STATE, ROWS)
    assert row.line == line_with(train, "def train")
    assert "weights, state (108 MB)" in row.message
    assert "donate_argnames=('weights', 'state')" in row.message
    mended = jax.jit(train, donate_argnames=("weights", "state"))
    assert findings(mended, LARGE, STATE, ROWS) == []
    assert mended.lower(LARGE, STATE, ROWS).compile().memory_analysis().alias_size_in_bytes // 10**6 == 108


def test_what_is_donated_already_is_left_out():
    assert "for state (72 MB)" in donation(jax.jit(train, donate_argnums=0), LARGE, STATE, ROWS)
    assert "for weights (36 MB)" in donation(jax.jit(train, donate_argnums=1), LARGE, STATE, ROWS)
    assert "add them to the jit's donate_argnums" in donation(jax.jit(lambda *xs: xs[0] + 1), LARGE)
    assert not donation(jax.jit(lambda a, b: a + b, donate_argnums=1), LARGE, LARGE)


def test_each_library_gets_its_own_remedy():
    assert 'donate="all"' in donation(eqx.filter_jit(train), LARGE, STATE, ROWS)
    assert not donation(eqx.filter_jit(train, donate="all"), LARGE, STATE, ROWS)

    def decay(model):
        model.kernel[...] *= 0.9

    model = nnx.eval_shape(lambda: nnx.Linear(3000, 3000, rngs=nnx.Rngs(0)))
    assert "donate_argnames=('model',)" in donation(nnx.jit(decay), model)
    assert not donation(nnx.jit(decay, donate_argnames=("model",)), model)
    assert not donation(nnx.jit(lambda model, x: model(x)), model, ROWS)


def test_a_part_is_not_donated_with_the_rest_of_its_argument():
    def decode(held, x):
        return held["cache"].at[:8].set(x @ held["weights"])

    message = donation(jax.jit(decode), {"cache": LARGE, "weights": LARGE}, ROWS)
    assert "held['cache'] (36 MB)" in message
    assert "arguments of their own" in message


OVERWRITABLE = {
    "stencil": lambda x: (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0)) / 2,
    "stencil by a factor": lambda x: 0.25 * sum(jnp.roll(x, by, axis) for by in (1, -1) for axis in (0, 1)),
    "loop": lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x - jax.grad(loss)(x, x[:8]), x),
    "scanned over": lambda x: jax.lax.map(jnp.sin, x),
    "branch": lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jax.checkpoint(jnp.cos), x),
    "shard_map": jax.shard_map(jnp.sin, mesh=MESH, in_specs=jax.P("data"), out_specs=jax.P("data")),
}
STILL_NEEDED = {
    "gradient": jax.grad(lambda x: loss(x, x[:8])),
    "gradient with decay": lambda x: jax.grad(loss)(x, x[:8]) + 0.1 * x,
    "product": lambda x: jnp.tanh(x @ x),
    "unchanged": lambda x: (x, x.sum()),
    "snapshot": lambda x: jnp.copy(x),
    "another type": lambda x: x.astype(BF16),
    "only its shape": lambda x: jnp.full_like(x, x.sum()),
}


@pytest.mark.parametrize("name", OVERWRITABLE | STILL_NEEDED)
def test_a_result_must_be_a_new_version_of_the_argument(name):
    assert bool(donation(jax.jit((OVERWRITABLE | STILL_NEEDED)[name]), LARGE)) == (name in OVERWRITABLE)


def test_a_result_that_is_sharded_in_another_way_cannot_take_the_arguments_place():
    split, whole = jax.NamedSharding(MESH, jax.P("data")), jax.NamedSharding(MESH, jax.P())
    assert donation(jax.jit(lambda x: x + 1, in_shardings=split, out_shardings=split), LARGE)
    assert not donation(jax.jit(lambda x: x + 1, in_shardings=split, out_shardings=whole), LARGE)


STACKED, STACKED_ROWS = S((2, 2000, 2000), jnp.float32), S((2, 8, 2000), jnp.float32)


def descend(rate, weights, x):
    return weights - rate * jax.lax.pmean(jax.grad(loss)(weights, x), "devices")


def test_a_pmap_is_told_the_position_to_donate():
    def pmapped(**options):
        return jax.pmap(descend, "devices", static_broadcasted_argnums=0, **options)

    args = jl.static(0.1), STACKED, STACKED_ROWS
    (row,) = findings(pmapped(), *args)
    assert row.line == line_with(descend, "def descend")
    assert "weights (32 MB)" in row.message
    assert "give the pmap donate_argnums=(1,)" in row.message
    assert findings(pmapped(donate_argnums=1), *args) == []
    compiled = pmapped(donate_argnums=1).lower(0.1, STACKED, STACKED_ROWS).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == 16_000_000  # On each of two devices.
    assert "add them to the pmap's donate_argnums" in donation(pmapped(donate_argnums=2), *args)
    assert "add them to the pmap's" in donation(functools.partial(pmapped(), 0.1), *args[1:])


def test_a_pmap_needs_the_same_mapped_axis_in_the_argument_and_the_result():
    def shift(weights, x):
        return weights + x.sum()

    cube = S((2, 2, 2_000_000), jnp.float32)
    assert donation(jax.pmap(shift, in_axes=(1, 0), out_axes=1), cube, STACKED_ROWS)
    assert not donation(jax.pmap(shift, in_axes=(1, 0)), cube, STACKED_ROWS)
    assert donation(jax.pmap(shift, in_axes=(None, 0), out_axes=None), LARGE, STACKED_ROWS)
    assert not donation(jax.pmap(shift, in_axes=(None, 0)), LARGE, STACKED_ROWS)
    assert not donation(jax.pmap(lambda x: (x, x.sum())), STACKED)


def test_the_pmaps_of_libraries_and_one_that_is_only_called():
    def decay(model):
        model.kernel[...] *= 0.9

    model = nnx.eval_shape(lambda: nnx.vmap(lambda _: nnx.Linear(2000, 2000, rngs=nnx.Rngs(0)))(jnp.ones(2)))
    assert "give the pmap donate_argnums=(0,)" in donation(nnx.pmap(decay), model)
    assert not donation(nnx.pmap(decay, donate_argnums=0), model)
    assert 'give the pmap donate="all"' in donation(eqx.filter_pmap(jnp.sin), STACKED)
    assert not donation(eqx.filter_pmap(jnp.sin, donate="all"), STACKED)
    assert not donation(lambda x: jax.pmap(jnp.sin)(x), STACKED)


def test_only_a_jit_with_32_megabytes_misses_a_donation():
    assert not donation(lambda x: x + 1, LARGE)
    assert donation(jax.jit(lambda xs: [x + 1 for x in xs]), [S((1_000_000,), jnp.float32)] * 8)
    assert not donation(jax.jit(lambda x: x + 1), S((7_999_999,), jnp.float32))


COLUMN, FLAT, SQUARE = jnp.ones((6, 1)), jnp.ones(6), jnp.ones((6, 6))
HEAD, NNX_HEAD = eqx.nn.Linear(6, 1, key=KEY), nnx.Linear(6, 1, rngs=nnx.Rngs(0))
OUTER = {
    "difference": lambda y, t, x: t - jnp.tanh(y),
    "comparison": lambda y, t, x: (y > 0) == t,
    "where": lambda y, t, x: jnp.where(t > 0, y, 0),
    "product": lambda y, t, x: x @ y - t,
    "captured labels": lambda y, t, x: x @ y - FLAT,
    "Equinox": lambda y, t, x: jax.vmap(HEAD)(x) - t,
    "NNX": lambda y, t, x: NNX_HEAD(x) - t,
    "Linen": lambda y, t, x: nn.Dense(1).apply({"params": {"kernel": y, "bias": t[:1]}}, x) - t,
    "dropout": lambda y, t, x: eqx.nn.Dropout(0.5)(x @ y, key=KEY) - t,
    "Optax": lambda y, t, x: optax.sigmoid_binary_cross_entropy(y, t),
    "batch": lambda y, t, x: y[jnp.arange(3)] - t[:3],
    "grad": jax.grad(lambda y, t, x: jax.checkpoint(lambda y: ((x @ y - t) ** 2).sum())(y)),
    "scan": lambda y, t, x: jax.lax.scan(lambda y, t: (y * 2, y - t), y, x),
    "vmap": lambda y, t, x: jax.vmap(lambda t: y - t)(x),
    "shard_map": jax.shard_map(lambda y, t, x: y - t, mesh=MESH, in_specs=jax.P("data"), out_specs=jax.P("data")),
}
MEANT = {
    "indexed column": lambda y, t, x: jnp.sin(t[:, None]) - x[0],
    "indexed row": lambda y, t, x: y - t[None, :],
    "sliced column": lambda y, t, x: x[:, :1] - t,
    "expand_dims": lambda y, t, x: jnp.expand_dims(x[0], 1) - t,
    "reshape": lambda y, t, x: x[0].reshape(-1, 1) - t,
    "indexed outside a call": lambda y, t, x: jax.jit(jax.checkpoint(lambda y, t: y - t))(x[0][:, None], t),
    "indexed before a product": lambda y, t, x: x @ t[:, None] - t,
    "indexed with NumPy": lambda y, t, x: np.arange(6.0)[:, None] - t,
    "keepdims": lambda y, t, x: x.sum(1, keepdims=True) + x.sum(0),
    "transpose": lambda y, t, x: y - y.T,
    "itself": lambda y, t, x: y - y.ravel(),
    "outer": lambda y, t, x: (jnp.outer(y, t), jnp.kron(y, t), jnp.subtract.outer(y, t)),
    "broadcast_to": lambda y, t, x: jnp.broadcast_to(y, (6, 6)) - t,
    "other lengths": lambda y, t, x: y - t[:5],
    "tiled": lambda y, t, x: jnp.ones((6, 1)) * t,
    "one-hot": lambda y, t, x: y == jnp.arange(6),
    "features": lambda y, t, x: jnp.sin(y * t) @ x,
    "with a matrix": lambda y, t, x: jnp.where(y > 0, x, t),
    "vmap of scalars": lambda y, t, x: jax.vmap(lambda y: y - t)(x[0]),
    "vmap of rows": lambda y, t, x: jax.vmap(lambda y: y - t)(y),
    "vmap of a scan under grad": jax.grad(
        lambda y, t, x: jax.vmap(lambda y, x: jax.lax.scan(lambda x, _: (x * (y - t), x), x, length=2)[0])(y, x).sum(),
        2,
    ),
    "vmap of a call": lambda y, t, x: jax.vmap(jax.jit(lambda y: y - t))(y),
    "grad": jax.grad(lambda y, t, x: ((x @ y)[:, 0] * t).sum()),
}


@pytest.mark.parametrize(
    "name", [*(("outer", name) for name in OUTER), *(("meant", name) for name in MEANT)], ids=" ".join
)
def test_a_column_against_a_flat_array(name):
    cases = OUTER if name[0] == "outer" else MEANT
    rows = [row for row in findings(cases[name[1]], COLUMN, FLAT, SQUARE) if row.rule == "outer-broadcast"]
    assert [row.line.partition(":")[0] for row in rows] == ["test_lint_arrays.py"] * (cases is OUTER)


def test_a_symbolic_length_and_a_transposed_row():
    (n,) = jax.export.symbolic_shape("n")
    (row,) = findings(lambda y, t: y - t, S((n, 1), jnp.float32), S((n,), jnp.float32))
    assert "f32[n,1] against f32[n] to f32[n,n]" in row.message
    assert findings(lambda y, t: y.T - t, COLUMN.T, FLAT) == []


def test_a_gate_is_no_outer_product_when_the_batch_equals_the_width():
    gated = jl.trace(
        lambda w, scale, x: jax.nn.sigmoid(x @ w) * scale * x, jnp.ones((8, 1)), jnp.ones(8), jnp.ones((8, 8))
    )
    assert not gated.lint()


def test_an_argument_that_is_scaled_down_is_still_the_one_to_donate():
    def relax(u, source):
        return 0.25 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0)) - source

    assert "donate_argnames=('u',)" in donation(jax.jit(relax), LARGE, LARGE)

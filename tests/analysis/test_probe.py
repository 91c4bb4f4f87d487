"""`probe`, against Linen's `capture_intermediates`, gradients taken directly, and NumPy."""

from xml.etree import ElementTree

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from hypothesis import given, strategies as st
from stacks import DEPTH, FRAMEWORKS, LAYOUTS, EquinoxDense, LinenNet, X, loss_of, network
from support import SVG, line_with, shown

import jaxloupe as jl
from jaxloupe.analysis.values import statistics

MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "copy"))
LAYER = EquinoxDense(jnp.eye(8) * 2)


def rms(array):
    return pytest.approx(float(np.sqrt(np.mean(np.square(np.asarray(array, np.float64))))), rel=1e-4)


def rows_of(values, suffix="", backward=False, **options):
    return [row for row in values.table(**options) if row.name.endswith(suffix) and row.backward == backward]


@pytest.fixture(scope="module")
def truth():
    """Each dense layer's output as Linen captures it, and the gradient of something that is added to that."""
    params, call, _ = network("linen")
    captured = LinenNet("unrolled").apply(params, X, capture_intermediates=True)[1]["intermediates"]
    outputs = [captured[f"blocks_{i}"]["dense"]["__call__"][0] for i in range(DEPTH)]

    def loss(nudges):
        def nudged(method, args, kwargs, context):
            path = context.module.path
            return method(*args, **kwargs) + nudges[int(path[0][-1])] if len(path) == 2 else method(*args, **kwargs)

        with linen.intercept_methods(nudged):
            return loss_of(call)(params, X)

    return jax.device_get((outputs, jax.grad(loss)([jnp.zeros_like(output) for output in outputs])))


def spread(call):
    return jax.shard_map(call, mesh=MESH, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))


def with_custom_rule(call):
    wrapped = jax.custom_vjp(call)
    wrapped.defvjp(lambda *args: jax.vjp(call, *args), lambda pullback, cotangent: pullback(cotangent))
    return wrapped


WRAPPERS = {
    "plain": lambda call: call,
    "jit": jax.jit,
    "vmap": lambda call: jax.vmap(call, (None, 0)),
    "remat": jax.checkpoint,
    "cond": lambda call: lambda model, x: jax.lax.cond(x[0, 1] > 0, call, lambda model, x: x[:, :2], model, x),
    "custom_vjp": with_custom_rule,
    "shard_map": spread,
}
# Each wrapper meets each framework and each layout.
CASES = [(f, LAYOUTS[(i + j) % 3], name) for i, name in enumerate(WRAPPERS) for j, f in enumerate(FRAMEWORKS)]


@pytest.mark.parametrize(("framework", "layout", "wrapper"), CASES)
def test_each_layers_output_and_gradient(truth, framework, layout, wrapper):
    model, call, _ = network(framework, layout)
    step = jax.value_and_grad(loss_of(WRAPPERS[wrapper](call)))
    (value, _), values = jl.probe(step)(model, X)
    np.testing.assert_allclose(value, loss_of(call)(model, X), rtol=1e-5)
    for backward, arrays in enumerate(truth):
        rows = rows_of(values, ".dense", backward)[:: -1 if backward else 1]
        assert [row.rms for row in rows] == list(map(rms, arrays))
        assert [(row.min, row.max) for row in rows] == [pytest.approx((a.min(), a.max()), rel=1e-4) for a in arrays]
        assert [row.iterations for row in rows] == [() if layout == "unrolled" else (i,) for i in range(DEPTH)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_kept_outputs_and_the_order_of_rows_under_an_outer_jit(truth, framework):
    model, call, name = network(framework, "scan of remat")
    _, values = jax.jit(jl.probe(jax.grad(loss_of(call)), keep=["dense", "head"]))(model, X)
    np.testing.assert_allclose(values["blocks.dense"], truth[0], atol=1e-5)
    forward = [*[f"{name}.blocks.dense", f"{name}.blocks"] * DEPTH, f"{name}.head", name]
    assert [row.name for row in values.table()] == forward + forward[::-1]
    with pytest.raises(KeyError, match="Did you mean"):
        values[f"{name}.haed"]


def test_what_keep_gives():
    model, call, _ = network("equinox")
    result, values = jl.probe(jax.vmap(call, (None, 1)), keep=("EquinoxDense", "blocks"))(model, X.T)
    np.testing.assert_allclose(values["head"], result)
    assert list(values["blocks"]) == [f"model.blocks[{i}]" for i in range(DEPTH)]
    first, second = jl.probe(lambda layer, x: layer(layer(x)), keep="layer")(LAYER, X)[1]["layer"]
    np.testing.assert_allclose([first, second], [2 * X, 4 * X])
    shards = jl.probe(spread(lambda layer, x: layer(x)), keep="layer")(LAYER, X)[1]["layer"]
    np.testing.assert_allclose(shards, 2 * X.reshape(2, 2, 8))
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        jl.probe(call, keep="haed")(model, X)


def test_keep_takes_functions_and_lines():
    def inner(x):
        return jnp.tanh(x) + 1

    def outer(layer, x):
        return inner(layer(x)).sum()

    values = jl.probe(outer, keep=[inner, line_with(inner, "tanh")])(LAYER, X)[1]
    np.testing.assert_allclose([values[inner], values[line_with(inner, "tanh")]], [jnp.tanh(2 * X) + 1] * 2, rtol=1e-6)


def test_a_branch_that_is_not_taken_has_no_rows():
    probed = jl.probe(lambda layer, x, flag: jax.lax.cond(flag, lambda x: layer(x), jnp.sin, x), keep="layer")
    taken, skipped = (probed(LAYER, X, jnp.array(flag))[1] for flag in (True, False))
    assert (len(taken.table()), len(skipped.table())) == (1, 0)
    np.testing.assert_allclose(taken["layer"], 2 * X)
    with pytest.raises(KeyError, match="did not take"):
        skipped["layer"]


def test_long_scans_and_while_loops_are_summed_up():
    def scanned(layer, x):
        return jax.lax.scan(lambda x, _: (layer(x), None), x, length=200)[0]

    def looped(layer, x):
        return jax.lax.while_loop(lambda x: x.max() < 10, lambda x: layer(x), x)

    values = jl.probe(scanned)(LAYER, jnp.ones(8))[1]
    assert [(row.iterations, row.nonfinite, row.max) for row in values.table()] == [((None,), 73 * 8, 2.0**127)]
    assert "from trip 127 on" in str(values.table())
    (row,) = jl.probe(looped)(LAYER, jnp.ones(8))[1].table()
    assert (row.min, row.max, row.rms) == (2, 16, rms([2, 4, 8, 16]))
    lanes = jnp.array([[1.0] * 8, [6.0] * 8])
    np.testing.assert_array_equal(jl.probe(jax.vmap(looped, (None, 0)))(LAYER, lanes)[0], [[16] * 8, [12] * 8])
    with pytest.raises(ValueError, match="while loop"):
        jl.probe(looped, keep="layer")(LAYER, X)


def test_devices_count_each_element_once_and_gather_nothing():
    x = X.at[0, 0].set(jnp.nan)
    assert [row.nonfinite for row in jl.probe(spread(lambda layer, x: layer(x)))(LAYER, x)[1].table()] == [8]
    sharded = jax.device_put(x, jax.NamedSharding(MESH, jax.P("data")))
    probed = jax.jit(jl.probe(lambda layer, x: layer(x)))
    assert [row.nonfinite for row in probed(LAYER, sharded)[1].table()] == [8]
    text = probed.lower(LAYER, sharded).compile().as_text()
    assert "all-reduce" in text
    assert "all-gather" not in text
    assert "callback" not in text


def test_explicit_sharding():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        model, call, _ = network("equinox", "scan")
        _, values = jl.probe(jax.grad(loss_of(call)))(model, jax.device_put(X, jax.P("data")))
    assert rows_of(values, "head")[0].rms == rms(call(network("equinox")[0], X))


@pytest.mark.parametrize(
    "wrap", [lambda f: jl.probe(f), lambda f: jl.probe(nnx.jit(f)), lambda f: nnx.jit(jl.probe(f))]
)
def test_nnx_updates_happen_once(wrap):
    def build():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(x) ** 3))(model))
        model.mean = nnx.Intermediate(x.mean())
        return model

    ours, theirs = build(), build()
    returned, values = wrap(step)(*ours, X)
    nnx.jit(step)(*theirs, X)
    assert returned is ours[0]
    assert not jl.tree_diff(nnx.state(ours), nnx.state(theirs), rtol=1e-4, atol=1e-5)
    assert [row.name for row in rows_of(values)] == [*(f"model.layers[{i}]" for i in range(3)), "model"]


def likelihood(rate, counts):
    expected = jnp.exp(rate) + 1
    for _ in range(2):
        expected = jnp.sqrt(expected * 2)
    return total(expected - counts * jnp.log(expected))


def total(terms):
    return terms.sum()


def test_lines_and_functions_with_their_gradients():
    rate, counts = jnp.array([0.0, 1.0]), jnp.array([3.0, 5.0])
    values = jl.probe(jax.grad(likelihood), by="line")(rate, counts)[1]
    lines = [line_with(likelihood, text) for text in ("jnp.exp", "jnp.sqrt", "jnp.sqrt", "jnp.log")]
    assert [row.name for row in rows_of(values)] == [*lines, line_with(total, "sum")]
    expected = jnp.sqrt(2 * jnp.sqrt(2 * (jnp.exp(rate) + 1)))
    assert rows_of(values, lines[1])[1].rms == rms(expected)
    assert rows_of(values, lines[1], True)[0].rms == rms(1 - counts / expected)
    values = jl.probe(jax.jit(jax.vmap(jax.grad(likelihood))), by="function")(rate[:, None], counts[:, None])[1]
    assert [row.name for row in values.table()] == ["total", "likelihood", "likelihood", "total"]
    assert "by=" in str(jl.probe(likelihood)(rate, counts)[1])


def test_lines_of_a_scanned_simulator():
    def trip(x, force):
        x = x + jnp.tanh(force)
        return x, x.sum()

    values = jl.probe(lambda forces: jax.lax.scan(trip, X[0], forces, reverse=True)[0], by="line")(X)[1]
    assert [(row.iterations, row.rms) for row in rows_of(values, line_with(trip, "tanh"))] == [
        ((i,), rms(X[0] + jnp.tanh(X[i:]).sum(0))) for i in (3, 2, 1, 0)
    ]


@pytest.mark.parametrize("reverse", [False, True])
def test_rows_and_kept_values_of_a_scan_are_numbered_as_xs_is(reverse):
    def outputs(layer, xs, nudges):
        def trip(carry, slices):
            output = layer(carry + slices[0]) + slices[1]
            return jnp.tanh(output), output

        return jax.lax.scan(trip, X[0], (xs, nudges), reverse=reverse)

    gradient = jax.grad(lambda layer, xs, nudges: outputs(layer, xs, nudges)[0].sum(), 2)
    args = LAYER, X / 9, jnp.zeros_like(X)
    values = jl.probe(gradient, keep="layer")(*args)[1]
    forward, backward = outputs(*args)[1], gradient(*args)
    np.testing.assert_allclose(values["layer"], forward, rtol=1e-5)
    order = [3, 2, 1, 0] if reverse else [0, 1, 2, 3]
    expected = [((i,), rms(forward[i])) for i in order] + [((i,), rms(backward[i])) for i in order[::-1]]
    assert [(row.iterations, row.rms) for row in values.table()] == expected


@pytest.mark.parametrize(("reverse", "forward", "backward"), [(False, "on", "down"), (True, "down", "on")])
def test_the_first_bad_trip_of_a_long_scan_is_an_index_into_xs(reverse, forward, backward):
    def loss(layer, xs, weights):
        def trip(carry, slices):
            output = layer(carry / 2 + slices[0])
            return output, output.sum() * slices[1]

        return jax.lax.scan(trip, X[0], (xs, weights), reverse=reverse)[1].sum()

    probed, fine = jl.probe(jax.grad(loss)), jnp.ones(200)
    spoiled = fine.at[30].set(jnp.nan)
    assert f"from trip 30 {forward}." in " ".join(str(probed(LAYER, spoiled, fine)[1]).split())
    assert f"from trip 30 {backward}." in " ".join(str(probed(LAYER, fine, spoiled)[1]).split())


def test_it_is_a_transformation_like_any_other():
    @jax.custom_jvp
    def surprising(x):
        return LAYER(x)

    surprising.defjvp(lambda primals, tangents: (surprising(*primals), 7 * tangents[0]))
    gradient, values = jax.grad(lambda x: jl.probe(lambda y: (surprising(y) + x).sum())(x), has_aux=True)(X)
    np.testing.assert_allclose(gradient, 8)
    assert values.table()[0].rms == rms(2 * X)

    scale, probed = [1.0], jl.probe(lambda x, axis: {"b": LAYER(x).sum(axis) * scale[0], "a": "text"})
    assert probed(X, axis=1)[0]["a"] == "text"
    scale[0] = 2.0
    np.testing.assert_allclose(probed(X, axis=1)[0]["b"], 4 * X.sum(1), rtol=1e-5)
    assert jl.probe(jax.jit(lambda x, n: LAYER(x)[:n], static_argnames="n"))(X, 2)[0].shape == (2, 8)
    assert jl.probe(eqx.filter_jit(lambda x, n: LAYER(x)[:n]))(X, 2)[0].shape == (2, 8)


def test_what_cannot_be_watched_is_said():
    solved = jl.probe(lambda b: jax.scipy.sparse.linalg.cg(LAYER, b, maxiter=2)[0])(X[0])[1]
    assert "inside custom_linear_solve cannot be watched" in str(solved)


def test_steps_stack_and_the_first_unhealthy_row_is_marked(tmp_path):
    model, call, _ = network("equinox")
    probed = jl.probe(jax.grad(loss_of(call)))
    broken = eqx.tree_at(lambda model: model.blocks[1].dense.kernel, model, replace_fn=lambda kernel: kernel * 1e6)
    steps = [probed(net, X)[1] for net in (model, broken)]
    assert "unhealthy" not in str(steps[0].table())
    stack = jl.tree_stack(steps)
    assert [row.iterations for row in rows_of(stack, "head")] == [(0,), (1,)]
    (marked,) = [line for line in str(stack.table("float16")).splitlines() if line.endswith("<-- here")]
    assert marked.startswith("model.blocks[1].dense  forward [1]")
    assert jl.tree_unstack(stack)[1].table() == steps[1].table()

    assert "Findings" in steps[0].draw(max_nodes=20).save(tmp_path / "page.html").read_text("utf-8")
    page = steps[1]._repr_html_()
    plot = ElementTree.fromstring(page[page.index("<svg") : page.index("</div>")])
    assert {"model.head", "float16", "gradients"} <= {text.text for text in plot.iter(f"{SVG}text")}
    assert f"RMS {rows_of(steps[0], 'head')[0].rms:.3g}" in shown(steps[0].draw(max_nodes=20).source)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'module', 'line', 'function'"):
        jl.probe(jnp.sin, by="layer")
    with pytest.raises(TypeError, match="takes a function"):
        jl.probe(X)
    with pytest.raises(ValueError, match="not for int8"):
        jl.probe(LAYER)(X)[1].table("int8")
    with pytest.raises(TypeError, match="read them outside"):
        jax.jit(lambda x: jl.probe(LAYER)(x)[1].table())(X)


EDGES = [
    np.nextafter(np.float32(limit), np.float32(side))
    for name in statistics.DTYPES[:-2]
    for limit in statistics.limits(name)
    for side in (0, limit, np.inf)
]


@given(st.lists(st.floats(width=32, allow_subnormal=False) | st.sampled_from(EDGES), min_size=12, max_size=12))
def test_statistics_are_numpys(numbers):
    for array in (np.array(numbers, np.float32), np.resize(np.array(EDGES, np.float32), 60)):
        vector = statistics.decoded(np.asarray(statistics.statistics_of(array)), np)
        finite = array[np.isfinite(array)]
        assert vector[statistics.NONFINITE] == array.size - finite.size
        if finite.size:
            assert (vector[statistics.MIN], -vector[statistics.NEGATED_MAX]) == (finite.min(), finite.max())
            assert vector[statistics.RMS] == rms(finite)
        for name in statistics.DTYPES[:-1]:
            with np.errstate(all="ignore"):
                cast = finite.astype(jnp.dtype(name)).astype(np.float32)
            lost = [np.sum((cast == 0) & (finite != 0)), np.sum(~np.isfinite(cast))]
            assert [vector[field] for field in statistics.count_fields(name)] == lost, name


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.full(2**18 + 1, 300, "float16"), (300, 300, 300)),
        (np.array([3, -4], "int8"), (-4, 3, 12.5**0.5)),
        (np.array([3 + 4j], "complex64"), (5, 5, 5)),
        (np.array([1e-30, 0], jnp.bfloat16), (0, 1e-30, 0.707e-30)),
        (np.array([1e300, -1e300]), (-1e300, 1e300, 1e300)),
    ],
)
def test_other_types(array, expected):
    class Same(eqx.Module):
        def __call__(self, x):
            return x

    with jax.enable_x64(array.dtype == np.float64):
        (row,) = jl.probe(Same())(array)[1].table()
    assert (row.min, row.max, row.rms) == pytest.approx(expected, rel=5e-3, abs=0)


def test_a_layer_without_arrays_has_a_row_under_grad():
    def loss(layers, x):
        for layer in layers:
            x = layer(x)
        return x.sum()

    layers = [LAYER, eqx.nn.Lambda(jnp.exp), eqx.nn.Identity(), eqx.nn.Identity()]
    values = jl.probe(lambda layers, x: eqx.filter_grad(loss)(layers, x), keep="layers[1]")(layers, X)[1]
    assert [row.name for row in rows_of(values)] == ["layers[0]", "layers[1]", "Identity", "Identity"]
    np.testing.assert_allclose(values["layers[1]"], jnp.exp(2 * X), rtol=1e-6)


def test_a_custom_rule_with_an_effect_is_kept():
    @jax.custom_jvp
    def noisy(x):
        jax.debug.callback(lambda: None)
        return LAYER(x)

    noisy.defjvp(lambda primals, tangents: (2 * primals[0], -tangents[0]))
    gradient, values = jax.grad(jl.probe(lambda x: noisy(x).sum()), has_aux=True)(X)
    np.testing.assert_allclose(gradient, -1)
    assert "cannot be watched" in str(values)


def test_a_function_is_known_by_what_it_really_returns():
    def both(x):
        first = jnp.exp(x)
        second = first * 2
        _ = jnp.sin(x)
        return second, {"first": first, "where": first.argmax()}

    values = jl.probe(lambda x: both(x)[0].sum(), by="function", keep=both)(X)[1]
    assert not jl.tree_diff(values[both], both(X), rtol=1e-6)
    assert [row.name for row in values.table()] == ["both", "both", "<lambda>"]


def test_a_gradient_that_remat_computes_again_has_one_row():
    def penalty(x):
        return jnp.sum(jax.grad(lambda x: jnp.sin(LAYER(x)).sum())(x) ** 2)

    plain, rematted = (rows_of(jl.probe(jax.grad(f))(X)[1], backward=True) for f in (penalty, jax.checkpoint(penalty)))
    assert [row.rms for row in rematted] == pytest.approx([row.rms for row in plain])


def test_a_layer_that_is_the_same_in_every_trip_has_every_trip():
    def loss(layer, x):
        return jax.lax.scan(lambda h, _: (jnp.sin(h * layer(x)), None), x, length=3)[0].sum()

    values = jl.probe(jax.grad(loss), keep="layer")(LAYER, X)[1]
    assert [row.iterations for row in values.table()] == [(0,), (1,), (2,), (2,), (1,), (0,)]
    np.testing.assert_allclose(values["layer"], [2 * X] * 3)


def test_trips_that_skip_a_kept_layer_are_masked():
    def every_other(layer, x):
        return jax.lax.map(lambda i: jax.lax.cond(i % 2, lambda: layer(x), lambda: x), jnp.arange(3))

    kept = jl.probe(every_other, keep="layer")(LAYER, X[0])[1]["layer"]
    assert kept.mask.all(1).tolist() == [True, False, True]
    np.testing.assert_allclose(kept[1], 2 * X[0])


def either(layer, x, flag):
    return jax.lax.cond(flag, jax.jit(lambda x: layer(x)), lambda x: jnp.where(x > 0, x, 0), x)


def until(layer, x, flag):
    return jax.lax.while_loop(lambda state: state[0] < flag + 1, lambda s: (s[0] + 1, layer(s[1])), (0, x))[1]


@pytest.mark.parametrize("control", [either, until])
@pytest.mark.parametrize("flags", [jnp.array([True, False]), jnp.array(True)])
def test_a_note_names_rows_that_count_values_which_vmap_discards(control, flags):
    def run(layers, xs, flags):
        return jax.vmap(lambda x, flag: layers[0](control(layers[1], x, flag)), (0, 0 if flags.ndim else None))(
            xs, flags
        )

    text = str(jl.probe(run)([LAYER, LAYER], jnp.stack([X, X]), flags)[1].table())
    assert ("in the rows of layers[1]." in " ".join(text.split())) == bool(flags.ndim)
    assert ("Under vmap" in text) == bool(flags.ndim)


@pytest.mark.parametrize("size", [2**17, 2**22 + 5])
def test_the_rms_of_a_long_array_does_not_drift(size):
    array = np.full(size, 0.1, np.float32)
    array[-1] = np.nan
    vector = statistics.decoded(np.asarray(statistics.statistics_of(array)), np)
    assert (vector[statistics.FINITE], vector[statistics.NONFINITE]) == (size - 1, 1)
    assert vector[statistics.RMS] == pytest.approx(0.1, rel=5e-4)


def test_values_stack_whether_or_not_two_arguments_were_one():
    def both(x, y):
        first = x.T
        return first, y.T

    probed = jl.probe(both, by="line")
    steps = [jax.jit(lambda x: probed(x, x))(X)[1], jax.jit(probed)(X, X + 1)[1]]
    assert jax.tree.structure(steps[0]) == jax.tree.structure(steps[1])


def test_an_array_that_only_in_shardings_splits_is_not_gathered():
    split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "data"), jax.P(None, "data"))
    probed = jax.jit(jl.probe(lambda x: x * 2, by="line"), in_shardings=split)
    text = probed.lower(np.ones((64, 64), "float32")).compile().as_text()
    assert "all-reduce" in text
    assert not any(name in text for name in ("all-gather", "all-to-all"))

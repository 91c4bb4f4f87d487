"""`find_nan`: the NaN that reaches the output, and not the first one or a harmless one."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, strategies as st
from jax import lax
from support import line_with

import jaxloupe as jl

X = jnp.array([1.0, 4.0, -2.0, 3.0])


def bad(x):
    harmless = jnp.where(x > 100, jnp.sqrt(x - 100), 0.0)
    return harmless + jnp.log(x)


def with_rule(kind):
    fun = kind(bad)
    if kind is jax.custom_jvp:
        fun.defjvp(lambda primals, tangents: (fun(*primals), *tangents))
    else:
        fun.defvjp(lambda x: (bad(x), None), lambda _, g: (g,))
    return fun


WRAPPERS = {
    "plain": bad,
    "jit": jax.jit(bad),
    "donating jit inside": lambda x: jax.jit(bad, donate_argnums=0)(x + 0),
    "remat": jax.checkpoint(bad),
    "custom_jvp": with_rule(jax.custom_jvp),
    "custom_vjp": with_rule(jax.custom_vjp),
    "vmap": jax.vmap(bad),
    "cond": lambda x: lax.cond(x[0] > 0, bad, lambda x: jnp.sqrt(-x), x),
    "switch": lambda x: lax.switch(7, [jnp.sin, jnp.arccos, bad], x),
    "batched cond": jax.vmap(lambda x: lax.cond(x < 2, bad, lambda x: jnp.sqrt(x - 1.5), x)),
    "half precision": lambda x: bad(x.astype("bfloat16")),
    "ref": lambda x: through_a_ref(bad(x)),
}


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x
    return ref[...]


@pytest.mark.parametrize("case", WRAPPERS)
def test_through_every_kind_of_call(case):
    report = jl.find_nan(WRAPPERS[case], X)
    assert (report.primitive, report.index, report.operands) == ("log", (2,), (-2.0,))
    assert (report.line, report.iterations, report.backward) == (line_with(bad, "log"), (), False)
    assert report.stack[-1] == f"{report.line} in bad"
    assert jl.find_nan(WRAPPERS[case], abs(X)) is None


MOVES = [
    jnp.transpose,
    lambda a: a[::-1],
    lambda a: a.reshape(2, 8).T.reshape(4, 4),
    lambda a: jnp.roll(a, 1, 1),
    lambda a: a[jnp.array([2, 0, 3, 1])],
    lambda a: jnp.pad(a, 1)[:4, 1:5],
    lambda a: jnp.concatenate([a[2:], a[:2]]),
    lambda a: a.at[1].set(a[3]),
    lambda a: jnp.where(jnp.tri(4, dtype=bool), a, a.T),
    lambda a: lax.scan(lambda c, row: (row, c), a[3], a)[1],
    lambda a: lax.map(jnp.flip, a),
]


@given(st.lists(st.sampled_from(MOVES), max_size=4), st.integers(0, 3), st.integers(0, 3))
def test_of_many_nans_the_one_that_arrives_is_found(moves, i, j):
    def moved(a):
        for move in moves:
            a = move(a)
        return a[i, j]

    labels = -1 - jnp.arange(16.0).reshape(4, 4)
    report, expected = jl.find_nan(lambda a: moved(jnp.log(a)), labels), float(moved(labels))
    assert (report.operands if report else (0.0,)) == (expected,)


def test_products_and_reductions_lead_to_their_own_row():
    def fun(a):
        return (jnp.log(a) @ jnp.ones((3, 2))).max(1)[1]

    assert jl.find_nan(fun, jnp.array([[-1.0, 1, 1], [1, 1, -5], [1, -7, 1]])).index == (1, 2)


def counting_down(x, _):
    return x - 1 + 0 * jnp.log(x), x


@pytest.mark.parametrize("at", [0, 1, 9000, 9999])
def test_a_long_scan(at):
    report = jl.find_nan(lambda x: lax.scan(counting_down, x, length=10_000)[0], jnp.full(3, at - 0.5))
    assert (report.primitive, report.iterations, report.operands) == ("log", (at,), (-0.5,))


def test_nested_loops_and_the_first_of_several_nans():
    def inner(total, x):
        fresh = jnp.log(x)
        return total * 0.5 + fresh, None

    def fun(rows):
        return lax.fori_loop(0, 3, lambda i, total: lax.scan(inner, total, rows[i])[0], 0.0)

    assert jl.find_nan(fun, jnp.ones((3, 4)).at[1, 2].set(-1).at[2, 3].set(-1)).iterations == (1, 2)
    assert jl.find_nan(lambda xs: lax.scan(inner, 0.0, xs, reverse=True)[0], X).iterations == (2,)


def test_a_nan_that_is_overwritten_or_moves_between_carries():
    def latest(xs):
        return lax.scan(lambda _, x: (jnp.log(x), None), 0.0, xs)[0]

    def rotating(xs):
        return lax.scan(lambda c, x: ((c[1] + jnp.log(x), c[0]), None), (0.0, 0.0), xs)[0]

    assert jl.find_nan(latest, jnp.array([-1.0, 1, -2, -3])).iterations == (3,)
    assert jl.find_nan(rotating, jnp.ones(50).at[4].set(-1)).iterations == (4,)


def test_a_buffer_that_starts_as_nans():
    def fill(xs, count):
        return lax.fori_loop(0, count, lambda i, out: out.at[i].set(jnp.log(xs[i])), jnp.full(40, jnp.nan))

    assert jl.find_nan(fill, jnp.ones(40).at[2].set(-1), 40).iterations == (2,)
    assert jl.find_nan(fill, jnp.ones(40), 30).primitive == "constant"


def test_a_batched_while_loop():
    def fun(x, count):
        return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, counting_down(c[1], 0)[0]), (0, x))[1]

    # The first lane would go negative at once, if it had not stopped.
    report = jl.find_nan(jax.vmap(fun), jnp.array([0.5, 2.5, 50.0]), jnp.array([1, 6, 20]))
    assert (report.iterations, report.index, report.operands) == ((3,), (1,), (-0.5,))


@pytest.mark.parametrize(("risky", "x"), [(jnp.log, 0.0), (jnp.sqrt, 0.0), (jnp.sqrt, -1.0), (lambda x: 1 / x, 0.0)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_the_where_trap(risky, x, wrap):
    def loss(x):
        y = risky(x)
        return jnp.where(x > 0, y, 0.0).sum() * 3

    report = jl.find_nan(jax.grad(wrap(loss)), jnp.array([1.0, x]))
    assert f"`where` gradient trap. The selection at {line_with(loss, 'where')}" in report.hint
    assert report.index == (1,)
    assert (report.backward, report.line) == (True, report.stack[-1].split()[0])


@pytest.mark.parametrize("length", [jnp.linalg.norm, lambda x: jnp.sqrt(x @ x), lambda x: (x**2).sum() ** 0.5])
def test_a_norm_at_zero(length):
    report = jl.find_nan(jax.grad(lambda x: length(x)), jnp.zeros(3))
    assert report.backward
    assert "`norm` is taken at zero" in str(report)
    assert "where" not in report.hint
    assert "taken at zero" in jl.find_nan(lambda x: x / length(x), jnp.zeros(3)).hint
    assert jl.find_nan(lambda x: x / x, jnp.float32(0)).hint is None


def test_the_backward_pass_of_a_scan_counts_as_the_forward_pass():
    def loss(w, xs):
        def body(total, x):
            return total + jnp.linalg.norm(w - x), None

        return lax.scan(body, 0.0, xs)[0]

    report = jl.find_nan(jax.grad(loss), jnp.ones(2), jnp.zeros((5, 2)).at[1].set(1))
    assert (report.iterations, report.backward, report.line) == ((1,), True, line_with(loss, "norm"))
    assert report.infinity.iterations == (1,)


def test_where_the_infinity_arose():
    def fun(x):
        def body(x, _):
            return x * x, None

        grown = lax.scan(body, x, length=500)[0]
        return (grown * jnp.array([1, -1])).sum()

    report = jl.find_nan(fun, 10.0)
    assert (report.primitive, report.line) == ("reduce_sum", line_with(fun, "sum"))
    assert (report.infinity.primitive, report.infinity.iterations) == ("mul", (5,))
    assert f"The infinity was made by mul(1e+32, 1e+32) at {line_with(fun, 'x * x')}, in iteration 5." in str(report)
    assert jl.find_nan(lambda x: x - x, jnp.inf).infinity.argument == "x"
    assert jl.find_nan(lambda x: jax.nn.softmax(jnp.where(x > 9, x, -jnp.inf)), X).infinity.primitive == "constant"
    assert jl.find_nan(jnp.exp, 1000.0) is None


def test_a_nan_in_an_argument_is_named_by_its_path():
    model = eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))
    broken = eqx.tree_at(lambda model: model.layers[1].weight, model, replace_fn=lambda w: w.at[1, 2].set(jnp.nan))
    report = jl.find_nan(broken, X)
    assert (report.argument, report.index, report.output) == ("model.layers[1].weight", (1, 2), "result[1]")
    assert "came in with the argument x['a']" in str(jl.find_nan(lambda x: x, {"a": np.nan}))
    assert jl.find_nan(lambda x, unused: x, 1.0, np.nan) is None


def test_a_decomposition_that_fails_in_one_matrix_of_a_batch():
    def fun(matrices):
        return jnp.linalg.cholesky(matrices)[1]

    matrices = jnp.stack([jnp.full((2, 2), jnp.nan), -jnp.eye(2)])
    assert jl.find_nan(fun, matrices).primitive == "cholesky"
    assert jl.find_nan(fun, matrices[::-1] * 0).argument == "matrices"


def test_an_nnx_train_step_is_left_untouched():
    class Net(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 4, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jnp.linalg.norm(self.linear(x))

    @nnx.jit
    def train(model, x):
        gradients = nnx.grad(lambda model: model(x))(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), gradients))

    model = Net()
    report = jl.find_nan(train, model, X)
    assert (report.line, report.module, report.backward) == (line_with(Net.__call__, "norm"), "model", True)
    assert report.output == "model.linear.bias[0]"
    assert not model.linear.bias[...].any()


def test_a_diffrax_solve():
    def field(t, y, args):
        return jnp.sqrt(0.55 - t) * y

    def solve(y0):
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0.0, 1.0, 0.1, y0).ys

    report = jl.find_nan(solve, jnp.ones(2))
    assert (report.primitive, report.line, report.iterations) == ("sqrt", line_with(field, "sqrt"), (5, 1))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.jit(f, donate_argnums=0)])
def test_finite_outputs_cost_one_run_and_use_nothing_up(wrap):
    runs, x = [], jnp.ones(3)

    def fun(x):
        jax.debug.callback(runs.append, x)
        return x + 1

    assert jl.find_nan(wrap(fun), x) is None
    jax.effects_barrier()
    assert (len(runs), x.is_deleted()) == (1, False)


def test_sharded_arguments_and_jax_debug_nans():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:4]), "i"), jax.P("i"))
    with jax.debug_nans():
        assert jl.find_nan(lambda x: bad(x).sum(), jax.device_put(X, sharding)).index == (2,)


def test_it_needs_values():
    with pytest.raises(TypeError, match="x is only a shape"):
        jl.find_nan(bad, jax.ShapeDtypeStruct((3,), "float32"))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jl.find_nan(bad, x))(X)


TRAPPED = {
    "sinc": lambda x: jnp.where(x != 0, jnp.sin(x) / x, 1.0),
    "sigmoid": lambda x: jnp.where(x < 0.5, 1.0, jnp.exp(200 - 200 * x) / (1 + jnp.exp(200 - 200 * x))),
    "masked rows": lambda w: jnp.where(jnp.arange(3) == 1, 0, jnp.ones((3, 2)).at[1, 0].set(jnp.nan) @ w),
    "masked columns": lambda w: jnp.where(
        jnp.arange(3) == 1, 0, jnp.outer(w, w) @ jnp.ones((2, 3)).at[0, 1].set(jnp.nan)
    ),
}


@pytest.mark.parametrize("case", TRAPPED)
def test_the_where_trap_behind_more_arithmetic(case):
    report = jl.find_nan(jax.grad(lambda x: TRAPPED[case](x).sum()), jnp.array([1.0, 0.0]))
    assert report.backward
    assert "`where` gradient trap" in report.hint


def test_a_median_passes_its_nan_on():
    assert jl.find_nan(lambda x: jnp.median(jnp.sqrt(x)), X).operands == (-2.0,)


def test_a_nan_that_circles_through_a_sharded_carry():
    def fun(c):
        return lax.scan(
            lambda c, t: (c[::-1] + jnp.log(jnp.where((t == 7) & (c == 1), -1, 1)), None), c, jnp.arange(5000)
        )[0]

    assert jl.find_nan(fun, jnp.arange(4.0)).iterations == (7,)
    with jax.set_mesh(jax.make_mesh((8,), ("i",), (jax.sharding.AxisType.Explicit,))):
        ones = jax.device_put(jnp.ones(8), jax.P("i"))
        assert jl.find_nan(lambda c: lax.scan(lambda c, _: (jnp.log(c), None), c, length=50)[0], ones).iterations == (
            2,
        )

"""`find_nan` in long loops: the NaN that reaches the output, though others were in its place before."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxloupe as jl
from jaxloupe.analysis.nans import levels, runner

TRIPS = 100
XS = np.ones(TRIPS, "float32")
XS[[5, 40]] = -5, -40


@pytest.fixture(autouse=True)
def give_up_early(monkeypatch):
    """A report without a hint then proves that the search found the way, and not a walk through every trip."""
    monkeypatch.setattr(levels, "_GUESS_AFTER_TRIPS", 12)


def scan(step, start, xs):
    return lax.scan(lambda carry, x: (step(carry, x), None), start, xs)[0]


def while_loop(step, start, xs):
    return lax.while_loop(lambda s: s[0] < len(xs), lambda s: (s[0] + 1, step(s[1], xs[s[0]])), (0, start))[1]


def nested(step, start, xs):
    return scan(lambda carry, row: while_loop(step, carry, row), start, xs.reshape(-1, 2))


def batched_while(step, start, xs):
    def run(count):
        return lax.fori_loop(0, count, lambda i, carry: step(carry, xs[i]), start)

    return jax.vmap(run)(jnp.array([20, len(xs)]))[1]


def in_shard_map(step, start, xs):
    def run(xs):
        return scan(step, start + xs[0] * 0, xs)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "i")
    return jax.shard_map(run, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(jnp.append(abs(xs), xs))[2:]


def through_ref(carry, x, new):
    ref = jax.new_ref(carry)
    ref[jnp.where(x < 0, 0, 1)] = new
    return ref[...]


STEPS = {
    "where": lambda carry, x, new: jnp.where(x < 0, new, carry * 0.5),
    "cond": lambda carry, x, new: lax.cond(x < 0, lambda: jnp.full(2, new), lambda: carry + 1),
    "update slice": lambda carry, x, new: lax.dynamic_update_slice(carry, new[None], [jnp.where(x < 0, 0, 1)]),
    "scatter": lambda carry, x, new: carry.at[jnp.where(x < 0, 0, 1)[None]].set(new),
    "ref": through_ref,
    "moving": lambda carry, x, new: jnp.where(x < 0, jnp.stack([new, new]), carry[::-1]),
    "product": lambda carry, x, new: jnp.where(x < 0, new, jnp.eye(2) @ carry),
    "solve": lambda carry, x, new: jnp.where(x < 0, new, jnp.linalg.solve(jnp.eye(2) + carry[0] * 0, carry)),
    "sum": lambda carry, x, new: carry + new,
}


def assert_blames_the_nan_that_arrives(loop, step, xs=XS):
    def run(xs, source):
        return loop(lambda carry, x: step(carry, x, source(x)), jnp.zeros(2), jnp.asarray(xs))[0]

    # The plain call tells whether the first NaN arrives, if the second is taken away.
    first_arrives = np.isnan(run(xs, lambda x: jnp.log(jnp.where(x == -40, 1, x))))
    report = jl.find_nan(lambda xs: run(xs, jnp.log), xs)
    assert (report.primitive, report.operands) == ("log", (-5 if first_arrives else -40,))
    return report


@pytest.mark.parametrize("step", STEPS)
def test_a_second_nan_may_replace_the_first(step):
    report = assert_blames_the_nan_that_arrives(scan, STEPS[step])
    assert (report.iterations, report.hint) == ((5 if step == "sum" else 40,), None)


@pytest.mark.parametrize("loop", [while_loop, nested, batched_while, in_shard_map])
def test_in_every_kind_of_loop(loop):
    assert assert_blames_the_nan_that_arrives(loop, STEPS["where"]).hint is None


def test_in_a_scan_that_is_stepped_through(monkeypatch):
    monkeypatch.setattr(runner, "_LONG_BODY", 0)
    assert assert_blames_the_nan_that_arrives(scan, STEPS["where"]).iterations == (40,)


def test_a_second_infinity_replaces_the_first():
    def run(xs):
        return scan(lambda carry, x: jnp.where(x < 0, jnp.exp(-20 * x), jnp.maximum(carry, x)), 0.0, xs)

    assert jl.find_nonfinite(run, XS).iterations == (40,)


def test_a_nan_changes_sides_in_a_complex_carry():
    def step(z, x):
        real = jnp.where(x == -40, jnp.log(x), z.imag)
        return lax.complex(real, jnp.where(x == -40, jnp.sqrt(x), z.real))

    report = jl.find_nan(lambda xs: scan(step, 0j, xs).real, XS)
    only_log = scan(lambda z, x: jnp.where(x == -40, lax.complex(jnp.log(x), 0.0), step(z, 1.0)), 0j, XS)
    assert (report.primitive, report.hint) == ("log" if np.isnan(only_log.real) else "sqrt", None)


def test_a_gather_out_of_bounds_is_a_new_nan():
    def step(carry, x):
        return jnp.take(carry, jnp.array([0, 1]) + 9 * (x == -40)) + jnp.log(jnp.where(x == -5, x, 1))

    report = jl.find_nan(lambda xs: scan(step, jnp.zeros(2), xs), XS)
    assert (report.primitive, report.iterations) == ("gather", (40,))


def test_it_says_so_if_it_cannot_follow_every_trip(monkeypatch):
    def step(carry, x, new):
        return jnp.where(x < 0, new, jax.pure_callback(lambda carry: carry, jax.typeof(carry), carry))

    report = jl.find_nan(lambda xs: scan(lambda carry, x: step(carry, x, jnp.log(x)), jnp.zeros(2), xs), XS)
    assert "not sure that this is the same NaN" in report.hint
    monkeypatch.setattr(levels, "_GUESS_AFTER_TRIPS", TRIPS)
    assert assert_blames_the_nan_that_arrives(scan, step, XS[:60]).hint is None


def test_it_says_so_if_a_trip_has_its_nan_only_when_compiled():
    def step(carry, x):
        return carry + x[0] / x[1] / x[2] * 0  # XLA divides by the product, which underflows.

    xs, run = np.float32([[1e-30, 1e-25, 1e-25], [1, 1, 1]]), jax.jit(lambda xs: scan(step, 0.0, xs))
    assert np.isnan(run(xs))
    assert step(0.0, jnp.asarray(xs[0])) == 0
    assert "not sure which operation" in jl.find_nan(run, xs).hint


@pytest.mark.parametrize("reverse", [False, True])
def test_the_iteration_of_a_scan_is_the_index_into_xs(reverse):
    def total(scale, xs):
        return lax.scan(lambda total, x: (total + jnp.sqrt(scale * x), None), 0.0, xs, reverse=reverse)[0]

    assert jl.find_nan(total, 1.0, np.float32([1, -1, 1, 1, 1])).iterations == (1,)
    report = jl.find_nan(jax.grad(total), 1.0, np.float32([1, 0, 1, 1, 1]))
    assert (report.backward, report.iterations, report.infinity.iterations) == (True, (1,), (1,))

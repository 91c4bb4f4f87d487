"""`probe`, `compare` and `find_nan` where a function changes the types of its mesh's axes, against the plain call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, auto_axes, explicit_axes

import jaxloupe as jl

LAYER = eqx.nn.Linear(2, 2, key=jax.random.key(0))
X = np.arange(8, dtype="float32").reshape(4, 2) / 9


def step(layer, x):
    return jnp.log(jax.vmap(layer)(x) + x + 3)


def repeated(fun):
    return lambda layer, x: jax.lax.scan(lambda x, _: (fun(layer, x), None), x, length=20)[0]


def in_auto(fun):
    return auto_axes(fun, out_sharding=jax.P("x"))


def in_explicit(fun):
    return explicit_axes(fun, in_sharding=(jax.P(), jax.P("x")))


CASES = {
    "a scan in auto_axes": (in_auto(repeated(step)), AxisType.Explicit),
    "explicit_axes in a scan": (repeated(in_explicit(step)), AxisType.Auto),
    "a shard_map in auto_axes": (
        in_auto(jax.shard_map(step, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))),
        AxisType.Explicit,
    ),
}


@pytest.fixture(params=CASES)
def loss(request):
    fun, axis_type = CASES[request.param]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices()[:2])):
        yield lambda layer, x: fun(layer, x).sum()


def test_probe_and_compare(loss):
    x = jax.device_put(X, jax.P("x"))
    gradient, values = jl.probe(jax.grad(loss), keep="layer")(LAYER, x)
    np.testing.assert_allclose(gradient.weight, jax.grad(loss)(LAYER, x).weight, rtol=1e-4)
    first_output = X @ np.asarray(LAYER.weight).T + np.asarray(LAYER.bias)
    np.testing.assert_allclose(np.reshape(np.asarray(values["layer"]), (-1, 4, 2))[0], first_output, rtol=1e-4)
    assert values.table()[0].rms == pytest.approx(np.sqrt(np.mean(first_output**2)), rel=1e-4)
    assert values.table()[-1].backward
    errors = [row.error for row in jl.compare(loss, jax.jit(loss), LAYER, x)]
    assert len(errors) > 1
    assert max(errors) < 1e-4


def test_find_nan(loss):
    x = jax.device_put(np.where(X[2, 1] == X, -999, X), jax.P("x"))
    report = jl.find_nan(jax.value_and_grad(loss), LAYER, x)
    assert (report.primitive, report.hint, sum(report.iterations)) == ("log", None, 0)

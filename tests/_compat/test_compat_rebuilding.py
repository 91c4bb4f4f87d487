import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe._compat import equations, rebuilding, shardings

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))


def test_a_shard_map_with_another_body():
    spread = jax.shard_map(jnp.sin, mesh=MESH, in_specs=jax.P("data"), out_specs=jax.P("data"))
    (eqn,) = jax.make_jaxpr(spread)(jnp.ones(4)).eqns

    def body(x):
        one = shardings.varying(jnp.ones(1), equations.manual_axes(eqn))
        assert shardings.varying_axes(jax.typeof(one)) == {"data"}
        return [2 * x], one

    with rebuilding.context_of(eqn):
        (doubled,), ones = jax.jit(rebuilding.shard_mapped(eqn, body, jax.P("data")))(jnp.ones(4))
    assert (doubled.tolist(), ones.tolist()) == ([2] * 4, [1] * 2)


def test_closed_over_tracers():
    def outer(x):
        (found,) = rebuilding.closed_over_tracers(jax.jit(lambda y: x + y).trace(1.0))
        return found

    assert jax.jit(outer)(3.0) == 3


def test_shardings_are_found_in_types_operations_and_the_jit_around():
    split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "i"), jax.P("i"))
    x, found = np.ones(2, "float32"), []

    def look(fun, *args):
        found.append(rebuilding.has_shardings(jax.make_jaxpr(fun)(*args)))

    look(jax.jit(abs), x)
    look(abs, jax.device_put(x, split))
    look(lambda x: jax.lax.with_sharding_constraint(x, split), x)
    look(jax.jit(abs, out_shardings=split), x)
    jax.jit(lambda x: look(abs, x), in_shardings=split)(x)
    assert found == [False, True, True, True, True]

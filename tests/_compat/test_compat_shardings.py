import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe._compat import shardings

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
SPLIT = jax.NamedSharding(MESH, jax.P("data"))


def test_the_axes_along_which_a_value_varies():
    spread = jax.shard_map(jnp.multiply, mesh=MESH, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    (eqn,) = jax.make_jaxpr(spread)(jnp.ones(4), jnp.ones(2)).eqns
    assert [shardings.differing_axes(var.aval) for var in eqn.params["jaxpr"].invars] == [("data",), ()]


def test_arguments_lie_where_they_were_put_or_asked_for():
    jitted = jax.jit(lambda a, b, c: a + b + c, in_shardings=(None, SPLIT, None))
    traced = jitted.trace(jax.device_put(jnp.ones(4), SPLIT), jnp.ones(4), jnp.ones(4))
    assert shardings.argument_shardings(traced) == [SPLIT, SPLIT, None]


def test_a_value_is_made_to_vary():
    def local(part):
        made = shardings.varying(jnp.zeros(2), shardings.varying_axes(jax.typeof(part)))
        assert jax.typeof(made) == jax.typeof(part) != jax.typeof(jnp.zeros(2))
        return made

    spread = jax.shard_map(local, mesh=MESH, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert jax.eval_shape(spread, jnp.ones(4)).size == 4


def test_only_a_named_sharding_with_axes_is_on_a_mesh():
    on_mesh = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P())
    plain = jax.numpy.ones(2)
    candidates = [on_mesh, plain.sharding, jax.typeof(plain).sharding, None]
    assert list(map(shardings.is_on_mesh, candidates)) == [True, False, False, False]

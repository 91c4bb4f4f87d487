import jax
import jax.numpy as jnp

from jaxloupe._compat import markers


def test_a_marker_changes_nothing_and_follows_grad_and_vmap():
    gradient = jax.vmap(jax.grad(lambda x: (markers.marked(x, "mine") ** 2).sum()), 1)
    marks = [eqn.params for eqn in jax.make_jaxpr(gradient)(jnp.ones((2, 3))).eqns if "mark" in eqn.params]
    assert [(params["mark"], params["role"]) for params in marks] == [("mine", "value"), ("mine", "gradient")]
    assert marks[0]["batch_axes"] == (1,)
    assert (jax.jit(gradient)(jnp.ones((2, 3))) == 2).all()

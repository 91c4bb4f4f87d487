"""A program with refs as a pure one, against the plain call."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloupe._compat import equations
from jaxloupe.run.refs import pure_body


def test_a_pure_body_gives_the_calls_results_and_leaves_the_refs_alone():
    captured, passed, x = jax.new_ref(jnp.ones(2)), jax.new_ref(jnp.zeros(2)), jnp.array([1.0, 2.0])

    @jax.jit
    def step(ref, x):
        captured[...] -= x
        ref[...] += captured[...]
        return captured[...] * np.float32([2, 3])

    def fun(ref, x):
        return lax.fori_loop(0, 3, lambda _, x: step(ref, x), x)

    body = pure_body(jax.jit(fun).trace(passed, x).jaxpr)
    first, second = (equations.run_body(body, [passed[...], x]) for _ in range(2))
    assert (captured[...].tolist(), passed[...].tolist()) == ([1, 1], [0, 0])
    expected = [fun(passed, x), captured[...], passed[...]]
    np.testing.assert_array_equal(first, expected)
    np.testing.assert_array_equal(second, expected)

"""The interpreter, against JAX's own run."""

import jax
import jax.numpy as jnp
import numpy as np
import random_programs
from hypothesis import given, settings

from jaxloupe._compat import jaxprs
from jaxloupe.run.interpreter import Interpreter


@settings(max_examples=5)
@given(random_programs.statements())
def test_it_gives_jaxs_results(body):
    fun = random_programs.function_of(body, grad=False)
    interpreter = Interpreter(jaxprs.as_body(jax.make_jaxpr(fun)(*random_programs.ARGUMENTS)))
    results = interpreter.run(jax.tree.leaves(random_programs.ARGUMENTS))
    for got, want in zip(results, jax.tree.leaves(fun(*random_programs.ARGUMENTS)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_one_method_changes_an_operation_inside_calls_too():
    class WithoutSines(Interpreter):
        def run_equation(self, eqn, operands):
            if eqn.primitive.name == "jit":
                return WithoutSines(*jaxprs.bodies_of(eqn)).run(operands)
            return operands if eqn.primitive.name == "sin" else super().run_equation(eqn, operands)

    jaxpr = jax.make_jaxpr(lambda x: jax.jit(lambda x: jnp.sin(x) * 2)(jnp.sin(x)) + 1)(3.0)
    assert WithoutSines(jaxprs.as_body(jaxpr)).run([jnp.float32(3)]) == [7]

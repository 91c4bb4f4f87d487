"""`find_nan` on functions that write to refs: it blames what the plain call does, and leaves the refs alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxloupe as jl


def spend(ref, x):
    """From 3 and 2, the first run gets its NaN from `sqrt`. A second run would get it from `log`."""
    ref[...] -= x
    return jnp.sqrt(jnp.log(ref[...] / 2))


HOLDERS = {"ref": jax.new_ref, "variable": lambda value: nnx.Variable(value, ref=True)}


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit])
@pytest.mark.parametrize("holder", HOLDERS)
def test_the_operation_of_the_first_run_is_blamed(holder, wrap, is_passed):
    ref, x = HOLDERS[holder](jnp.float32(3)), jnp.float32(2)
    fun, args = (spend, (ref, x)) if is_passed else (lambda x: spend(ref, x), (x,))
    report = jl.find_nan(wrap(fun), *args)
    assert (report.primitive, report.hint, ref[...]) == ("sqrt", None, 3)
    assert np.isnan(fun(*args))
    assert report.operands == pytest.approx([float(jnp.log(ref[...] / 2))])


def test_a_second_nan_replaces_the_first_in_a_captured_ref():
    ref = jax.new_ref(jnp.zeros(()))

    def run(xs):
        def trip(i, _):
            ref[...] = jnp.where(xs[i] < 0, jnp.log(xs[i]), ref[...])

        jax.lax.fori_loop(0, len(xs), trip, None)
        return ref[...]

    report = jl.find_nan(run, jnp.ones(100).at[5].set(-5).at[40].set(-40))
    assert (report.operands, report.iterations, ref[...]) == ((-40,), (40,), 0)

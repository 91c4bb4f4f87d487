"""What jitted functions remember."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify

from jaxloupe._compat import jaxprs, jits

X = jnp.ones(3)


def eqns(fun, *args):
    return jax.make_jaxpr(fun)(*args).eqns


def test_a_wrapper_can_take_other_argument_names():
    def wrapper(*leaves):
        return leaves

    jits.pose_as(wrapper, eqns, "posed", ["p['w']"])
    jaxpr = jaxprs.opened(jax.jit(wrapper).trace(X).jaxpr)
    assert (jaxprs.traced_name(jaxpr), jaxprs.input_names(jaxpr)) == ("posed", ("p['w']",))


@pytest.mark.parametrize("library", ["jax", "equinox", "nnx"])
def test_jit_settings(library):
    if library == "equinox":
        jitted = eqx.filter_jit(jnp.polyval, donate="all-except-first", keep_unused=True)
    else:
        jit = jax.jit if library == "jax" else pytest.importorskip("flax.nnx").jit
        jitted = jit(jnp.polyval, donate_argnums=1, keep_unused=True)
    settings = jits.jit_settings(jitted)
    assert isinstance(settings, jits.JitSettings)
    assert (settings.library, settings.fun, settings.options) == (library, jnp.polyval, {"keep_unused": True})
    assert (settings.donates(0), settings.donates(1)) == (False, True)


def test_static_arguments_and_shardings():
    sharding = X.sharding
    settings = jits.jit_settings(jax.jit(lambda x, n: x, static_argnums=1, out_shardings=sharding))
    assert (settings.static, settings.out_shardings) == ({1, "n"}, sharding)
    assert jits.jit_settings(abs) is None


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_a_cached_trace_is_found_without_entering_the_function(jit):
    entries = []
    jitted = jit(lambda x: entries.append(x) or jnp.sin(x))

    def cached():
        return jits.cached_trace(lambda: jits.jaxpr_of_jitted(jitted, (X,), {}))

    assert (cached(), entries) == (None, [])
    jitted(X)
    assert ([eqn.primitive.name for eqn in cached().eqns], len(entries)) == (["sin"], 1)


def test_the_operand_that_is_the_code_of_an_error():
    def literals():
        checked = checkify.checkify(lambda x: checkify.check(x > 0, "positive"))
        values = []
        for eqn in eqns(checked, -1.0):
            operands = [atom for i, atom in enumerate(eqn.invars) if i != jits.error_code_position(eqn)]
            values += [atom.val for atom in operands if hasattr(atom, "val")]
        return values

    assert literals() == literals() != []
    assert [jits.error_code_position(eqn) for eqn in eqns(lambda x: jax.lax.select(x > 0, x, 1.0), 1.0)] == [None] * 2

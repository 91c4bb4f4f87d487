import jax

from jaxloupe._compat import versions


def parameters(op, fun):
    return next(eqn.params for eqn in jax.make_jaxpr(fun)().eqns if eqn.primitive.name == op)


def test_only_jaxs_own_generators_go_by_name():
    impl = parameters("random_seed", lambda: jax.random.key(0))["impl"]
    assert versions.builtin_name(impl) == "threefry2x32"
    assert versions.builtin_name(parameters("random_seed", lambda: jax.random.key(0, impl="rbg"))["impl"]) == "rbg"
    assert versions.builtin_name(impl._replace(split=lambda key, shape: key)) is None


def test_without_new_defaults_the_versions_have_the_same_parameters():
    params = parameters("random_bits", lambda: jax.random.bits(jax.random.key(0)))
    kept = {
        k for k, value in params.items() if value is not None and not versions.is_new_default("random_bits", k, value)
    }
    assert kept == {"bit_width", "shape"}
    assert not versions.is_new_default("random_bits", "num_streams", 2)


def test_the_names_that_moved_are_public_and_not_deprecated():
    traced = jax.make_jaxpr(jax.lax.sin)(1.0).jaxpr
    assert isinstance(traced.debug_info, versions.public_core.DebugInfo)
    eqn = versions.public_core.new_jaxpr_eqn([], [], jax.lax.sin_p, {}, versions.public_core.no_effects)
    assert eqn.effects == traced.effects

"""Running single equations, and reading their parameters."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe._compat import equations, jaxprs, shardings, stacks

X = jnp.ones(3)


def eqns(fun, *args):
    return jax.make_jaxpr(fun)(*args).eqns


def test_an_equation_runs_by_itself_and_tells_its_effects_and_passes():
    def fun(x):
        jax.debug.print("{}", x)
        return jax.grad(jnp.sin)(x)

    printing, *others = jax.make_jaxpr(fun)(0.0).eqns
    (cosine,) = [eqn for eqn in others if eqn.primitive.name == "cos"]
    assert equations.run(cosine, [jnp.zeros(())]) == [1]
    assert [equations.has_effects(eqn) for eqn in (printing, cosine)] == [True, False]
    assert [bool(stacks.differentiations(stacks.source_of(eqn)[1])) for eqn in (printing, cosine)] == [False, True]
    assert equations.computing_parameters(printing)["fmt"] == "{}"


def test_a_body_runs_with_its_constants():
    (result,) = equations.run_body(jaxprs.as_body(jax.make_jaxpr(lambda x: x + X)(X)), [X])
    assert result.tolist() == [2, 2, 2]


def test_values_take_the_weak_type_and_device_of_an_array():
    made = equations.typed_like(np.float32(3), jax.device_put(1.0, jax.devices()[1]))
    assert (float(made), made.weak_type, made.devices()) == (3, True, {jax.devices()[1]})


def test_whole_tracebacks():
    with equations.whole_tracebacks():
        assert jax.config.jax_traceback_filtering == "off"


def test_what_a_jit_asks_of_its_results():
    sharding = X.sharding
    (eqn,) = eqns(jax.jit(abs, out_shardings=sharding), X)
    assert equations.placements(eqn.params, "in") == [None]
    assert equations.placements(eqn.params, "out") == [(sharding, None)]


def test_stand_ins():
    (eqn,) = eqns(jax.lax.sin, X)
    values = [eqn.primitive, eqn.source_info, jax.devices()[1], jax.P("a"), 3]
    assert list(map(equations.stand_in, values)) == ["sin", None, "cpu:1", repr(jax.P("a")), 3]


def test_refs_become_plain_values():
    def fun(x):
        ref = jax.new_ref(x)
        ref[0] = 5.0
        return ref[...]

    plain = equations.without_refs(jax.make_jaxpr(fun)(X))
    assert "Ref" not in str(plain)
    assert equations.run_body(jaxprs.as_body(plain), [X])[0].tolist() == [5, 1, 1]


def test_the_placements_of_the_outermost_jit():
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",)), jax.P())
    traced = jax.jit(lambda x: x + 1, out_shardings=sharding).trace(X)
    assert equations.placements(equations.outermost_params(traced), "in") == [None]
    assert equations.placements(equations.outermost_params(traced), "out") == [(sharding, None)]


def test_the_axes_and_types_of_a_shard_map():
    def body(x):
        weak = equations.typed_as(x, jax.typeof(x).update(weak_type=True))
        assert (jax.typeof(weak).weak_type, shardings.varying_axes(jax.typeof(x))) == (True, {"j"})
        return x

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("i", "j"))
    (eqn,) = eqns(jax.shard_map(body, mesh=mesh, in_specs=jax.P("j"), out_specs=jax.P("j")), X)
    assert equations.manual_axes(eqn) == ("i", "j")


def test_equations_that_compile_alike():
    first, second, third = map(equations.compilation_key, eqns(lambda x: ((x**2) ** 2) ** 3, X))
    assert first == second != third


def test_the_body_of_a_linear_solve():
    def fun(a, c, b):
        return jax.lax.custom_linear_solve(lambda x: x * a, b, lambda _, b: b / c, symmetric=True)

    traced = jax.make_jaxpr(fun)(X, X, X)
    (eqn,) = traced.eqns
    body = equations.solver_of(eqn)
    assert [eqn.invars[i] for i in body.feeds] == traced.jaxpr.invars[1:]
    assert equations.solver_of(body.jaxpr.eqns[0]) is None


def test_compiler_options_and_parameters_that_are_code():
    options = {"xla_cpu_enable_fast_math": True}
    assert equations.outermost_params(jax.jit(abs, compiler_options=options).trace(1.0))["compiler_options"] == options
    (eqn,) = jax.make_jaxpr(lambda x: jax.pure_callback(abs, jax.ShapeDtypeStruct((), "float32"), x))(1.0).eqns
    assert [key for key, value in eqn.params.items() if equations.may_be_code(value)] == ["callback"]
    assert equations.blank_equation("options").primitive.name == "options"

import jax
from jax.extend.core import jaxpr_as_fun

from jaxloupe._compat import equations, rules


def test_a_holder_runs_its_rule_again_once_its_memory_is_emptied():
    runs = []
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: runs.append(1) or (primals[0], tangents[0]))
    (eqn,) = jax.make_jaxpr(f)(1.0).eqns
    (holder,) = rules.rule_parameters(eqn)
    memory = rules.trace_cache_of(rules.unwrapped(holder)[0])

    def differentiate():
        jax.jvp(lambda x: equations.run(eqn, [x]), [1.0], [1.0])
        return len(runs)

    assert (differentiate(), differentiate()) == (1, 1)
    memory.clear()
    assert differentiate() == 2
    assert (rules.trace_cache_of(differentiate), rules.unwrapped(differentiate)) == (None, None)


def test_a_rule_is_traced_in_the_operands_that_have_derivatives():
    f = jax.custom_jvp(lambda x, n: x * n)
    f.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
    (eqn,) = jax.make_jaxpr(f)(1.0, 2).eqns
    assert rules.differentiable_operands(eqn) == [0]
    assert jaxpr_as_fun(rules.traced_rule(eqn, [0]))(3.0, 2, 1.0) == [6, 7]

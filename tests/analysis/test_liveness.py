"""Work that nothing reads costs nothing, as JAX's own pruning of the same Jaxpr says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import P, lax
from jax.interpreters.partial_eval import dce_jaxpr

import jaxloupe as jl

A = jnp.ones((8, 8))
PRODUCT = 2 * 8**3


def products(fun, *args):
    return sum(row.flops for row in jl.trace(fun, *args).cost("primitive") if row.name == "dot_general") / PRODUCT


def products_after_pruning(fun, *args):
    """By a walk of its own, so that it shares nothing with what it checks."""

    def count(jaxpr):
        found = 0
        for eqn in jaxpr.eqns:
            bodies = eqn.params.get("branches") or list(jax.extend.core.jaxprs_in_params(eqn.params))
            inside = [count(getattr(body, "jaxpr", body)) for body in bodies]
            found += (eqn.primitive.name == "dot_general") + eqn.params.get("length", 1) * (
                max(inside) if eqn.primitive.name == "cond" else sum(inside)
            )
        return found

    jaxpr = jax.make_jaxpr(fun)(*args).jaxpr
    return count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def repeat(step, carry, length=5):
    return lax.scan(lambda carry, _: (step(*carry), None), carry, length=length)[0]


def printing(a, b):
    jax.debug.print("{}", b)
    return a + 1, b @ b


def writing(a):
    ref = jax.new_ref(a)

    def step(b):
        ref[...] = b
        return (b @ b,)

    repeat(step, (a,))
    return ref[...]


def until(test, a):
    return lax.while_loop(test, lambda c: (c[0] + 1, c[1] @ c[1]), (a, a))[0]


CASES = {
    "stacked output": lambda a: lax.scan(lambda c, _: (c + 1, c @ c), a, length=5)[0],
    "carry that feeds only itself": lambda a: repeat(lambda a, b: (a + 1, b @ b), (a, a))[0],
    "chain of carries": lambda a: repeat(lambda a, b, c, d: (b, c, c @ c, d @ d), (a,) * 4)[0],
    "swapped carries": lambda a: repeat(lambda a, b: (b, a @ a), (a, a))[0],
    "carry of a stacked output": lambda a: lax.scan(lambda c, _: (c @ c, c), a, length=5)[1],
    "start of a dead carry": lambda a: repeat(lambda a, b: (a + 1, b + 1), (a, a @ a))[0],
    "start of a carry that is replaced": lambda a: repeat(lambda b: (a,), (a @ a,))[0],
    "captured by a dead output": lambda a: (lambda w: repeat(lambda a, b: (a + 1, b + w), (a, a))[0])(a @ a),
    "scanned input": lambda a: lax.scan(lambda c, x: (c + 1, x), a, a @ a)[0],
    "nested": lambda a: repeat(lambda a, b: repeat(lambda a, b: (a @ a, b @ b), (a, b), 3), (a, a))[0],
    "jit in a scan": lambda a: repeat(jax.jit(lambda a, b: (a @ a, b @ b)), (a, a))[0],
    "scan in a jit": lambda a: jax.jit(lambda a: repeat(lambda a, b: (a @ a, b @ b), (a, a)))(a)[0],
    "remat": lambda a: repeat(jax.checkpoint(lambda a, b: (a @ a, b @ b)), (a, a))[0],
    "cond": lambda a: lax.cond(a[0, 0] > 0, lambda: (a @ a, a @ a), lambda: (a, a @ a))[0],
    "costly branch is dead": lambda a: lax.cond(a[0, 0] > 0, lambda: (a @ a, a), lambda: (a, a @ a @ a @ a))[0],
    "predicate": lambda a: lax.cond((a @ a)[0, 0] > 0, lambda: a, lambda: -a),
    "all of a cond": lambda a: [lax.cond((a @ a)[0, 0] > 0, lambda: a @ a, lambda: a), a][1],
    "effect": lambda a: repeat(printing, (a, a))[0],
    "effect alone": lambda a: [repeat(printing, (a, a)), a][1],
    "effect in a branch": lambda a: [lax.cond((a @ a)[0, 0] > 0, printing, lambda *c: c, a, a @ a), a][1],
    "ref": writing,
    "read by the test": lambda a: until(lambda c: c[1][0, 0] < 9, a),
    "grad": jax.grad(lambda a: repeat(lambda a, b: (jnp.tanh(a @ a), b @ a), (a, a))[0].sum()),
    "grad of remat": jax.grad(lambda a: repeat(jax.checkpoint(lambda a, b: (a @ b, b @ b)), (a, a))[1].sum()),
    "grad of cond": jax.grad(lambda a: lax.cond(a[0, 0] > 0, lambda: (a @ a, a @ a), lambda: (a, a))[0].sum()),
}


@pytest.mark.parametrize("name", CASES)
def test_the_products_that_jax_keeps(name):
    assert products(CASES[name], A) == products_after_pruning(CASES[name], A)


@settings(max_examples=10)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=8, max_size=8), st.integers(0, 3)
)
def test_any_wiring_of_nested_carries(wiring, read):
    def mixed(wires, values):
        return tuple(values[i] @ values[j] if multiplies else values[i] for i, j, multiplies in wires)

    def fun(a):
        return repeat(lambda *c: mixed(wiring[4:], repeat(lambda *c: mixed(wiring[:4], c), c, 2)), (a,) * 4)[read]

    assert products(fun, A) == products_after_pruning(fun, A)


def test_a_while_loop_loses_the_carry_that_xla_removes():
    def fun(a):
        return until(lambda c: c[0][0, 0] < 9, a)

    assert products(fun, A) == 0
    assert " dot(" not in jl.trace(fun, A).text("optimized")


def test_an_output_of_a_sharded_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    mapped = jax.shard_map(lambda a, b: (a @ b, a @ b @ b), mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    assert [products(lambda a, i=i: mapped(a, a)[i], A) for i in (0, 1)] == [1, 2]


def test_dead_work_casts_no_doubt():
    def fun(a):
        return [lax.while_loop(lambda c: c[0, 0] < 9, lambda c: c @ c, a), a + 1][1]

    table = jl.trace(fun, A).cost()
    assert [(row.flops, row.exact) for row in table] == [(64, True)]

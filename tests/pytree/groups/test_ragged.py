"""Members of several lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxloupe as jl

MEMBERS = [jnp.arange(1.0, n + 1) * n for n in (2, 5, 1, 3, 5, 3)]


def edged(rows):
    rows = [np.atleast_1d(row) for row in rows]
    return [np.pad(row, (0, max(map(len, rows)) - len(row)), "edge") for row in rows]


INDEPENDENT = {
    "arithmetic": lambda x: jnp.where(x > 3, jnp.log(x), jnp.clip(1 / x, 0.4)),
    "a custom derivative": lambda x: jax.nn.relu(x - 3) + jnp.ones_like(x),
    "a sum over another axis": lambda x: (jnp.stack([x, x * 2]) * jnp.array([[1.0], [3.0]])).sum(0),
    "a cond": lambda x: jax.lax.cond(True, jnp.sin, jnp.cos, x),
    "remat": jax.checkpoint(jnp.sqrt),
    "a polynomial": lambda x: jnp.polyval(jnp.array([1.0, 2.0, 3.0]), x),
    "a scan over something else": lambda x: jax.lax.scan(lambda c, k: (c * x + k, None), x, jnp.ones(2))[0],
    "a slice of another axis": lambda x: jnp.stack([x, x * 2, x * 3])[1:].reshape(2, 1, -1).sum((0, 1)),
    "a slice by the length": lambda x: jnp.broadcast_to(2 * x[: len(x)], x.shape),
}
MIXING = {
    "a sum": lambda x: x / x.sum(),
    "a mean": jnp.mean,
    "the length": lambda x: x / len(x),
    "a branch on the length": lambda x: x if len(x) > 1 else -x,
    "a branch on a middle length": lambda x: -x if len(x) == 3 else x,
    "a NumPy constant under jit": jax.jit(lambda x: x * np.linspace(0, 1, len(x))),
    "a branch that only rewires": lambda x: (x + 1, x * x)[len(x) == 2] - (x + 1, x * x)[len(x) != 2],
    "a branch on an axis": lambda x: jnp.stack([jnp.stack([x, 2 * x]), jnp.stack([3 * x, x])]).sum(len(x) % 2)[0],
    "a count of twice the length": lambda x: x * jnp.ones(2 * len(x)).sum(),
    "a result that shrinks with the length": lambda x: jnp.ones(6 - len(x)) * x[0],
    "the length as a loop's bound": lambda x: jax.lax.fori_loop(0, len(x), lambda _, y: y + 1, x),
    "the last bin": lambda x: x - x[-1],
    "the first two bins": lambda x: x[:2],
    "a count": lambda x: x * jnp.ones_like(x).sum(),
    "positions": lambda x: x * jnp.arange(len(x)),
    "a NumPy constant": lambda x: x * np.linspace(0, 1, len(x)),
    "a reversal": lambda x: x[::-1],
    "a roll": lambda x: jnp.roll(x, 1),
    "a scan": lambda x: jax.lax.scan(lambda c, x: (c + x, c), 0.0, x, reverse=True)[1],
    "a product of vectors": lambda x: x @ x,
    "a sum under jit": jax.jit(jax.nn.softmax),
}


@pytest.mark.parametrize("name", [*INDEPENDENT, *MIXING])
def test_any_function_gives_each_member_its_own_answer(name):
    fun, groups = (INDEPENDENT | MIXING)[name], jl.tree_group(MEMBERS, pad=True)
    assert len(groups.stacks) == 1
    np.testing.assert_allclose(groups.map(fun).reshape(6, -1), edged(map(fun, MEMBERS)), rtol=1e-5)
    if name in INDEPENDENT:
        assert str(jax.make_jaxpr(lambda g: g.map(lambda x: jnp.cosh(fun(x))))(groups)).count("cosh") == 1


def with_jvp(rule):
    def fun(x):
        double = jax.custom_jvp(lambda y: 2 * y)
        double.defjvp(lambda primals, tangents: (double(*primals), rule(*primals, *tangents, len(x))))
        return double(x)

    return fun


def with_vjp(rule):
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (rule(g),))
    return double


RULES = {
    "a rule that mixes the bins": with_jvp(lambda x, t, n: t - t.mean()),
    "a rule that closes over the length": with_jvp(lambda x, t, n: t * n),
    "a rule in a rule": with_jvp(lambda x, t, n: t * with_jvp(lambda x, t, n: t.sum() * x)(x)),
    "a rule under jit": jax.jit(with_jvp(lambda x, t, n: t[::-1])),
    "a backward rule that mixes the bins": with_vjp(lambda g: g - g.mean()),
    "a backward rule that is not linear": with_vjp(lambda g: jnp.clip(g, -1, 1)),
}


@pytest.mark.parametrize("name", RULES)
def test_custom_derivatives_are_the_loops(name):
    members, weights = MEMBERS[:3], jnp.arange(1.0, 6.0)
    groups, fun = jl.tree_group(members, pad=True), RULES[name]

    def grouped(t):
        return (groups.map(lambda x: fun(x * t)) @ weights).sum()

    def looped(t):
        return sum(jnp.pad(fun(x * t), (0, 5 - len(x)), "edge") @ weights for x in members)

    found, wanted = (jax.jit(jax.value_and_grad(jax.grad(f)))(0.7) for f in (grouped, looped))
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_function_is_checked_again_when_what_it_reads_has_changed():
    groups, special = jl.tree_group(MEMBERS[:2], pad=True), []
    for wanted in ([2, 5], [-2, 5]):
        assert groups.map(lambda x: -x if len(x) in special else x)[:, 0].tolist() == wanted
        special.append(2)


def test_what_the_loop_refuses_is_refused():
    templates = jl.tree_group([{"up": jnp.ones(3), "down": jnp.ones(n)} for n in (3, 1, 2)], pad=True)
    for weights in (1.0, np.ones(3)):
        with pytest.raises(TypeError, match=r"member 2, where `\['down'\]` has the shape \(2,\)"):
            templates.map(lambda m, w: (m["up"] - m["down"]) * w, weights)

    def checked(x):
        assert len(x) != 3
        return x

    with pytest.raises(AssertionError, match="calling the function for member 3"):
        jl.tree_group(MEMBERS, pad=True).map(checked)


def test_an_argument_of_the_longest_length():
    groups, weights = jl.tree_group(MEMBERS, pad=True), jnp.arange(5.0)
    with pytest.raises(TypeError, match=r"member 0, where the root has the shape \(2,\)"):
        groups.map(jnp.multiply, weights)
    wanted = edged(x * weights[: len(x)] / len(x) for x in MEMBERS)
    np.testing.assert_allclose(groups.map(lambda x: x * weights[: len(x)] / len(x)), wanted, rtol=1e-6)


def test_the_padding_is_no_parameter():
    groups = jl.tree_group(MEMBERS, pad=True)
    gradients = jax.grad(lambda g: (g.map(jnp.log) * jnp.arange(5)).sum())(groups)
    want = jax.grad(lambda xs: sum((jnp.log(x)[np.minimum(np.arange(5), len(x) - 1)] * np.arange(5)).sum() for x in xs))
    assert not jl.tree_diff(gradients.ungroup(), want(MEMBERS), rtol=1e-6)
    stepped = optax.apply_updates(groups, gradients)
    np.testing.assert_array_equal(stepped.map(lambda x: x), edged(stepped.ungroup()))


@pytest.mark.parametrize("size", [1, 9000])
def test_several_axes_keys_and_the_way_back(size):
    def member(a, b):
        return {
            "m": jnp.arange(a * b * size, dtype="f4").reshape(a, b, size),
            "k": jax.random.split(jax.random.key(a), b),
        }

    members = [member(1, 3), member(2, 1), member(3, 2)]
    groups = jl.tree_group(members, pad=True)
    assert not jl.tree_diff(groups.ungroup(), members)
    assert not jl.tree_diff(jax.jit(jl.Groups.ungroup)(groups), members)
    want = [np.pad(m["m"], [(0, 3 - n) for n in m["m"].shape[:2]] + [(0, 0)], "edge") for m in members]
    for found in (groups.map(lambda m: m["m"]), jl.tree_pad_stack(members, fill="edge")[0]["m"]):
        np.testing.assert_array_equal(found, want)


def test_ragged_parameters_in_two_dimensions():
    members = [nnx.Param(jnp.arange(a * b, dtype="f4").reshape(a, b)) for a, b in [(1, 3), (2, 2), (1, 3)]]
    groups = jl.tree_group(members, shared=lambda node: isinstance(node, nnx.Param), pad=True)
    want = [np.pad(m[...], [(0, 2 - m.shape[0]), (0, 3 - m.shape[1])], "edge") for m in members]
    np.testing.assert_array_equal(groups.map(lambda m: m[...]), want)
    assert len(groups.vector) == 10


def test_ranks_part_kinds_unless_they_broadcast():
    members = [2.0, jnp.ones(2), jnp.arange(3.0)]
    for groups, kinds in [
        (jl.tree_group(members, pad=True), 2),
        (jl.tree_group(members, pad=True, broadcast_leaves=True), 1),
    ]:
        assert len(groups.stacks) == kinds
        np.testing.assert_array_equal(groups.map(lambda x: x), edged(members))


def test_an_empty_member_has_no_edge():
    groups = jl.tree_group([jnp.ones(0), jnp.ones(2), jnp.ones(3)], pad=True)
    assert groups.map(jnp.sum).tolist() == [0, 2, 3]
    with pytest.raises(ValueError, match=r"member 0.*no edge"):
        groups.map(jnp.sin)
    with pytest.raises(ValueError, match=r"\['x'\].*member 1 is empty"):
        jl.tree_pad_stack([{"x": jnp.ones(2)}, {"x": jnp.ones(0)}], fill="edge")


def test_edges_under_jit_and_grad():
    def total(xs):
        return jnp.log(jl.tree_pad_stack(xs, fill="edge")[0]).sum()

    assert not jl.tree_diff(jax.jit(jax.grad(total))([jnp.ones(1), jnp.ones(3)]), [jnp.full(1, 3, "f4"), jnp.ones(3)])

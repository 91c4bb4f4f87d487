"""`labels`, `values`, `with_values` and `map_shared`."""

import equinox as eqx
import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify

import jaxloupe as jl


def groups_of(shared):
    return jl.tree_group(jax.tree.leaves(shared, lambda node: isinstance(node, nnx.Variable)), shared=shared)


def named(name, value=0.0):
    return evm.Parameter(value, name=name)


@pytest.mark.parametrize(
    ("shared", "labels"),
    [
        ({"x": named("mu"), "y": {"z": [named(None)]}}, ("mu", "y.z[0]")),
        (
            [named(None, jnp.ones(2)), jnp.ones((1, 2))],
            ("shared[0][0]", "shared[0][1]", "shared[1][0, 0]", "shared[1][0, 1]"),
        ),
        ({"a": named("mu"), "b": named("mu"), "c": named("nu")}, ("mu (a)", "mu (b)", "nu")),
        ({"a": named("b"), "b": named(None)}, ("b (a)", "b (b)")),
        ([named("s", jnp.ones(1)), named("s[0]")], ("s[0]", "s[0] (shared[1])")),
        ({"a.b": jnp.ones(()), "a": {"b": jnp.ones(())}}, ("a.b (a.b) (0)", "a.b (a.b) (1)")),
    ],
)
def test_every_element_has_a_label_of_its_own(shared, labels):
    groups = groups_of(shared)
    assert groups.labels == labels
    numbered = groups.with_values({label: float(i) for i, label in enumerate(labels)})
    assert numbered.vector.tolist() == list(range(len(labels)))
    assert groups.with_values(numbered.values).vector.tolist() == list(range(len(labels)))


def test_what_a_function_picks_is_named_by_its_first_member():
    net, p = eqx.nn.Linear(1, 1, key=jax.random.key(0)), named(None)
    groups = jl.tree_group([{"p": p}, (p, net)], shared=lambda node: node is p or node is net)
    assert list(groups.values) == ["members[0].p", "members[1][1].weight", "members[1][1].bias"]
    doubled = groups.map_shared(lambda node: jax.tree.map(lambda x: 2 * x, node))
    np.testing.assert_array_equal(doubled, 2 * groups.vector)
    assert groups.map_shared(lambda node: isinstance(node, eqx.Module)).tolist() == [False, True, True]


def test_saved_values_survive_a_reordered_model(tmp_path):
    mu, stat, jes = named("mu", 1.0), named("stat", jnp.ones((2, 2))), named("jes")
    fitted = groups_of([mu, stat, jes]).with_vector(np.arange(6.0))
    np.savez(tmp_path / "fit.npz", **fitted.values)
    with np.load(tmp_path / "fit.npz") as saved:
        loaded = groups_of([jes, named("new", 7.0), mu, stat]).with_values(saved)
    assert loaded.vector.tolist() == [5, 7, 0, 1, 2, 3, 4]


GROUPS = groups_of({"a": named("mu", 1.0), "b": named("stat", jnp.ones(2)), "c": named("k"), "d": named("k")})


def test_values_may_be_traced_and_one_number_serves_all_elements():
    def fun(x):
        at = GROUPS.with_values({"stat": x, "mu": 3, "k (c)": 2 * x})
        return at.values["stat"].sum() * at.values["mu"] + at.vector[3]

    assert jax.jit(jax.value_and_grad(fun))(1.0) == (8, 8)
    assert GROUPS.with_values({"stat": [4, 5]}).with_values({}).vector.tolist() == [1, 4, 5, 0, 0]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"stst": 0.0}, ValueError, "Did you mean 'stat'"),
        ({"k": 0.0}, ValueError, r"Did you mean 'k \(c\)' or 'k \(d\)'"),
        ({"luminosity": 0.0}, ValueError, "The names are 'mu', 'stat'"),
        ({"stat": jnp.ones(3)}, ValueError, r"shape \(2,\) for 'stat', but got \(3,\)"),
        ({"stat": 0.0, "stat[1]": 1.0}, ValueError, r"two values for 'stat\[1\]'"),
        ({"mu": "one"}, TypeError, "a number or an array for 'mu'"),
        ({"mu": 1j}, TypeError, "real"),
        (GROUPS.vector, TypeError, "a dict by name, or 4 parameters"),
        ([1.0] * 4, TypeError, "numbers in a dict"),
        (GROUPS.shared[::-1], ValueError, "Parameter 'k' for 'mu'"),
    ],
)
def test_wrong_values(values, error, message):
    with pytest.raises(error, match=message):
        GROUPS.with_values(values)


def parameters(count):
    def make(i):
        shape = [(), (), (2,), (3,)][i % 4]
        return evm.NormalParameter(
            jnp.full(shape, 0.1 + i / count / 2),
            name=f"p{i}",
            lower=None if i % 4 == 1 else jnp.full(shape, -1.0 - i),
            upper=None if i % 4 == 1 else 2.0 + i,
            frozen=i % 3 == 0,
            transform=evm.transform.MinuitTransform(),
            constraint=evm.pdf.Normal(jnp.zeros(shape), 1 + i / count),
            window=(-0.1 * i, 0.3),
        )

    return [make(i) for i in range(count)]


FUNCTIONS = {
    "a bound": lambda p: -np.inf if p.lower is None else p.lower,
    "flags": lambda p: {"frozen": p.frozen, "is_bounded": p.upper is not None},
    "evermore's prior": lambda p: p.prior.log_prob(p[...]),
    "a prior of its own": lambda p: p.constraint.log_prob(p[...]),
    "a pair of numbers": lambda p: jnp.clip(p[...], *p.window),
    "a transform": lambda p: p.transform.wrap(p),
    "a sum over the elements": lambda p: p[...].sum(),
    "a name and a bound": lambda p: p[...] * (p.upper if p.upper is not None and p.name.endswith(("0", "2")) else 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_map_shared_equals_the_loop_and_does_not_grow(name):
    fun, few = FUNCTIONS[name], parameters(24)

    def flat(parameter):
        result = fun(parameter)
        result = result[...] if isinstance(result, nnx.Variable) else result
        return jax.tree.map(lambda x: np.broadcast_to(x, parameter.shape).ravel(), result)

    wanted = jax.tree.map(lambda *parts: np.concatenate(parts), *map(flat, few))
    error, found = jax.jit(checkify.checkify(lambda groups: groups.map_shared(fun)))(groups_of(few))
    error.throw()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, wanted)

    def size(groups):
        return len(jax.make_jaxpr(lambda v: groups.with_vector(v).map_shared(fun))(groups.vector).eqns)

    assert size(groups_of(parameters(60))) <= size(groups_of(few))


def test_map_shared_takes_arguments_and_python_ints():
    groups = groups_of([nnx.Param(jnp.full(n, 2.0), order=n) for n in (1, 2)])
    assert groups.map_shared(lambda p, k: k * p[...] ** p.order, 10).tolist() == [20, 40, 40]
    assert groups.map_shared(lambda p: p.order).tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    ("fun", "error", "message"),
    [
        (lambda p: p.lower, TypeError, r"(?s)numbers, not None.*np\.inf.*the parameter 'mu'"),
        (lambda p: p.name, TypeError, "numbers, not 'mu'"),
        (lambda p: jnp.ones(3), ValueError, "failed for the parameter 'mu'"),
        (lambda p: (1, 2) if p.name == "mu" else 1, ValueError, "for the parameter 'mu' and"),
    ],
)
def test_wrong_functions(fun, error, message):
    with pytest.raises(error, match=message):
        GROUPS.map_shared(fun)


def test_groups_without_parameters():
    groups = jl.tree_group([1.0])
    assert (groups.labels, groups.values) == ((), {})
    for ask in (lambda: groups.map_shared(abs), lambda: groups.with_values({"mu": 1.0})):
        with pytest.raises(ValueError, match="shared="):
            ask()

import equinox as eqx
import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np
import optax
import programs
import pytest
from hypothesis import given, strategies as st

import jaxloupe as jl

X = jnp.arange(1.0, 4.0)


class Affine(eqx.Module):
    weight: jax.Array
    activation: object = jnp.tanh
    shift: float = 0.5
    negate: bool = False

    def __call__(self, x):
        y = self.activation((self.weight * x).sum() + self.shift)
        return -y if self.negate else y


class Stateless(eqx.Module):
    def __call__(self, x):
        return x.sum()


def call(member, x):
    return member(x)


members = st.lists(
    st.builds(Stateless)
    | st.builds(
        Affine,
        st.sampled_from([X, X / 7, X[:1], X.astype(jnp.float16)]),
        st.sampled_from([jnp.tanh, jnp.sin]),
        st.sampled_from([0.5, 0.25]),
        st.booleans(),
    ),
    min_size=1,
    max_size=8,
)


@given(members, st.sampled_from([None, 1, 2]))
def test_groups_are_the_list_in_another_form(members, batch_size):
    groups = jl.tree_group(members)
    assert sorted(np.concatenate(groups.indices)) == list(range(len(members)))
    assert not jl.tree_diff(groups.ungroup(), members)
    mapped = jax.jit(lambda groups: groups.map(call, X, batch_size=batch_size))(groups)
    np.testing.assert_allclose(mapped, [member(X) for member in members], rtol=1e-5, atol=1e-6)


def test_shared_nuisance_parameters_match_the_plain_loop():
    modifiers, nominal = programs.mixed_modifiers(14)
    owner, theta = np.arange(14) % 5, jnp.linspace(-1.3, 1.2, 5)
    groups = jl.tree_group(modifiers)

    def poisson(offsets, scales):
        rate = jnp.prod(scales, 0) * (nominal + jnp.sum(offsets, 0))
        return jnp.sum(rate - nominal * jnp.log(rate))

    def effect(modifier):
        found = modifier.offset_and_scale(nominal)
        return found.offset, found.scale

    def looped(theta):
        effects = [
            effect(evm.Modifier(theta[i], modifier.effect)) for i, modifier in zip(owner, modifiers, strict=True)
        ]
        return poisson(*map(jnp.stack, zip(*effects, strict=True)))

    def grouped(theta):
        pairs = zip(groups.stacks, groups.indices, strict=True)
        return poisson(*groups.replace(evm.Modifier(theta[owner[i]], s.effect) for s, i in pairs).map(effect))

    for got, want in zip(*(jax.jit(jax.value_and_grad(f))(theta) for f in (grouped, looped)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_optax_fits_groups_and_gradients_ungroup():
    models = [Affine(X / 9), Affine(X[:1] / 9, jnp.sin), Affine(X / 20)]
    groups, adam = jl.tree_group(models), optax.adam(0.01)

    def loss(groups):
        return jnp.sum(groups.map(call, X) ** 2)

    wanted = eqx.filter_grad(lambda models: sum(model(X) ** 2 for model in models))(models)
    for got, want in zip(jax.grad(loss)(groups).ungroup(), wanted, strict=True):
        np.testing.assert_allclose(got.weight, want.weight, rtol=1e-5)

    @jax.jit
    def step(groups, state):
        updates, state = adam.update(jax.grad(loss)(groups), state)
        return optax.apply_updates(groups, updates), state

    fitted, state = groups, adam.init(groups)
    for _ in range(100):
        fitted, state = step(fitted, state)
    assert step._cache_size() == 1
    assert all(abs(model(X)) < 0.05 for model in fitted.ungroup())


def test_gradients_of_integer_leaves_ungroup():
    groups = jl.tree_group([{"w": 1.0, "n": 2}, {"w": 1.0, "n": 3}])
    gradients = jax.grad(lambda g: g.map(lambda m: m["w"] * m["n"]).sum(), allow_int=True)(groups).ungroup()
    assert [float(member["w"]) for member in gradients] == [2, 3]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_the_program_does_not_grow_with_the_members(batch_size):
    def lines(count):
        modifiers, nominal = programs.mixed_modifiers(count)
        fun = jax.grad(lambda groups: groups.map(call, nominal, batch_size=batch_size).sum())
        return jl.trace(fun, jl.tree_group(modifiers)).text(compact=True).count("\n")

    assert lines(18) == lines(202)


def test_broadcasting_joins_the_kinds_that_it_can():
    groups = jl.tree_group([X, 1.0, X[:2], X[:1]], broadcast_leaves=True)
    assert [indices.tolist() for indices in groups.indices] == [[0, 1, 3], [2]]
    assert [stack.shape for stack in groups.stacks] == [(3, 3), (1, 2)]


def test_editing_a_stack_changes_nothing_until_replace():
    groups = jl.tree_group([{"a": 1.0}, {"a": 2.0}])
    (stack,) = groups.stacks
    stack["a"] *= 2
    assert (groups.stacks[0]["a"].tolist(), groups.replace([stack]).stacks[0]["a"].tolist()) == (
        [1, 2],
        [2, 4],
    )


GROUPS = jl.tree_group([X, X, X[:2]])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: jl.tree_group([]), "empty"),
        (lambda: jl.tree_group([X, {"n": 1}, {"n": 2**40}]), "member 2.*x64"),
        (lambda: GROUPS.replace([X]), "2 stacks"),
        (lambda: GROUPS.replace([X, X]), "Stack 0 must have 2 members"),
        (lambda: GROUPS.map(jnp.sum, batch_size=0), "batch_size"),
        (lambda: GROUPS.map(jnp.sin), r"\(3,\) for member 0 and \(2,\) for member 2"),
    ],
)
def test_errors(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()

"""`shared=` as the parameters themselves, and the warnings for whatever would drop out of a fit."""

import dataclasses
import functools
import pickle

import equinox as eqx
import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxloupe as jl

HIST = jnp.array([4.0, 9.0])


def is_parameter(node):
    return isinstance(node, evm.Parameter)


@pytest.fixture
def mu():
    return evm.Parameter(1.5, name="mu")


@pytest.fixture
def jes():
    return evm.NormalParameter(0.4, name="jes")


def slopes(groups):
    return jax.jit(jax.grad(lambda v: groups.with_vector(v).map(lambda m: m(HIST)).sum()))(groups.vector)


def test_every_modifier_of_evermore(mu, jes):
    stat, is_low = evm.staterror.StatErrors(HIST, HIST), jnp.array([True, False])
    members = [
        stat,
        evm.modifier.Where(is_low, mu.scale(), jes.scale(slope=2.0)),
        mu.scale() @ jes.scale() @ jes.morphing(HIST + 1, HIST - 1),
        evm.modifier.TransformScale(jnp.square, mu.scale()),
    ]
    registry = set(nnx.pytreelib.DATA_REGISTRY)
    groups = jl.tree_group(members, shared=[mu, jes, stat])
    # By hand, since `Where` and `StatErrors` cannot be differentiated in a loop with today's Flax.
    d_mu, d_jes = 4 + 0.4 * (13 + 2 * 0.4) + 2 * 1.5 * 13, 2 * 9 + 1.5 * (13 + 4 * 0.4)
    np.testing.assert_allclose(slopes(groups), [d_mu, d_jes, 2, 3], rtol=1e-5)
    assert registry == nnx.pytreelib.DATA_REGISTRY


class Model(nnx.Module):
    def __init__(self, mu, jes):
        self.mu, self.nuisances, self.again = mu, nnx.List([jes]), mu
        self.template, self.rngs = HIST, nnx.Rngs(0)

    def __call__(self, x):
        return x


class Parameters(eqx.Module):
    first: object
    second: object
    rate: float = 0.1


CONTAINERS = {
    "a list": lambda mu, jes: [mu, jes, mu],
    "a dict, in the order of its keys": lambda mu, jes: {"b": {"c": jes}, "a": mu, "note": "text"},
    "the values of a dict": lambda mu, jes: {"b": mu, "a": jes}.values(),
    "a generator": lambda mu, jes: (p for p in (mu, jes)),
    "an NNX module": Model,
    "a state": lambda mu, jes: nnx.state([mu, jes]),
    "an Equinox module": Parameters,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_container_gives_the_order(mu, jes, name):
    groups = jl.tree_group([jes.scale(), mu.scale(2.0), jes.scale()], shared=CONTAINERS[name](mu, jes))
    assert (groups.labels, slopes(groups).tolist()) == (("mu", "jes"), [26, 26])
    assert len(groups.stacks) == 1


def test_one_parameter_alone(mu):
    assert jl.tree_group([mu.scale()], shared=mu).shared[0] is mu


class Param(eqx.Module):
    value: object
    name: str = eqx.field(static=True)


def test_modules_and_arrays_as_parameters():
    a, b, c, net = (
        Param(jnp.array(1.0), "a"),
        Param(2.0, "b"),
        jnp.array(3.0),
        eqx.nn.Linear(1, 1, key=jax.random.key(0)),
    )
    members = [(a, 1.0), (a.value, 10.0), (b, 100.0), (c, 1000.0), (net, 5.0)]
    groups = jl.tree_group(members, shared={"boxes": [a, b], "c": c, "net": [net, eqx.nn.Dropout()]})

    def term(member):
        x, weight = member
        return weight * (x(jnp.ones(1))[0] if callable(x) else getattr(x, "value", x))

    gradient = jax.grad(lambda g: g.map(term).sum())(groups).vector
    assert dict(zip(groups.labels, gradient.tolist(), strict=True)) == {
        "a": 11,
        "b": 100,
        "c": 1000,
        "net[0].weight[0, 0]": 5,
        "net[0].bias[0]": 5,
    }


def test_the_members_come_back_tied_and_group_again(mu, jes):
    members = [mu.scale(), (jes, jes.scale()), mu.scale()]
    groups = jl.tree_group(members, shared=[mu, jes])
    assert not jl.tree_diff(groups.ungroup(), members)
    assert not jl.tree_diff(pickle.loads(pickle.dumps(groups)).ungroup(), members)
    fitted = groups.with_vector([2.0, 3.0])
    a, (parameter, b), c = fitted.ungroup()
    assert a.value is c.value
    assert b.value is parameter.get_value()
    again = jl.tree_group(fitted.ungroup()[::2], shared=fitted.shared[:1])
    assert (again.labels, again.vector.tolist(), float(mu[...])) == (("mu",), [2], 1.5)
    assert fitted.stacks[0].value.tolist() == [2, 2]
    assert not jl.tree_diff(fitted.replace(fitted.stacks).ungroup(), fitted.ungroup())


def test_grouping_under_a_trace():
    def total(value):
        parameter = evm.Parameter(value)
        groups = jl.tree_group([parameter.scale(), parameter.scale(2.0)], shared=[parameter])
        return groups.with_vector(groups.vector**2).map(lambda m: m(HIST)).sum()

    assert jax.jit(jax.grad(total))(1.0) == 2 * 3 * 13


class Holder(eqx.Module):
    parameter: object
    other: object = 1.0

    def __call__(self, hist):
        return self.parameter[...] * self.other * hist


def test_a_function_also_ties_the_values_of_what_it_picked(mu):
    assert slopes(jl.tree_group([mu.scale(), Holder(mu)], shared=is_parameter)).tolist() == [26]
    with pytest.warns(jl.UntiedWarning, match=r"member 0, `\.other` is the very array of the parameter 'mu'"):
        groups = jl.tree_group([Holder(mu, mu[...])], shared=is_parameter)
    assert slopes(groups).tolist() == [1.5 * 13]


def test_a_function_leaves_a_template_constant():
    template = jnp.ones(2)
    with pytest.warns(jl.UntiedWarning, match="the very array"):
        groups = jl.tree_group([[evm.Parameter(template)], {"template": template}], shared=is_parameter)
    assert groups.with_vector([5, 5]).ungroup()[1]["template"].tolist() == [1, 1]


def test_a_parameter_that_the_function_reads_directly(mu):
    groups = jl.tree_group([mu.scale()], shared=[mu]).with_vector([2.0])
    for run in (
        lambda: groups.map(lambda m: m(HIST) * mu[...]),
        lambda: jax.jit(lambda g: g.map(lambda m, p: m(HIST) * p[...], mu))(groups),
        lambda: groups.reduce(lambda m, p: m(HIST) * p[...], by=[0], each=[mu]),
    ):
        with pytest.warns(jl.UntiedWarning, match="reads your own parameter 'mu'"):
            run()
    assert groups.map(lambda m, x: m(HIST) * x, groups.values["mu"]).tolist() == [[16, 36]]


def test_the_arrays_beside_a_field_called_value_are_metadata():
    class Bounded(eqx.Module):
        lower: jax.Array
        value: jax.Array
        name: str

    a, b = (Bounded(jnp.array(-x), jnp.array(x), name) for x, name in [(1.0, "a"), (2.0, "b")])
    groups = jl.tree_group([a, b, a], shared=[a, b])
    for found in (groups, jl.tree_cast(groups, "float16"), groups.with_values(groups.shared)):
        assert (found.labels, found.map_shared(lambda p: p.lower * p.value).tolist()) == (("a", "b"), [-1, -4])
    assert groups.with_vector([5, 6]).map(lambda p: p.lower + p.value).tolist() == [4, 4, 4]


def test_members_that_hold_copies_group_again_without_a_warning():
    stat = evm.staterror.StatErrors(HIST, HIST)
    groups = jl.tree_group([stat, Holder(stat.parameter)], shared=[stat.parameter]).with_vector([1.0, 2.0])
    np.testing.assert_allclose(slopes(jl.tree_group(groups.ungroup(), shared=groups.shared)), slopes(groups))


def test_a_stack_of_groups_is_not_taken_for_one(mu):
    toys = jax.vmap(jl.tree_group([mu.scale()], shared=[mu]).with_vector)(jnp.array([[1.0], [2.0]]))
    with pytest.raises(ValueError, match="under `vmap`"):
        _ = toys.values
    assert jax.vmap(lambda groups: groups.values)(toys)["mu"].tolist() == [1, 2]


def test_two_parameters_that_hold_one_array(mu):
    twin = evm.Parameter(mu.get_value(), name="twin")
    for members, shared in [
        ([mu.scale(), twin.scale()], [mu, twin]),
        ([Holder(mu), Holder(twin), mu.scale()], is_parameter),
    ]:
        with pytest.raises(ValueError, match=r"'mu' and 'twin' hold one array.*jnp\.copy"):
            jl.tree_group(members, shared=shared)
    assert jl.tree_group([Holder(mu), Holder(twin)], shared=is_parameter).labels == ("mu", "twin")


@dataclasses.dataclass
class Plain:
    inside: object


GLOBAL = evm.Parameter(2.0, name="global")

DROPPED = {
    "no member": (lambda mu, jes: [jes.scale()], "No member holds the parameter 'mu'"),
    "a computed value": (
        lambda mu, jes: [mu.scale(), jes.scale(), evm.Modifier(2 * mu[...], evm.effect.Identity())],
        r"member 2, of the kind Modifier\(Identity\), no parameter was found",
    ),
    "a computed value in a chain": (
        lambda mu, jes: [mu.scale(), jes.scale() @ evm.Modifier(2 * mu[...], evm.effect.Identity())],
        r"`\.modifiers\[1\]\.value` is not the value",
    ),
    "a plain dataclass": (lambda mu, jes: [mu.scale(), jes.scale(), Plain(mu)], "member 2.*the root hides.*'mu'"),
    "one beside a parameter": (lambda mu, jes: [mu.scale(), (jes, Plain([mu[...]]))], r"`\[1\]` hides.*'mu'"),
    "a closure": (
        lambda mu, jes: [mu.scale(), evm.Modifier(jes[...], evm.effect.Lambda(lambda v, h: v * h * mu[...]))],
        r"`\.effect\.fun` hides the parameter 'mu'",
    ),
    "a partial": (lambda mu, jes: [mu.scale(), (jes, functools.partial(max, mu))], "hides the parameter 'mu'"),
    "a parameter that was left out": (
        lambda mu, jes: [mu.scale(), jes.scale() @ evm.staterror.StatErrors(HIST, HIST)],
        r"\.parameter` is a parameter that is not in `shared`",
    ),
}


@pytest.mark.parametrize(("members", "message"), DROPPED.values(), ids=DROPPED)
def test_nothing_drops_out_unnoticed(mu, jes, members, message):
    with pytest.warns(jl.UntiedWarning, match=message) as caught:
        jl.tree_group(members(mu, jes), shared=[mu, jes])
    assert [warning.filename for warning in caught] == [__file__]


def test_a_global_is_found_but_not_an_attribute_of_its_name(mu):
    with pytest.warns(jl.UntiedWarning, match="hides the parameter 'global'"):
        jl.tree_group([GLOBAL, (mu, lambda: GLOBAL[...])], shared=[mu, GLOBAL])
    jl.tree_group([GLOBAL, (mu, lambda model: model.GLOBAL, jax.nn.relu, jnp.sqrt)], shared=[mu, GLOBAL])


def test_a_function_that_misses_native_modifiers(mu, jes):
    with pytest.warns(jl.UntiedWarning, match=r"(?s)member 0.*no parameter was found.*pass the parameters themselves"):
        jl.tree_group(
            [mu.scale(), jes.scale_log_symmetric(1.1), evm.staterror.StatErrors(HIST, HIST)], shared=is_parameter
        )


def test_a_warning_is_short_however_much_is_wrong():
    many = [evm.Parameter(1.0, name=f"p{i}") for i in range(50)]
    with pytest.warns(jl.UntiedWarning, match=r"(?s)and 46 more.*46 more kinds") as caught:
        jl.tree_group([{f"key{i}": 1.0} for i in range(50)], shared=many)
    assert len(str(caught[0].message)) < 800


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (["mu"] * 5000, "this list holds no floating array"),
        (True, "True holds no floating array"),
        (evm.Parameter, "not the class Parameter"),
        (evm.filter.is_parameter, "cannot be called with one argument"),
        ({"mu": 1.0}, "`mu` is the number 1.0, which has no identity"),
        ([GLOBAL, Plain(GLOBAL)], r"`shared\[1\]` is a Plain, which is not a pytree"),
        ([GLOBAL.scale()], r"`shared\[0\]` is a Modifier"),
        ({1, 2}, "set, which has no order"),
    ],
    ids=range(8),
)
def test_a_wrong_shared_gets_a_short_error(shared, message):
    with pytest.raises(TypeError, match=message) as caught:
        jl.tree_group([GLOBAL.scale()], shared=shared)
    assert len(str(caught.value)) < 300


def test_changed_metadata_is_seen_everywhere(mu, jes):
    groups, compiled = (
        jl.tree_group([Holder(mu), Holder(jes)], shared=[mu, jes]),
        jax.jit(jl.Groups.map_shared, static_argnums=1),
    )

    def is_frozen(parameter):
        return parameter.frozen

    assert compiled(groups, is_frozen).tolist() == [False, False]
    earlier = groups.with_vector([1.0, 2.0])
    groups.shared[1].set_metadata(frozen=True, name="jer", lower=jnp.zeros(()))
    for found in (groups, groups.with_vector([1.0, 2.0])):
        assert compiled(found, is_frozen).tolist() == found.map(lambda m: m.parameter.frozen).tolist() == [False, True]
        assert (found.labels[1], found.ungroup()[1].parameter.lower, found.shared[1].frozen) == ("jer", 0, True)
    earlier.shared[0].set_metadata(frozen=True)
    assert (earlier.map_shared(is_frozen).tolist(), mu.frozen) == ([True, False], False)


@pytest.mark.parametrize(
    "tool",
    [
        nnx.split,
        lambda groups: nnx.Optimizer(nnx.List([nnx.data(groups)]), optax.sgd(0.1), wrt=evm.Parameter),
        evm.transform.wrap,
        evm.loss.get_log_probs,
        lambda groups: evm.sample.sample_from_priors(nnx.Rngs(0), {"model": groups}),
    ],
)
def test_nnxs_tools_do_not_pass_over_the_parameters_in_silence(jes, tool):
    with pytest.warns(jl.UntiedWarning, match=r"nnx\.\w+ finds none.*groups\.shared"):
        tool(jl.tree_group([jes.scale()], shared=[jes]))


def test_nnx_may_carry_groups_and_its_tools_apply_to_shared(mu, jes):
    class Fit(nnx.Module):
        def __init__(self, groups):
            self.groups = nnx.data(groups)

    groups = jl.tree_group([mu.scale(), jes.scale()], shared=[mu, jes])
    assert nnx.jit(lambda fit: fit.groups.vector[0])(Fit(groups)) == 1.5
    assert jl.trace(lambda fit: fit.groups.vector.sum(), Fit(groups)).cost()
    sampled = evm.sample.sample_from_priors(nnx.Rngs(0), groups.shared)
    assert groups.with_values(sampled).vector.tolist() == [1.5, sampled[1][...]]


@pytest.mark.parametrize("is_read", [False, True])
def test_new_metadata_beside_a_new_value_warns(mu, is_read):
    groups = jl.tree_group([mu.scale()], shared=[mu])
    mu[...] = 0.0
    assert not is_read or groups.shared[0] is not mu
    mu.set_metadata(frozen=True)
    with pytest.warns(UserWarning, match="not its new value"):
        assert groups.shared[0].frozen

"""`map` and `reduce` against a plain loop, in values and derivatives, over random ties, lengths and segments."""

import operator

import equinox as eqx
import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings, strategies as st

import jaxloupe as jl


class Param(eqx.Module):
    value: jax.Array
    name: str = eqx.field(static=True)
    lower: float | None = None


def is_parameter(node):
    return isinstance(node, Param | nnx.Param)


def value_of(parameter):
    return parameter.value if isinstance(parameter, Param) else parameter[...]


@jax.custom_jvp
def centred_slope(x):
    return x**2


@centred_slope.defjvp
def _(primals, tangents):
    return centred_slope(*primals), tangents[0] * primals[0] - tangents[0].mean()


EFFECTS = {
    "shape": lambda a, b, bins, n: (jnp.where(a > 0, a * bins, a**3 / bins), 1.0),
    "scale": lambda a, b, bins, n: (0.0, bins**a),
    "factor": lambda a, b, bins, n: (0, a),
    "both": lambda a, b, bins, n: (jnp.log(bins) * a, a * b + bins),
    "normalised": lambda a, b, bins, n: (a * bins / bins.sum(), 1 + b / len(bins)),
    "a branch on the length": lambda a, b, bins, n: (a * bins, b + bins)[:: 1 if len(bins) == 2 else -1],
    "a custom derivative by bin": lambda a, b, bins, n: (jax.nn.softplus(a * bins), b),
    "a custom derivative across bins": lambda a, b, bins, n: (centred_slope(a * bins), 1.0),
    "an integer power": lambda a, b, bins, n: (bins * a**n, 1 + b ** (n + 1)),
    "a branch on an integer": lambda a, b, bins, n: (a * bins if n == 2 else b, 1.0),
    "an integer as an index": lambda a, b, bins, n: (n * a * bins, jnp.array([0.5, 1.5, 2.5])[n] + b),
}


class Member(eqx.Module):
    a: object
    b: object
    bins: np.ndarray
    n: int
    effect: str = eqx.field(static=True)

    def __call__(self):
        return EFFECTS[self.effect](value_of(self.a), value_of(self.b), self.bins, self.n)


class Draws:
    """Segments that each have a length, and parameters that are made when they are first asked for."""

    def __init__(self, draw, box):
        self.rng, self._draw, self._box = np.random.default_rng(draw(st.integers(0, 999))), draw, box
        self.lengths = draw(st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=3))
        self.by = draw(st.lists(st.integers(0, len(self.lengths) - 1), min_size=1, max_size=7))
        self.parameters = {}

    def parameter(self, length=None):
        key = self._draw(st.integers(0, 2)), length
        if key not in self.parameters:
            values = self.rng.choice([0.0, -0.7, 0.4, 1.3], () if length is None else length)
            self.parameters[key] = self._box(jnp.asarray(values), key[0])
        return self.parameters[key]

    def bins(self, length):
        return self.rng.uniform(0.5, 2, length).astype("f4")


BOXES = [lambda v, i: Param(v, f"p{i}", None if i % 2 else -i / 2), lambda v, i: nnx.Param(v, name=f"p{i}")]


@st.composite
def models(draw, effect):
    draws = Draws(draw, draw(st.sampled_from(BOXES)))
    effects, members = [effect, *draw(st.lists(st.sampled_from(list(EFFECTS)), max_size=1))], []
    for segment in draws.by:
        length = draw(st.sampled_from([draws.lengths[segment]] * 3 + [1]))
        a, b = draws.parameter(draw(st.sampled_from([None, None, length]))), draws.parameter()
        members.append(Member(a, b, draws.bins(length), draw(st.integers(0, 2)), draw(st.sampled_from(effects))))
    return members, draws.by


def values_in(vector, parameters):
    parts = jnp.split(vector, np.cumsum([value_of(p).size for p in parameters])[:-1])
    return {id(p): part.reshape(value_of(p).shape) for p, part in zip(parameters, parts, strict=True)}


def stacked(column):
    """With their edges repeated up to the longest."""
    if not any(map(jnp.ndim, column)):
        return jnp.stack([jnp.asarray(x, float) for x in column])
    longest = max(map(jnp.size, column))
    return jnp.stack(
        [jnp.ravel(jnp.asarray(x, float))[np.minimum(np.arange(longest), jnp.size(x) - 1)] for x in column]
    )


def totals(results, by, count):
    shifts, scales = [0.0] * count, [1.0] * count
    for segment, (shift, scale) in zip(by, results, strict=True):
        shifts[segment], scales[segment] = shifts[segment] + shift, scales[segment] * scale
    return stacked(shifts), stacked(scales)


def with_derivatives(fun, vector):
    def scalar(vector):
        return sum(jnp.sin(x * np.arange(1, x.size + 1).reshape(x.shape) / 9).sum() for x in fun(vector))

    def everything(vector):
        gradient, curvature = jax.jvp(jax.grad(scalar), (vector,), (jnp.cos(vector),))
        return *fun(vector), gradient, curvature

    return jax.jit(everything)(vector)


def assert_equal(grouped, looped, vector):
    for got, want in zip(with_derivatives(grouped, vector), with_derivatives(looped, vector), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("effect", EFFECTS)
@settings(max_examples=max(1, settings().max_examples // 4))
@given(data=st.data())
def test_equal_to_the_loop(effect, data):
    members, by = data.draw(models(effect))
    parameters = list({id(p): p for m in members for p in (m.a, m.b)}.values())

    def looped(vector):
        values = values_in(vector, parameters)
        results = [EFFECTS[m.effect](values[id(m.a)], values[id(m.b)], m.bins, m.n) for m in members]
        return *map(stacked, zip(*results, strict=True)), *totals(results, by, max(by) + 1)

    def grouped(vector):
        at = groups.with_vector(vector)
        return *at.map(Member.__call__), *at.reduce(Member.__call__, by=by, how=("sum", "prod"))

    groups = jl.tree_group(members, shared=data.draw(st.sampled_from([is_parameter, parameters])), pad=True)
    assert all(map(operator.is_, groups.shared, parameters))
    assert not jl.tree_diff(groups.ungroup(), members, atol=1e-6)
    assert_equal(grouped, looped, groups.vector)


NATIVE = {
    "scale": lambda p, bins: p.scale(slope=bins, offset=1.0),
    "symmetric": lambda p, bins: p.scale_log_symmetric(bins[0]),
    "asymmetric": lambda p, bins: p.scale_log_asymmetric(bins, 1 / bins[:1]),
    "morphing": lambda p, bins: p.morphing(bins, bins / 2),
    "masked": lambda p, bins: evm.modifier.BooleanMask(jnp.asarray(bins > 1), p.scale()),
}


@settings(max_examples=max(1, settings().max_examples * 2 // 3))
@given(st.data())
def test_native_modifiers_equal_the_loop(data):
    """The loop makes the modifiers anew from new parameters, so it owes nothing to ties."""
    draws, recipes = Draws(data.draw, lambda v, i: evm.NormalParameter(v, name=f"p{i}")), []
    hists = [draws.bins(length) for length in draws.lengths]
    for segment in draws.by:
        parameter = draws.parameter(data.draw(st.sampled_from([None, None, draws.lengths[segment]])))
        recipes.append(
            (NATIVE[data.draw(st.sampled_from(list(NATIVE)))], parameter, draws.bins(draws.lengths[segment]))
        )
    parameters = data.draw(st.permutations(list(draws.parameters.values())))
    groups = jl.tree_group([make(p, bins) for make, p, bins in recipes], shared=parameters, pad=True)

    def looped(vector):
        values, results = values_in(vector, parameters), []
        for (make, p, bins), segment in zip(recipes, draws.by, strict=True):
            effect = make(evm.NormalParameter(values[id(p)]), bins).offset_and_scale(jnp.asarray(hists[segment]))
            results.append((effect.offset, effect.scale))
        results += [(0 * hist, 1 + 0 * hist) for hist in hists]
        return *totals(results, [*draws.by, *range(len(hists))], len(hists)), -(vector**2) / 2

    def grouped(vector):
        at, how = groups.with_vector(vector), {"offset": "sum", "scale": "prod"}
        effect = at.reduce(lambda m, hist: m.offset_and_scale(hist), by=draws.by, each=hists, how=how)
        return effect.offset, effect.scale, at.map_shared(lambda p: p.prior.log_prob(p[...]))

    assert_equal(grouped, looped, groups.vector)

"""`map` and `reduce` against a plain loop, in values and derivatives, over random ties, lengths and segments."""

import functools
import operator

import equinox as eqx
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


EFFECTS = {
    "shape": lambda a, b, bins: (jnp.where(a > 0, a * bins, a**3 / bins), 1.0),
    "scale": lambda a, b, bins: (0.0, bins**a),
    "factor": lambda a, b, bins: (0, a),
    "both": lambda a, b, bins: (jnp.log(bins) * a, a * b + bins),
    "normalised": lambda a, b, bins: (a * bins / bins.sum(), 1 + b / len(bins)),
}


class Member(eqx.Module):
    a: object
    b: object
    bins: np.ndarray
    effect: str = eqx.field(static=True)

    def __call__(self):
        return EFFECTS[self.effect](value_of(self.a), value_of(self.b), self.bins)


@st.composite
def models(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    box = draw(
        st.sampled_from(
            [lambda v, i: Param(v, f"p{i}", None if i % 2 else -i / 2), lambda v, i: nnx.Param(v, name=f"p{i}")]
        )
    )

    @functools.cache
    def parameter(number, length):
        values = rng.choice([0.0, -0.7, 0.4, 1.3], () if length is None else length)
        return box(jnp.asarray(values), number)

    effects, members = draw(st.lists(st.sampled_from(list(EFFECTS)), min_size=1, max_size=2)), []
    for _ in range(draw(st.integers(1, 7))):
        length = draw(st.sampled_from([1, 2, 4]))
        a = parameter(draw(st.integers(0, 2)), draw(st.sampled_from([None, None, length])))
        b = parameter(draw(st.integers(0, 2)), None)
        members.append(Member(a, b, rng.uniform(0.5, 2, length).astype("f4"), draw(st.sampled_from(effects))))
    return members, draw(st.lists(st.integers(0, 3), min_size=len(members), max_size=len(members)))


def loop_results(members, parameters, vector):
    """Each member's results, with their edges repeated up to the longest."""
    parts = jnp.split(vector, np.cumsum([value_of(p).size for p in parameters])[:-1])
    values = {id(p): part.reshape(value_of(p).shape) for p, part in zip(parameters, parts, strict=True)}
    results = [EFFECTS[m.effect](values[id(m.a)], values[id(m.b)], m.bins) for m in members]

    def padded(column):
        if not any(map(jnp.ndim, column)):
            return [jnp.asarray(x, float) for x in column]
        longest = max(map(jnp.size, column))
        return [jnp.ravel(jnp.asarray(x, float))[np.minimum(np.arange(longest), jnp.size(x) - 1)] for x in column]

    return [padded(column) for column in zip(*results, strict=True)]


def with_derivatives(fun, vector):
    def scalar(vector):
        return sum(jnp.sin(x * np.arange(1, x.size + 1).reshape(x.shape) / 9).sum() for x in fun(vector))

    def everything(vector):
        gradient, curvature = jax.jvp(jax.grad(scalar), (vector,), (jnp.cos(vector),))
        return *fun(vector), gradient, curvature

    return jax.jit(everything)(vector)


@pytest.mark.parametrize("method", ["map", "reduce"])
@settings(max_examples=max(1, settings().max_examples // 2))
@given(models())
def test_equal_to_the_loop(method, model):
    members, by = model
    parameters = list({id(p): p for m in members for p in (m.a, m.b)}.values())

    def looped(vector):
        columns = loop_results(members, parameters, vector)
        if method == "map":
            return [jnp.stack(column) for column in columns]
        totals = [[jnp.full_like(column[0], start)] * (max(by) + 1) for start, column in enumerate(columns)]
        for segment, shift, scale in zip(by, *columns, strict=True):
            totals[0][segment] += shift
            totals[1][segment] *= scale
        return list(map(jnp.stack, totals))

    def grouped(vector):
        at = groups.with_vector(vector)
        return at.map(Member.__call__) if method == "map" else at.reduce(Member.__call__, by=by, how=("sum", "prod"))

    groups = jl.tree_group(members, shared=is_parameter, pad=True)
    assert all(map(operator.is_, groups.shared, parameters))
    assert not jl.tree_diff(groups.ungroup(), members, atol=1e-6)
    for got, want in zip(*(with_derivatives(fun, groups.vector) for fun in (grouped, looped)), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3)

"""Arguments, results and side effects: each method gives the plain loop's answer, or refuses by path."""

import dataclasses
import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxloupe as jl

VALUES = [jnp.float32(x) for x in (1, 2, 3)]


@pytest.fixture(params=["map", "reduce", "map_shared"])
def mapped(request):
    """A function that should give `[fn(x, *args) for x in VALUES]`."""
    groups = jl.tree_group(VALUES, shared=VALUES)
    method = getattr(groups, request.param)
    return functools.partial(method, by=[0, 1, 2]) if request.param == "reduce" else method


@dataclasses.dataclass
class Plain:
    y: object


class Lazy:
    @functools.cached_property
    def table(self):
        return jnp.arange(3.0)


class Counter:
    count = 0

    def __call__(self, x):
        self.count += 1
        return x * self.count


class Layer(nnx.Module):
    def __init__(self, **options):
        self.weight = nnx.Param(jnp.float32(2), **options)


@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (lambda x, t: x * (t - 1e9), 1e9 + 1),
        (lambda x, n: x * float(n * n), 100_000),
        (lambda x, array: x * (array - 1e9).sum(), np.full(2, 1e9 + 1)),
        (lambda x, layer: x * layer.weight[...], Layer(ref=True)),
    ],
)
def test_arguments_reach_the_function_as_they_are(mapped, fn, argument):
    np.testing.assert_allclose(mapped(fn, argument), [fn(x, argument) for x in VALUES], rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "path"),
    [
        (lambda x: Plain(2 * x), r"result\.y"),
        (lambda x: {"seen": x, "hidden": types.SimpleNamespace(y=[x])}, r"result\['hidden'\]\.y\[0\]"),
        (lambda x: (x, lambda: x), r"result\[1\]\.<x>"),
    ],
)
def test_an_array_hidden_in_the_result_is_refused(fn, path):
    groups = jl.tree_group(VALUES, shared=VALUES)
    for method in (groups.map, functools.partial(groups.reduce, by=[0, 0, 1])):
        with pytest.raises(TypeError, match=f"cannot stack `{path}`"):
            method(fn)
    with pytest.raises(TypeError, match="must give numbers"):
        groups.map_shared(fn)


def test_a_plain_object_without_a_member_s_arrays_goes_along():
    label = Plain(np.ones(2))
    values, returned = jl.tree_group(VALUES).map(lambda x: (x, label))
    assert (values.tolist(), returned is label) == ([1, 2, 3], True)


def test_a_write_to_a_numpy_array_is_refused_and_undone(mapped):
    def doubling(x, array):
        array *= 2
        return x * array.sum()

    data = np.ones(2)
    with pytest.raises(ValueError, match=r"change that its function makes to `args\[0\]`"):
        mapped(doubling, data)
    with pytest.raises(ValueError, match="change that its function makes to `data`"):
        mapped(lambda x: doubling(x, data))
    assert data.tolist() == [1, 1]


def test_a_count_that_each_member_would_hand_on_is_refused(mapped):
    counter = Counter()
    with pytest.raises(ValueError, match=r"`args\[0\]\.count`"):
        mapped(lambda x, counter: counter(x), counter)
    assert counter.count == 0


def test_a_write_to_a_ref_is_refused(mapped):
    total, layer = jax.new_ref(jnp.float32(0)), Layer(ref=True)

    def accumulate(x):
        jax.ref.addupdate(total, (), 1.0)
        return x

    def train(x, layer):
        layer.weight[...] += x
        return x

    for fn in (accumulate, jax.jit(accumulate)):
        with pytest.raises(ValueError, match="change that its function makes to `total`"):
            mapped(fn)
    with pytest.raises(ValueError, match=r"`args\[0\]\.weight`"):
        mapped(train, layer)
    assert (total[...], layer.weight[...]) == (0, 2)


def test_a_lazy_cache_keeps_no_tracer(mapped):
    passed, captured = Lazy(), Lazy()
    for _ in range(2):
        assert mapped(lambda x, lazy: x * (lazy.table + captured.table).sum(), passed).tolist() == [6, 12, 18]
    assert vars(passed) == vars(captured) == {}


def test_a_lazy_cache_in_the_members_serves_several_traces():
    class Member(eqx.Module):
        x: jax.Array
        lazy: Lazy = eqx.field(static=True)

    lazy = Lazy()
    groups = jl.tree_group([Member(jnp.ones(n), lazy) for n in (1, 2)])
    assert groups.map(lambda member: member.x.sum() * member.lazy.table.sum()).tolist() == [3, 6]
    assert vars(lazy) == {}


def test_hijax_variables_are_refused_with_a_remedy_that_works(mapped):
    def fn(x, layer):
        return x * layer.weight[...]

    layer = Layer(hijax=True)
    with pytest.raises(TypeError, match=r"`args\[0\]\.weight`, a Variable with hijax=True.*with_vars"):
        mapped(fn, layer)
    assert mapped(fn, nnx.with_vars(layer, hijax=False)).tolist() == [2, 4, 6]


@pytest.mark.parametrize(("option", "what"), [("ref", "a Ref"), ("hijax", "a Variable with hijax=True")])
def test_members_and_parameters_with_mutable_variables_are_refused(option, what):
    layer = Layer(**{option: True})
    for function in (jl.tree_stack, jl.tree_group, functools.partial(jl.tree_group, shared=[layer.weight])):
        with pytest.raises(ValueError, match=f"it is {what}"):
            function([layer, layer])

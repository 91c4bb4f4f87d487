"""The family against `jnp.stack` and its kin, bit for bit, on every route."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxloupe as jl
from jaxloupe.pytree import device, host

ALL_DTYPES = [
    *["bool", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"],
    *["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"],
]
PROMOTABLE = [
    "bool",
    "int8",
    "uint8",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]
SHAPES = [(), (1,), (3,), (0,), (2, 3), (2, 0), (600,)]


@contextlib.contextmanager
def route(name):
    """Small chunks and no small arrays bring the device route within reach of short lists."""
    small = -1 if name == "device" else host._SMALL_BYTES
    with (
        mock.patch.object(device, "CHUNK", 2),
        mock.patch.multiple(host, _BUFFERS_JOINED_AT_ONCE=2, _SMALL_BYTES=small),
    ):
        yield


routes = pytest.mark.parametrize("via", ["host", "device"])


def make_leaf(form, dtype, shape, seed):
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if form == "key":
        return jax.random.wrap_key_data(rng.integers(0, 99, (*shape, 2)).astype(np.uint32))
    if jnp.issubdtype(dtype, jnp.inexact):
        values = rng.choice([0.1, -0.0, np.nan, np.inf, 1 / 3, -257.3, 1e-3], shape).astype(dtype)
    else:
        values = rng.integers(0, 2 if dtype.kind == "b" else 7, shape).astype(dtype)
    if form == "python":
        number = np.asarray(values).astype(dtype if dtype.kind != "V" else "float32").item() if not shape else 2.5
        return number if not shape else jnp.broadcast_to(number, shape)
    if form == "strided":
        return np.asfortranarray(np.repeat(values[None], 2, 0))[0]
    return jnp.asarray(values) if form == "jax" else values


@st.composite
def columns(draw, shapes=None, max_size=7):
    """Leaves that can be joined: of one dtype, of dtypes that promote, or keys."""
    shapes = st.just(draw(st.sampled_from(SHAPES))) if shapes is None else shapes
    forms, dtypes = draw(
        st.one_of(
            st.tuples(
                st.sampled_from([["jax"], ["numpy"], ["python"], ["jax", "strided"]]),
                st.lists(st.sampled_from(ALL_DTYPES), min_size=1, max_size=1),
            ),
            st.just((["jax", "numpy", "python", "strided"], PROMOTABLE)),
            st.just((["key"], ["uint32"])),
        )
    )
    leaf = st.builds(make_leaf, st.sampled_from(forms), st.sampled_from(dtypes), shapes, st.integers(0, 99))
    return draw(st.lists(leaf, min_size=1, max_size=max_size))


def assert_identical(got, want):
    assert isinstance(got, jax.Array)
    assert jax.typeof(got) == jax.typeof(want)
    if jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    if "float8" in want.dtype.name:  # XLA moves these as float16, which loses the payload of a NaN. We keep it.
        got, want = (np.where(np.isnan(x), np.nan, x) for x in (np.asarray(got, "f4"), np.asarray(want, "f4")))
    assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def some_traced(fun, leaves, data):
    """`fun(leaves)` under jit, with some leaves as arguments and the rest captured."""
    traced = data.draw(st.sets(st.sampled_from(range(len(leaves))), min_size=1))
    return jax.jit(lambda given: fun([given.get(i, leaf) for i, leaf in enumerate(leaves)]))(
        {i: leaves[i] for i in traced}
    )


def an_axis(data, rank):
    return data.draw(st.integers(-rank, rank - 1))


@routes
@given(leaves=columns(), data=st.data())
def test_stack_and_unstack(via, leaves, data):
    axis = an_axis(data, np.ndim(leaves[0]) + 1)
    want = jnp.stack(leaves, axis)
    with route(via):
        assert_identical(jl.tree_stack(leaves, axis=axis), want)
        assert_identical(some_traced(lambda xs: jl.tree_stack(xs, axis=axis), leaves, data), want)
        for unstack in (jl.tree_unstack, jax.jit(jl.tree_unstack, static_argnames="axis")):
            for got, row in zip(unstack(want, axis=axis), jnp.unstack(want, axis=axis), strict=True):
                assert_identical(got, row)
    abstract = jl.tree_stack([jax.eval_shape(lambda x: x, leaves[0]), *leaves[1:]], axis=axis)
    assert (abstract.shape, abstract.dtype, abstract.weak_type) == (want.shape, want.dtype, jax.typeof(want).weak_type)


@given(data=st.data())
def test_stack_with_x64(data):
    with jax.enable_x64():
        leaves = data.draw(columns())
        assert_identical(jl.tree_stack(leaves), jnp.stack(leaves))


@routes
@given(
    leaves=columns(st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)])),
    atleast_1d=st.booleans(),
    data=st.data(),
)
def test_broadcast(via, leaves, atleast_1d, data):
    shape = np.broadcast_shapes(*map(np.shape, leaves), (1,) * atleast_1d)
    axis = an_axis(data, len(shape) + 1)
    want = jnp.stack([jnp.broadcast_to(jnp.asarray(leaf), shape) for leaf in leaves], axis)

    def stack(leaves):
        return jl.tree_stack(leaves, broadcast_leaves=True, axis=axis, atleast_1d=atleast_1d)

    with route(via):
        assert_identical(stack(leaves), want)
        assert_identical(some_traced(stack, leaves, data), want)


@routes
@given(leaves=columns(st.sampled_from([(2, 0), (2, 1), (2, 3)])), axis=st.sampled_from([1, -1]), data=st.data())
def test_concatenate(via, leaves, axis, data):
    want = jnp.concatenate(leaves, axis)
    with route(via):
        assert_identical(jl.tree_concatenate(leaves, axis=axis), want)
        assert_identical(some_traced(lambda xs: jl.tree_concatenate(xs, axis=axis), leaves, data), want)


@routes
@given(leaves=columns(st.sampled_from([(1, 0), (2, 1), (1, 3)])), fill=st.sampled_from([0, 1]), data=st.data())
def test_pad_stack(via, leaves, fill, data):
    is_key = jax.dtypes.issubdtype(leaves[0].dtype, jax.dtypes.prng_key)
    fill = 0 if is_key else fill
    like = jax.eval_shape(lambda xs: jnp.concatenate([x.ravel() for x in xs]), leaves)
    shape = tuple(np.max([leaf.shape for leaf in leaves], axis=0))
    with route(via):
        results = (
            jl.tree_pad_stack(leaves, fill=fill),
            some_traced(lambda xs: jl.tree_pad_stack(xs, fill=fill), leaves, data),
        )
    for stacked, mask in results:
        assert (stacked.shape, stacked.dtype, jax.typeof(stacked).weak_type) == (
            (len(leaves), *shape),
            like.dtype,
            like.weak_type,
        )
        for row, row_mask, leaf in zip(stacked, np.asarray(mask), leaves, strict=True):
            corner = tuple(map(slice, leaf.shape))
            assert row_mask[corner].all()
            assert row_mask.sum() == leaf.size
            if is_key:
                assert (row[corner] == leaf).all()
            else:
                assert np.asarray(row)[corner].tobytes() == np.asarray(jnp.asarray(leaf).astype(like.dtype)).tobytes()
                assert (np.asarray(row)[~row_mask] == fill).all()


@routes
@given(leaves=columns(), data=st.data())
def test_take(via, leaves, data):
    axis, count = an_axis(data, np.ndim(leaves[0]) + 1), len(leaves)
    stacked, position = jnp.stack(leaves, axis), st.integers(-count, count - 1)
    index = data.draw(
        st.one_of(
            position,
            st.slices(count),
            st.lists(position, max_size=4).map(lambda items: np.array(items, int)),
            st.lists(position, min_size=1, max_size=2).map(lambda items: jnp.array([items, items])),
            st.lists(st.booleans(), min_size=count, max_size=count).map(np.array),
        )
    )
    want = stacked[(slice(None),) * (axis % stacked.ndim) + (index,)]
    with route(via):
        results = [
            jl.tree_take(stacked, index, axis=axis),
            jax.jit(lambda s: jl.tree_take(s, index, axis=axis))(stacked),
        ]
        if not isinstance(index, slice) and np.asarray(index).dtype != bool:
            results.append(jax.jit(lambda i: jl.tree_take(stacked, i, axis=axis))(index))
    for got in results:
        if want.size:
            assert_identical(got, want)
        else:  # JAX's own indexing loses the weak type of an empty result.
            assert (got.shape, got.dtype) == (want.shape, want.dtype)


@given(count=st.integers(1, 7), constant=st.integers(0, 6), seed=st.integers(0, 99))
def test_grad_and_vmap(count, constant, seed):
    leaves = list(jnp.asarray(np.random.default_rng(seed).normal(size=(count, 4, 2)), jnp.float32))

    def results(stack, unstack):
        def fun(xs):
            stacked = stack([*xs[:constant], np.ones(xs[0].shape, np.float16), *xs[constant:]])
            return sum(jnp.sin(row * (i - 1)) for i, row in enumerate(unstack(stacked)))

        return jax.grad(lambda xs: fun(xs).sum())(leaves), jax.vmap(fun)(leaves)

    with route("device"):
        jax.tree.map(assert_identical, results(jl.tree_stack, jl.tree_unstack), results(jnp.stack, jnp.unstack))


@pytest.mark.parametrize("size", [2, 20_000])
def test_lists_longer_than_the_real_chunk(size):
    values = np.arange(77 * size, dtype=np.float32).reshape(77, size)
    stacked = jl.tree_stack(jax.device_put(list(values)), axis=1)
    np.testing.assert_array_equal(stacked, values.T)
    np.testing.assert_array_equal(jl.tree_unstack(stacked, axis=1), values)

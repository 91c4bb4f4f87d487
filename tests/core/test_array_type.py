"""Types, against what JAX says of the same arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import nodes

import jaxloupe as jl


def type_of(value, stage="jaxpr"):
    return nodes(jl.trace(lambda x: x, value), stage)[0].types[0]


@pytest.mark.parametrize("stage", ["jaxpr", "hlo"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float8_e4m3fn", "complex64"])
def test_sizes(dtype, stage):
    value = jnp.zeros((3, 5), dtype)
    array = type_of(value, stage)
    assert (array.shape, array.rank, array.bytes, array.is_float) == ((3, 5), 2, value.nbytes, "float" in dtype)


@pytest.mark.parametrize("dtype", ["bool", "int4", "int16", "int32", "uint8", "float8_e4m3fn", "float4_e2m1fn"])
def test_every_stage_has_jaxs_spelling_but_a_listing_keeps_its_own(dtype):
    value = jax.ShapeDtypeStruct((3,), dtype)
    expected = jax.typeof(value).str_short(short_dtypes=True)
    assert type_of(value, "jaxpr").text == type_of(value, "hlo").text == expected
    assert (expected in jl.trace(lambda x: x, value).text("hlo")) == (dtype == "uint8")


def test_only_a_plain_array_of_rank_0_is_a_scalar():
    values = [1.0, jnp.ones(1), jax.new_ref(jnp.float32(1))]
    types = [nodes(jl.trace(lambda x: None, value))[0].types[0] for value in values]
    assert [(array.rank, array.is_scalar) for array in types] == [(0, True), (1, False), (0, False)]


def test_what_the_text_leaves_out_is_kept():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    split = type_of(jax.device_put(np.ones((4, 3), "f4"), jax.NamedSharding(mesh, jax.P("d"))))
    assert (str(split), split.sharding, split.weak, type_of(1.0).weak) == ("f32[4,3]", ("d", None), False, True)
    offloaded = nodes(jl.trace(lambda x: jax.device_put(x, jax.memory.Space.Host), jnp.ones(2)))
    assert [node.types[0].memory_space for node in offloaded] == ["device", "host", "host"]


def test_symbolic_lengths_refs_and_keys():
    symbolic = type_of(jax.ShapeDtypeStruct(jax.export.symbolic_shape("max(a, b), 3"), "float32"))
    assert (len(symbolic.shape), symbolic.dims, symbolic.is_symbolic) == (2, (1, 3), True)
    ref = nodes(jl.trace(lambda ref: ref[...], jax.new_ref(jnp.ones(3))))[0].types[0]
    assert (ref.text[:4], ref.bytes, type_of(jax.random.key(0)).bytes) == ("Ref{", 12, 8)

"""Arrays stay where they are, on eight devices and across two processes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType
from support import python

import jaxloupe as jl
from jaxloupe._compat import arrays

VALUES = np.arange(40 * 8 * 4, dtype=np.float32).reshape(40, 8, 4)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def on_mesh(request):
    mesh = jax.make_mesh((4, 2), ("a", "b"), axis_types=(request.param,) * 2)
    return lambda value, *spec: jax.device_put(value, jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize(("axis", "spec"), [(0, P(None, "a", "b")), (1, P("a", None, "b")), (-1, P("a", "b", None))])
def test_sharding_survives_without_the_host(on_mesh, count, axis, spec):
    members = [on_mesh(value, "a", "b") for value in VALUES[:count]]
    with jax.transfer_guard("disallow"), mock.patch.object(arrays, "from_host", side_effect=AssertionError):
        stacked = jl.tree_stack(members, axis=axis)
        rows, last = jl.tree_unstack(stacked, axis=axis), jl.tree_take(stacked, -1, axis=axis)
        twice = jl.tree_concatenate([stacked, stacked], axis=axis)
    assert stacked.sharding.spec == twice.sharding.spec == spec
    assert {row.sharding for row in [*rows, last, jl.tree_cast(last, jnp.float16)]} == {members[0].sharding}
    np.testing.assert_array_equal(stacked, np.stack(VALUES[:count], axis))
    np.testing.assert_array_equal(rows, VALUES[:count])


def test_mixed_members_take_the_sharded_ones_placement(on_mesh):
    members = [1.0, on_mesh(VALUES[0], "a"), VALUES[1].astype(np.int32), on_mesh(VALUES[2, 0])]
    stacked = jl.tree_stack(members, broadcast_leaves=True)
    assert stacked.sharding.spec == P(None, "a")
    np.testing.assert_array_equal(stacked, np.broadcast_arrays(*members))


def test_padding_sharded_members(on_mesh):
    stacked, mask = jl.tree_pad_stack([on_mesh(VALUES[0], "a"), on_mesh(VALUES[1, :, :2], "a")], fill=-1)
    assert stacked.sharding.is_equivalent_to(on_mesh(VALUES[:2], None, "a").sharding, 3)
    assert mask.sharding.spec == P(None, "a")
    np.testing.assert_array_equal(np.asarray(stacked)[1], np.where(np.arange(4) < 2, VALUES[1], -1))


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit])
@pytest.mark.parametrize("count", [1, 4])
def test_an_axis_that_its_devices_no_longer_divide(on_mesh, wrap, count):
    parts = [on_mesh(VALUES[0], "a", "b"), on_mesh(VALUES[1, :count], None, "b"), VALUES[2, :4]]
    joined = wrap(jl.tree_concatenate)(parts)
    np.testing.assert_array_equal(joined, np.concatenate(parts))
    if wrap is not jax.jit:
        assert joined.sharding.spec == P("a" if count == 4 else None, "b")

    ragged = [on_mesh(VALUES[0, :4], "a", "b"), VALUES[1, : 4 + count]]
    for fill, mode in [(0, "constant"), ("edge", "edge")]:
        stacked, mask = wrap(lambda xs, fill=fill: jl.tree_pad_stack(xs, fill=fill))(ragged)
        np.testing.assert_array_equal(stacked, [np.pad(ragged[0], [(0, count), (0, 0)], mode), ragged[1]])
        assert np.asarray(mask).sum() == 4 * (8 + count)
    groups = jl.tree_group(ragged, pad=True)
    assert not jl.tree_diff(wrap(jl.Groups.ungroup)(groups), ragged)
    for how in ("sum", "prod"):
        total = wrap(lambda g, how=how: g.reduce(jnp.cos, by=[1, 0], how=how))(groups)
        np.testing.assert_allclose(total, np.cos(stacked)[::-1], atol=1e-5)


def test_abstract_stacks_that_are_no_longer_divisible(on_mesh):
    part = jax.ShapeDtypeStruct((8, 4), "float32", sharding=on_mesh(VALUES[0], "a", "b").sharding)
    assert jl.tree_concatenate([part, VALUES[0, :1]]).sharding.spec == P(None, "b")


def test_taking_along_a_sharded_axis(on_mesh):
    stacked = on_mesh(VALUES, "a", "b")
    for unstack in (jl.tree_unstack, jax.jit(jl.tree_unstack)):
        np.testing.assert_array_equal(unstack(stacked), VALUES)
    assert jl.tree_take(stacked, [5, 1, 2]).sharding.spec == P(None, "b")
    np.testing.assert_array_equal(jl.tree_take(stacked, [5, 1, 2]), VALUES[[5, 1, 2]])


def test_keys_and_abstract_members(on_mesh):
    keys = on_mesh(jax.random.split(jax.random.key(0), 8), "a")
    assert jl.tree_stack([keys] * 40).sharding.spec == P(None, "a")
    abstract = jax.ShapeDtypeStruct((8,), "float32", sharding=keys.sharding)
    assert jl.tree_stack([abstract] * 2).sharding.spec == P(None, "a")


@pytest.mark.parametrize("size", [2, 20_000])
def test_a_committed_device_stays_and_uncommitted_stays_free(size):
    device, free = jax.devices()[5], jnp.ones(size)
    stacked = jl.tree_stack([free, jax.device_put(free, device), np.ones(size)] * 12)
    for array in (
        stacked,
        jl.tree_unstack(stacked)[1],
        jl.tree_take(stacked, [0]),
        jl.tree_concatenate([stacked, stacked]),
    ):
        assert (array.committed, array.devices()) == (True, {device})
    assert not jl.tree_unstack(jl.tree_stack([free] * 40))[0].committed
    with jax.default_device(device):
        assert jl.tree_stack([1.0, 2.0]).devices() == {device}


def test_members_on_different_devices_are_refused():
    with pytest.raises(ValueError, match=r"(?i)\['w'\].*member 0 is on .*cpu.0 and member 1 on .*cpu.1"):
        jl.tree_stack([{"w": jax.device_put(1.0, device)} for device in jax.devices()[:2]])


def test_nnx_sharding_names_follow_the_axis():
    def names(model):
        return model.kernel.get_metadata()["out_sharding"]

    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)):
        model = nnx.Linear(8, 4, kernel_metadata={"out_sharding": ("a", "b")}, rngs=nnx.Rngs(0))
        stacked = jl.tree_stack([model, model], axis=1)
        assert names(stacked) == tuple(stacked.kernel[...].sharding.spec) == ("a", None, "b")
        assert names(jl.tree_take(stacked, [0], axis=1)) == ("a", None, "b")
        assert names(model) == names(jl.tree_take(stacked, 0, axis=1)) == ("a", "b")
        assert not jl.tree_diff(jl.tree_unstack(stacked, axis=1)[1], model)
        assert jl.tree_group([model] * 2).map(names) == ("a", "b")


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def process(rank):
        code = f"""
            import jax, numpy as np, jaxloupe as jl
            address = "127.0.0.1:{port}"
            jax.distributed.initialize(address, 2, {rank}, coordinator_bind_address=address,
                                       cluster_detection_method="deactivate")
            sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("d",)), jax.P("d"))
            values = np.arange(40 * 4, dtype=np.float32).reshape(40, 4)
            members = [{{"w": jax.make_array_from_callback((4,), sharding, row.__getitem__)}} for row in values]
            stacked = jl.tree_stack(members)
            assert not stacked["w"].is_fully_addressable
            for shard in stacked["w"].addressable_shards:
                np.testing.assert_array_equal(shard.data, values[shard.index])
            assert not jl.tree_diff(jl.tree_unstack(stacked), members)
            assert not jl.tree_diff(jl.tree_take(jl.tree_concatenate([stacked] * 2), 47), members[7])
            assert len(jl.tree_diff(members[0], members[1])) == 1
            print(jax.process_count(), tuple(stacked["w"].sharding.spec))
        """
        return python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2").splitlines()[-1]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(process, (0, 1))) == ["2 (None, 'd')"] * 2

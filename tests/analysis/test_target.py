"""What the tables of a compiled program say of the hardware that it was compiled for."""

import types

import jax
import jax.numpy as jnp
import pytest

import jaxloupe as jl
from jaxloupe.analysis.target import Target, target_notes, target_of_device, target_of_events
from jaxloupe.run.trace_events import Event

WIDENS = "On a CPU, XLA widens bf16 to f32"


def attend(x):
    return (x @ x.T) @ x


def traced(fun, dtype):
    return jl.trace(fun, jax.ShapeDtypeStruct((64, 8), dtype))


def compiled_tables(program):
    return [str(table) for table in (program.memory(), program.kernels(), program.collectives())]


@pytest.mark.parametrize(
    ("fun", "dtype", "widens"), [(attend, "float32", False), (attend, "bfloat16", True), (jnp.tanh, "bfloat16", False)]
)
def test_a_cpu_is_named_and_so_is_widening_that_shows(fun, dtype, widens):
    program = traced(fun, dtype)
    assert [("Compiled for CPU." in text, WIDENS in text) for text in compiled_tables(program)] == [(True, widens)] * 3
    assert program.memory()[0].largest.startswith("bf16") == (fun is jnp.tanh)
    assert "CPU" not in str(program.cost())


def test_a_sharded_bf16_step_explains_its_f32_exchanges():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    x = jax.ShapeDtypeStruct((64, 8), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("data")))
    table = jl.trace(lambda x: x.T @ x, x).collectives()
    assert [row.type for row in table] == ["f32[8,8]"]
    assert WIDENS in str(table)


def test_a_saved_module_claims_no_platform(tmp_path):
    (tmp_path / "module.txt").write_text(traced(attend, "bfloat16").text("optimized"))
    saved = jl.load_hlo(tmp_path / "module.txt")
    for text in (*compiled_tables(saved), str(saved.cost())):
        assert "does not say what it was compiled for" in text
        assert WIDENS in text
        assert "Compiled for" not in text


def test_an_accelerator_is_named_with_its_model_and_widens_nothing():
    stages = traced(attend, "bfloat16")._stages
    target = target_of_device(types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100"))
    assert target_notes(target, stages.graph("optimized"), stages.graph("jaxpr")) == ["Compiled for GPU (NVIDIA H100)."]


@pytest.mark.parametrize(("device", "platform"), [("0", "cpu"), ("/device:GPU:1", "gpu"), ("/device:TPU:0", "tpu")])
def test_a_trace_tells_its_platform(device, platform):
    assert target_of_events([Event("fusion", "fusion", device, None, 0, 1)]) == Target(platform)

"""Traces that are written here with XLA's own schema, so that every time is known. None is from a real GPU or TPU."""

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxloupe as jl
from jaxloupe._compat import hlo
from jaxloupe.analysis.timing.overlap import clock_shares
from jaxloupe.analysis.timing.times import Run, times_of
from jaxloupe.run.trace_events import Event

MODULE = """HloModule jit_step, is_scheduled=true
fused {
  a = f32[100] parameter(0)
  e = f32[100] exponential(a), metadata={op_name="jit(step)/exp" source_file="a.py" source_line=1}
  s = f32[100] add(e, e), metadata={op_name="jit(step)/add" source_file="a.py" source_line=2}
  ROOT m = f32[100] multiply(s, s), metadata={op_name="jit(step)/transpose(jvp())/mul" source_file="a.py" source_line=2}
}
body {
  b = f32[100] parameter(0)
  ROOT tanh.1 = f32[100] tanh(b), metadata={op_name="jit(step)/while/body/tanh" source_file="a.py" source_line=3}
}
test {
  c = f32[100] parameter(0)
  ROOT t = pred[] constant(true)
}
ENTRY main {
  x = f32[100] parameter(0)
  fusion.1 = f32[100] fusion(x), kind=kLoop, calls=fused
  loop = f32[100] while(fusion.1), condition=test, body=body, metadata={source_file="a.py" source_line=4}
  ROOT sine.2 = f32[100] sine(loop), metadata={op_name="jit(step)/sin" source_file="a.py" source_line=5}
}"""
PROGRAM = {"hlo_module": "jit_step", "program_id": 7}


def plane(name, lines, kinds=()):
    """`lines` maps a name to events of (kind, start in µs, length in µs, stats). A kind may have a display name."""
    stat_names, kind_names, text = {}, {}, []

    def stats(values):
        def field(value):
            if isinstance(value, bytes):
                escaped = "".join(f"\\{byte:03o}" for byte in value)
                return f'bytes_value: "{escaped}"'
            return f"uint64_value: {value}" if isinstance(value, int) else f"ref_value: {number(stat_names, value)}"

        return " ".join(f"stats {{metadata_id: {number(stat_names, key)} {field(values[key])}}}" for key in values)

    def number(known, key):
        return known.setdefault(key, len(known) + 1)

    for line, events in lines.items():
        event_texts = (
            f"events {{metadata_id: {number(kind_names, kind)} offset_ps: {start * 10**6}"
            f" duration_ps: {length * 10**6} {stats(values)}}}"
            for kind, start, length, values in events
        )
        text.append(f'lines {{name: "{line}" timestamp_ns: 1790000000000000000 {" ".join(event_texts)}}}')
    for kind, key in kind_names.items():
        long, _, display = kind.partition("|")
        text.append(f'event_metadata {{key: {key} value {{name: "{long}" display_name: "{display}"}}}}')
    for key, kind, values in kinds:
        text.append(f'event_metadata {{key: {key} value {{name: "{kind}" {stats(values)}}}}}')
    text += [f'stat_metadata {{key: {key} value {{name: "{stat}"}}}}' for stat, key in stat_names.items()]
    return f'planes {{name: "{name}" {" ".join(text)}}}'


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    module = hlo.parse("hlo", MODULE.encode()).as_serialized_hlo_module_proto()
    wrapped = type(hlo._read("Wrapper", b""))(wrapped=module).SerializeToString()
    modules = plane("/host:metadata", {}, [(7, "jit_step(7)", {"Hlo Proto": wrapped})])

    def load(*planes):
        path = tmp_path_factory.mktemp("trace") / "host.xplane.pb"
        path.write_bytes(jax.profiler.ProfileData.text_proto_to_serialized_xspace(" ".join([modules, *planes])))
        return jl.load_profile(path)

    return load


def microseconds(loaded, by="line"):
    return {row.name: round(row.seconds * 1e6, 3) for row in loaded.time(by)}


EXPECTED = {"a.py:1": 10, "a.py:2": 20, "a.py:3": 40, "a.py:5": 20, "(outside kernels)": 10}
# The loop spans its two trips, and the gap between them.
RUN = [("fusion.1", 0, 30), ("loop", 30, 50), ("tanh.1", 30, 20), ("tanh.1", 60, 20), ("sine.2", 80, 20)]


def on_cpu(name, start, length, **more):
    return name, start, length, {"hlo_op": name, "run_id": 1 + start // 1000, **PROGRAM, **more}


def test_a_cpu_with_a_disturbed_run(load):
    events = [on_cpu(name, start + 1000 * run, length) for run in range(3) for name, start, length in RUN]
    events += [on_cpu(name, 3000 + 5 * start, 5 * length) for name, start, length in RUN]
    loaded = load(plane("/host:CPU", {"thread": events}))
    assert microseconds(loaded) == EXPECTED
    (second,) = [row for row in loaded.time() if row.name == "a.py:2"]
    assert second.backward_seconds == pytest.approx(10e-6)
    assert [row.flops for row in loaded.time("primitive") if row.name == "tanh"] == [200]


def test_a_loop_that_is_one_kernel_goes_to_the_lines_inside(load):
    assert microseconds(load(plane("/host:CPU", {"thread": [on_cpu("loop", 0, 50)]})))["a.py:3"] == 50


def test_a_cpu_kernel_lasts_until_other_threads_have_done_its_work(load):
    launching = [on_cpu("fusion.1", 0, 1, _p=5)]
    finishing = [
        ("ThreadpoolListener::StartRegion", 2, 0, {}),
        on_cpu("sine.2", 60, 20),
        ("end: fusion.1", 81, 0, {"_c": 5}),
    ]
    loaded = load(plane("/host:CPU", {"one": launching, "two": finishing}))
    assert microseconds(loaded, "kernel") == {"fusion.1": 60, "sine.2": 20, "(outside kernels)": 0}


def test_gpus_that_overlap_with_and_without_a_command_buffer(load):
    def stream(op_of):
        return [
            (name.replace(".", "_"), start + 1000 * run, length, {"hlo_op": op_of(name), **PROGRAM})
            for run in range(3)
            for name, start, length in RUN
            if name != "loop"
        ]

    launches = plane("/host:CPU", {"python": [("cuLaunchKernel", 0, 900, {"hlo_op": "sine.2", **PROGRAM})]})
    named = {"Stream #13(Compute)": stream(lambda name: f"loop::{name}" if name == "tanh.1" else name)}
    hidden = {"Stream #13(Compute)": stream(lambda name: "command_buffer")}
    loaded = load(launches, plane("/device:GPU:0", named), plane("/device:GPU:1", hidden))
    assert microseconds(loaded) == EXPECTED
    assert "over 3 calls" in repr(loaded)
    assert [row.flops for row in loaded.time() if row.name == "a.py:5"] == [200]

    hidden["Stream #13(Compute)"] = [*hidden["Stream #13(Compute)"][:4], ("sgemm", 100, 100, PROGRAM)]
    assert "name no instruction take 50.0%" in repr(load(plane("/device:GPU:0", hidden)))


def test_a_tpu(load):
    ops = [
        (f"%{name} = f32[100] op()|{name}", start + 1000 * run, length, {})
        for run in (0, 1)
        for name, start, length in RUN
    ]
    modules = [("jit_step(7)", 0, 100, {}), ("jit_step(7)", 1000, 100, {}), ("jit_other(8)", 500, 9, {})]
    loaded = load(
        plane("/device:TPU:0", {"XLA Modules": modules, "XLA Ops": [*ops, ("%sine.2 = f32[] op()", 500, 9, {})]})
    )
    assert microseconds(loaded) == EXPECTED
    assert "other (9 µs)" in repr(loaded)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9)), min_size=1, max_size=8))
def test_shares_of_the_clock_are_those_of_counting_each_tick(spans):
    covers = np.array([[start <= tick < start + length for tick in range(30)] for start, length in spans])
    starts, lengths = np.array(spans, float).T
    np.testing.assert_allclose(
        clock_shares(starts, starts + lengths), (covers / covers.sum(0).clip(1)).sum(1), atol=1e-9
    )


def test_work_that_only_some_runs_do_counts_by_how_often(load):
    events = [on_cpu("fusion.1", 1000 * run, 30) for run in range(10)] + [on_cpu("sine.2", 30, 500)]
    loaded = load(plane("/host:CPU", {"thread": events}))
    assert microseconds(loaded, "kernel") == {"fusion.1": 30, "sine.2": 50, "(outside kernels)": 0}
    assert "37.5% is in kernels that fuse several rows" in str(loaded.time())


def test_the_profilers_own_time_is_taken_from_each_launch(load):
    graph = load(plane("/host:CPU", {"thread": [on_cpu("sine.2", 0, 1)]})).program._stages.graph(None)
    spans = [("sine.2", 0, 102), *(("tanh.1", 102 + 3 * trip, 3) for trip in range(100))]
    events = [Event(name, name, "0", 1, start * 1e-6, (start + length) * 1e-6) for name, start, length in spans]
    times = times_of(graph, "cpu", [Run(events, 402e-6)], seconds=200e-6)
    assert [spent.seconds for spent in times.spent.values()] == pytest.approx([100e-6] * 2)

"""`watch_retraces`, with a counter in the function's body as the oracle of what really traced."""

import collections
import dataclasses
import functools
import gc
import threading
import warnings
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, strategies as st

import jaxloupe as jl

X = jnp.ones(8)
JITS = {"jax": jax.jit, "equinox": eqx.filter_jit, "nnx": nnx.jit}
MESH = jax.sharding.Mesh(np.array(jax.devices()), "i")


def causes(jitted, first, second):
    watched = jl.watch_retraces(jitted)
    watched(*first)
    with pytest.warns(jl.RetraceWarning) as caught:
        watched(*second)
    assert (str(caught[0].message), caught[0].filename) == (str(watched.retraces[0]), __file__)
    return list(watched.retraces[0].causes)


VALUES = [
    X, X + 1, np.ones(8), np.ones(8, np.float32), jnp.ones(9), X.astype("int32"), 1.0, 2.0, 1, True, jnp.float32(1),
    jax.device_put(X, jax.devices()[3]), jax.device_put(X, jax.NamedSharding(MESH, jax.P("i"))),
    None, [X], (X,), {"a": X},
]  # fmt: skip


@pytest.mark.parametrize("library", JITS)
@given(st.lists(st.sampled_from(range(len(VALUES))), min_size=2, max_size=6))
def test_exactly_the_real_traces_are_reported_and_explained(library, choices):
    entered = []
    watched = jl.watch_retraces(JITS[library](lambda x: entered.append(len(done))))
    done = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for choice in choices:
            done.append(watched(VALUES[choice]))
    assert [retrace.call for retrace in watched.retraces if retrace.traced] == entered[1:]
    assert len(caught) == len(watched.retraces)
    assert all(retrace.causes for retrace in watched.retraces)


class Layer(eqx.Module):
    weight: jax.Array
    mode: str = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    name: str = "run"


def first(x, *rest, **named):
    return 0


@pytest.mark.parametrize(
    ("jitted", "before", "after", "expected"),
    [
        (jax.jit, [X], [jnp.ones(9)], "x: f32[8] -> f32[9]"),
        (jax.jit, [{"w": X}], [{"w": X.astype("bfloat16")}], "x['w']: f32[8] -> bf16[8]"),
        (jax.jit, [1.0], [jnp.float32(1)], "x: weak f32[] -> f32[]"),
        (jax.jit, [[X]], [[X, X]], "x: list of 1 -> list of 2"),
        (jax.jit, [X], [X, X], "rest[0]: not passed -> passed"),
        (jax.jit, [Layer(X, "a")], [Layer(X, "b")], "x.mode: 'a' -> 'b'"),
        (jax.jit, [X], [jax.device_put(X, jax.NamedSharding(MESH, jax.P()))], "x: on no mesh -> on the mesh {'i': 8}"),
        (lambda f: jax.jit(f, static_argnums=0), [Config(0.1)], [Config(0.2)], "x.rate: 0.1 -> 0.2"),
        (lambda f: jax.jit(f, static_argnums=0), [1], [1.5], "x: 1 -> 1.5"),
        (eqx.filter_jit, [[None, eqx.nn.Dropout(0.1)]], [[None, eqx.nn.Dropout(0.25)]], "x[1].p: 0.1 -> 0.25"),
        (eqx.filter_jit, [jnp.sin], [jnp.cos], "x: sin -> cos"),
        (eqx.filter_jit, [1.0], [jnp.ones(())], "x: 1.0 -> f32[]"),
    ],
)
def test_the_cause_is_named_by_leaf(jitted, before, after, expected):
    assert causes(jitted(lambda x, *rest: 0), before, after) == [expected]


def test_a_new_lambda():
    (cause,) = causes(eqx.filter_jit(lambda f: f(1.0)), [lambda x: x], [lambda x: x])
    assert cause.startswith("f: <lambda> -> another <lambda> (a new object")


def test_a_class_that_is_made_anew():
    (cause,) = causes(jax.jit(lambda x: 0), *([collections.namedtuple("Batch", "x")(X)] for _ in range(2)))
    assert cause.startswith("x: Batch -> another Batch (a new object")


def test_a_static_value_that_reads_like_our_own_words():
    assert causes(jax.jit(lambda x: 0), [Layer(X, "a at 0x1")], [Layer(X, "another a")]) == [
        "x.mode: 'a at 0x1' -> 'another a'"
    ]


def test_a_pmap():
    def step(x, power):
        return x

    watched = jl.watch_retraces(jax.pmap(step, static_broadcasted_argnums=1))
    with warnings.catch_warnings(action="ignore", category=jl.RetraceWarning):
        for shape, power in [((2, 3), 1), ((2, 3), 1), ((2, 3), 2), ((4, 3), 2), ((2, 3), 1)]:
            watched(np.ones(shape, "float32"), power)
    assert [(row.call, row.against, row.causes) for row in watched.retraces] == [
        (2, 1, ("power: 1 -> 2",)),
        (3, 2, ("x: f32[2,3] -> f32[4,3]",)),
    ]


def test_an_nnx_model_is_updated_as_before_and_its_changes_are_named():
    class Counter(nnx.Module):
        def __init__(self):
            self.total, self.dropout = nnx.Variable(jnp.asarray(0.0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    @jl.watch_retraces
    @nnx.jit
    def step(model, x):
        model.total.set_value(model.total.get_value() + x.sum())
        return model.dropout(x)

    model = Counter()
    step(model, X)
    with pytest.warns(jl.RetraceWarning, match=r"model.total: weak f32\[\] -> f32\[\]"):
        step(model, X)
    step(model, X)
    model.eval()
    with pytest.warns(jl.RetraceWarning, match="model.dropout.deterministic: False -> True"):
        step(model, X)
    assert model.total[...] == 32


def test_the_closest_call_is_compared_and_a_warm_cache_is_used():
    jitted = jax.jit(lambda x, y: x)
    jitted(jnp.ones(2), jnp.ones(2)), jitted(X, X)
    watched = jl.watch_retraces(jitted)
    watched(X, X), watched(jnp.ones(2), jnp.ones(2))
    with pytest.warns(jl.RetraceWarning, match="in call 2. Against call 0:\n  y: f32.8. -> f32.3.$"):
        watched(X, jnp.ones(3))
    with pytest.warns(jl.RetraceWarning, match="y: by position -> by keyword"):
        watched(X, y=X)
    assert "func" in watched.lower(X, X).as_text()


def test_what_the_arguments_do_not_explain():
    watched = jl.watch_retraces(jax.jit(lambda x: x @ x))
    watched(X)
    with jax.default_matmul_precision("highest"), pytest.warns(jl.RetraceWarning, match="arguments do not explain"):
        watched(X)
    assert watched.retraces[0].causes == ()


def test_methods_transformations_and_donation_work_as_before():
    class Model(eqx.Module):
        weight: jax.Array

        @eqx.filter_jit
        def apply(self, x):
            return self.weight * x

    assert causes(Model(X).apply, [X], [jnp.ones(1)]) == ["x: f32[8] -> f32[1]"]
    square = jl.watch_retraces(jax.jit(jnp.square))
    assert (square(3.0), jax.grad(square)(3.0), square.retraces) == (9, 6, [])
    given_away = jnp.ones(3)
    jl.watch_retraces(jax.jit(lambda x: x + 1, donate_argnums=0))(given_away)
    assert given_away.is_deleted()


@pytest.mark.filterwarnings("ignore::jaxloupe.RetraceWarning")
def test_it_keeps_no_arrays_and_a_bounded_history():
    watched = jl.watch_retraces(jax.jit(lambda x: 0))
    array = np.ones(1000)
    alive = weakref.ref(array)
    watched({"x": array})
    del array
    gc.collect()
    assert alive() is None
    for length in range(120):
        jax.eval_shape(watched, jax.ShapeDtypeStruct((length,), "float32"))
    assert (len(watched.retraces), watched.retraces[-1].call) == (100, 120)


def test_another_threads_trace_is_not_ours():
    jitted = jax.jit(lambda x: jax.pure_callback(elsewhere, x, x))

    def elsewhere(x):
        thread = threading.Thread(target=lambda: jitted.trace(jnp.ones(len(seen) + 20)))
        seen.append(thread.start() or thread.join())
        return x

    watched, seen = jl.watch_retraces(jitted), []
    jax.block_until_ready([watched(X), watched(X)])
    assert (len(seen), watched.retraces) == (2, [])


def test_only_a_jitted_function_can_be_watched():
    with pytest.raises(TypeError, match="outside the jit"):
        jl.watch_retraces(first)
    with pytest.raises(TypeError, match="abstract array"):
        jl.watch_retraces(jax.jit(first))("text")


def test_a_new_partial_and_a_dataclass_that_is_changed_in_place():
    (cause,) = causes(eqx.filter_jit(lambda f: f()), *([functools.partial(abs, 1)] for _ in range(2)))
    assert cause.startswith("f: functools.partial")
    assert "a new object" in cause
    config = dataclasses.make_dataclass("Settings", ["rate"], unsafe_hash=True)(0.1)
    watched = jl.watch_retraces(jax.jit(lambda config: 0, static_argnums=0))
    watched(config)
    config.rate = 0.2
    jax.clear_caches()  # JAX 0.10 would not notice, since its key has changed too.
    with pytest.warns(jl.RetraceWarning, match="config.rate: 0.1 -> 0.2"):
        watched(config)


def test_a_field_of_the_users_that_is_called_value_keeps_its_name():
    Cell = collections.namedtuple("Cell", "value")
    assert causes(jax.jit(lambda x: 0), [Cell(Cell(X))], [Cell(Cell(X[:1]))]) == ["x.value.value: f32[8] -> f32[1]"]


def test_the_hook_of_jax_is_put_back():
    earlier = jax._src.source_info_util.reset_name_stack, jax._src.monitoring.get_event_time_span_listeners()
    inner = jl.watch_retraces(jax.jit(jnp.sin))
    jl.watch_retraces(jax.jit(lambda x: inner(x)))(1.0)
    with pytest.raises(ZeroDivisionError):
        jl.watch_retraces(jax.jit(lambda x: 1 / 0))(1.0)
    assert (jax._src.source_info_util.reset_name_stack, jax._src.monitoring.get_event_time_span_listeners()) == earlier


@pytest.mark.parametrize("library", JITS)
def test_a_compile_that_needs_no_trace(library):
    def placed(*spec):
        return {"w": jax.device_put(X, jax.NamedSharding(MESH, jax.P(*spec)))}

    watched = jl.watch_retraces(JITS[library](lambda x: x))
    watched(placed())
    with pytest.warns(jl.RetraceWarning, match="was compiled again in call 1. Against call 0"):
        watched(placed("i"))
    watched(placed()), watched(placed(None))
    assert [(retrace.causes, retrace.traced) for retrace in watched.retraces] == [(("x['w']: P() -> P('i',)",), False)]


def test_restored_nnx_weights():
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    restored = jax.device_put(model, jax.devices()[0])
    found = causes(nnx.jit(lambda model: model.kernel[...]), [model], [restored])
    assert found == ["model.kernel: uncommitted -> committed to cpu:0"]


def test_the_first_compile_after_a_trace_is_no_news():
    watched = jl.watch_retraces(jax.jit(lambda x: x))
    jax.eval_shape(watched, X), watched(X)
    assert watched.retraces == []


def test_objects_that_differ_by_identity_show_no_address():
    class Options:
        def __init__(self, depth):
            self._depth = depth

    def cause(*depths):
        (found,) = causes(jax.jit(lambda x: 0), *([Layer(X, Options(depth))] for depth in depths))
        return found.removeprefix("x.mode: Options -> another Options (a new object, which is not equal to the old: ")

    assert (cause(1, 1), cause(1, 2)) == ("make it once, outside the loop)", "_depth was 1 and is 2)")


@pytest.mark.parametrize("library", JITS)
def test_a_compile_under_an_eager_transformation(library):
    total, placed = jl.watch_retraces(JITS[library](lambda x: (x * 3).sum())), jax.device_put(X, jax.devices()[1])
    with warnings.catch_warnings(action="error"):
        total(X), jax.grad(total)(X), jax.vmap(total)(jnp.ones((2, 8))), jax.grad(total)(X + 1)
        jax.hessian(total)(X), jax.vmap(jax.grad(total))(jnp.ones((2, 8)))
    with pytest.warns(jl.RetraceWarning):
        jax.vmap(total)(jnp.ones((5, 8))), jax.grad(total)(placed)
    assert [(row.call, row.against, row.causes, row.traced) for row in total.retraces] == [
        (6, 2, ("x: f32[2,8] -> f32[5,8]",), False),
        (7, 1, ("x: uncommitted -> committed to cpu:1",), False),
    ]

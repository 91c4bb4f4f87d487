"""What jitted functions remember."""

import inspect
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify
from jax.extend.core import primitives

from jaxloupe._compat import jaxprs, jits

X = jnp.ones(3)


def eqns(fun, *args):
    return jax.make_jaxpr(fun)(*args).eqns


def test_a_wrapper_can_take_other_argument_names():
    def wrapper(*leaves):
        return leaves

    jits.pose_as(wrapper, eqns, "posed", ["p['w']"])
    jaxpr = jaxprs.opened(jax.jit(wrapper).trace(X).jaxpr)
    assert (jaxprs.traced_name(jaxpr), jaxprs.input_names(jaxpr)) == ("posed", ("p['w']",))


@pytest.mark.parametrize("library", ["jax", "equinox", "nnx"])
def test_jit_settings(library):
    if library == "equinox":
        jitted = eqx.filter_jit(jnp.polyval, donate="all-except-first", keep_unused=True)
    else:
        jit = jax.jit if library == "jax" else pytest.importorskip("flax.nnx").jit
        jitted = jit(jnp.polyval, donate_argnums=1, keep_unused=True)
    settings = jits.jit_settings(jitted)
    assert isinstance(settings, jits.JitSettings)
    assert (settings.library, settings.fun, settings.options) == (library, jnp.polyval, {"keep_unused": True})
    assert (settings.donates(0), settings.donates(1)) == (False, True)


def test_static_arguments_and_shardings():
    sharding = X.sharding
    settings = jits.jit_settings(jax.jit(lambda x, n: x, static_argnums=1, out_shardings=sharding))
    assert (settings.static, settings.out_shardings) == ({1, "n"}, sharding)
    assert jits.jit_settings(abs) is None


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_a_cached_trace_is_found_without_entering_the_function(jit):
    entries = []
    jitted = jit(lambda x: entries.append(x) or jnp.sin(x))

    def cached():
        return jits.cached_trace(lambda: jits.jaxpr_of_jitted(jitted, (X,), {}))

    assert (cached(), entries) == (None, [])
    jitted(X)
    assert ([eqn.primitive.name for eqn in cached().eqns], len(entries)) == (["sin"], 1)


def test_the_call_that_is_binding_a_jit(monkeypatch):
    calls, bind = [], primitives.jit_p.bind

    def fun(x):
        return x

    # Our own frames are passed over, so the spy poses as one of them.
    spy = eval(
        "lambda *a, **k: calls.append(running()) or bind(*a, **k)",
        {"__name__": "jaxloupe.spy", "calls": calls, "running": jits.running_jit_call, "bind": bind},
    )
    monkeypatch.setitem(vars(primitives.jit_p), "bind", spy)
    (eqn,) = eqns(jax.jit(fun), X)
    (call,) = calls
    assert isinstance(call, jits.JitCall)
    assert (call.fun, len(call.trace().invars)) == (fun, len(eqn.invars))


def test_a_renamed_caller_is_announced(monkeypatch):
    maker = jax._src.pjit._cpp_pjit
    constants = [c.replace(co_name="renamed") if inspect.iscode(c) else c for c in maker.__code__.co_consts]
    monkeypatch.setattr(maker, "__code__", maker.__code__.replace(co_consts=tuple(constants)))
    with pytest.warns(UserWarning, match="not checked .* `cache_miss`"):
        assert jits.running_jit_call() is None


def test_the_operand_that_is_the_code_of_an_error():
    def literals():
        checked = checkify.checkify(lambda x: checkify.check(x > 0, "positive"))
        values = []
        for eqn in eqns(checked, -1.0):
            operands = [atom for i, atom in enumerate(eqn.invars) if i != jits.error_code_position(eqn)]
            values += [atom.val for atom in operands if hasattr(atom, "val")]
        return values

    assert literals() == literals() != []
    assert [jits.error_code_position(eqn) for eqn in eqns(lambda x: jax.lax.select(x > 0, x, 1.0), 1.0)] == [None] * 2


def _step(*args):
    return args[-1] + 1


def _scan_step(carry, _):
    return carry + 1, None


@pytest.mark.parametrize(
    ("primitive", "body", "call"),
    [
        (primitives.scan_p, _scan_step, lambda: jax.lax.scan(_scan_step, 0.0, length=2)),
        (primitives.scan_p, _step, lambda: jax.lax.fori_loop(0, 2, _step, 0.0)),
        (primitives.while_p, _step, lambda: jax.lax.while_loop(lambda x: x < 2, _step, 0.0)),
        (primitives.cond_p, _step, lambda: jax.lax.switch(0, [abs, _step], 0.0)),
        (primitives.remat_p, _step, lambda: jax.checkpoint(_step)(0.0)),
    ],
)
def test_running_body_functions(monkeypatch, primitive, body, call):
    functions, bind = [], primitive.bind

    def watched_bind(*operands, **params):
        functions.extend(jits.running_body_functions())
        return bind(*operands, **params)

    # The search starts at the first frame that is not jaxloupe's, so this one must pass for such a frame.
    as_ours = types.FunctionType(
        watched_bind.__code__, {"__name__": "jaxloupe.test", "jits": jits}, closure=watched_bind.__closure__
    )
    monkeypatch.setitem(vars(primitive), "bind", as_ours)
    jax.make_jaxpr(call)()
    assert body in functions
    assert jits.running_body_functions() == []

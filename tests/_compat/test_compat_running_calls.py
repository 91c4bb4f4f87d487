"""The calls that are read from JAX's frames."""

import inspect
import types

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import primitives

from jaxloupe._compat import running_calls

X = jnp.ones(3)


def test_the_call_that_is_binding_a_jit(monkeypatch):
    calls, bind = [], primitives.jit_p.bind

    def fun(x):
        return x

    # Our own frames are passed over, so the spy poses as one of them.
    spy = eval(
        "lambda *a, **k: calls.append(running()) or bind(*a, **k)",
        {"__name__": "jaxloupe.spy", "calls": calls, "running": running_calls.running_jit_call, "bind": bind},
    )
    monkeypatch.setitem(vars(primitives.jit_p), "bind", spy)
    (eqn,) = jax.make_jaxpr(jax.jit(fun))(X).eqns
    (call,) = calls
    assert isinstance(call, running_calls.JitCall)
    assert (call.fun, len(call.trace().invars)) == (fun, len(eqn.invars))


def test_a_renamed_caller_is_announced(monkeypatch):
    maker = jax._src.pjit._cpp_pjit
    constants = [c.replace(co_name="renamed") if inspect.iscode(c) else c for c in maker.__code__.co_consts]
    monkeypatch.setattr(maker, "__code__", maker.__code__.replace(co_consts=tuple(constants)))
    with pytest.warns(UserWarning, match="not checked .* `cache_miss`"):
        assert running_calls.running_jit_call() is None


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
        functions.extend(running_calls.running_body_functions())
        return bind(*operands, **params)

    # The search starts at the first frame that is not jaxloupe's, so this one must pass for such a frame.
    as_ours = types.FunctionType(
        watched_bind.__code__,
        {"__name__": "jaxloupe.test", "running_calls": running_calls},
        closure=watched_bind.__closure__,
    )
    monkeypatch.setitem(vars(primitive), "bind", as_ours)
    jax.make_jaxpr(call)()
    assert body in functions
    assert running_calls.running_body_functions() == []

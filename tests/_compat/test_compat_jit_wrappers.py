"""From what a library passes to `jax.jit`, back to the user's call."""

import typing

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx

from jaxloupe._compat import cache_misses, jit_wrappers
from jaxloupe._compat.trace_events import Listener, Phase

X = np.ones(2, "float32")
WRAPPERS = {
    "jax.jit": jax.jit,
    "jax.pmap": jax.pmap,
    "eqx.filter_jit": eqx.filter_jit,
    "eqx.filter_pmap": eqx.filter_pmap,
    "nnx.jit": nnx.jit,
}


def at_last_compile(read, job):
    readings = []
    with Listener(lambda work: work.phase is Phase.COMPILE and readings.append(read(cache_misses.cache_miss(work)))):
        job()
    return readings[-1]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_call_is_as_it_was_written(wrapper):
    def fun(x, *, scale=1):
        return x["a"]

    def read(miss):
        return jit_wrappers.wrapper_of(miss), jit_wrappers.written_function(miss), jit_wrappers.written_call(miss)

    kwargs = {} if wrapper == "eqx.filter_pmap" else {"scale": X}  # It takes no keywords.
    name, written, call = at_last_compile(read, lambda: WRAPPERS[wrapper](fun)({"a": X}, **kwargs))
    assert (name, written) == (wrapper, fun)
    assert name in typing.get_args(jit_wrappers.Wrapper)
    assert call[:3] == jit_wrappers.WrittenCall(fun, ({"a": X},), kwargs)[:3]


def test_all_jits_of_a_pmap_share_their_calls():
    def fun(x, n):
        return x

    def read(miss):
        calls = [jit_wrappers.written_call(call) for call, _ in jit_wrappers.earlier_calls(miss)]
        return jit_wrappers.cache_owner(miss), sorted(call.args[1] for call in calls)

    mapped = jax.pmap(fun, static_broadcasted_argnums=1)
    mapped(X, 1)
    assert at_last_compile(read, lambda: mapped(X, 2)) == (fun, [1, 2])

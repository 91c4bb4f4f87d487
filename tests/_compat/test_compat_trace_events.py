"""Hearing that JAX traces, lowers and compiles."""

import jax
import pytest

from jaxloupe._compat import trace_events
from jaxloupe._compat.stacks import TRACING_FUNCTIONS
from jaxloupe._compat.trace_events import Listener, Phase, Work


def test_only_real_work_is_heard():
    def inner(x):
        return x

    def outer(x):
        return jax.jit(inner)(x)

    def hear(work: Work):
        assert work.start <= work.end
        assert (work.frame.f_code.co_name in TRACING_FUNCTIONS) == (work.phase is Phase.TRACE)
        assert __file__ in [frame.f_code.co_filename for frame in trace_events.callers(work)]
        heard.append((work.phase, work.traced, trace_events.is_nested(work), work.error))

    jitted, heard = jax.jit(outer), []
    with Listener(hear):
        jitted(1.0), jitted(2.0), jitted.trace(3.0), jax.jit(outer)(1.0)
    assert heard == [
        (Phase.TRACE, inner, True, None),
        (Phase.TRACE, outer, False, None),
        (Phase.LOWER, None, False, None),
        (Phase.COMPILE, None, False, None),
    ]


def test_work_that_fails_says_so():
    primitive, errors = jax.extend.core.Primitive("without_lowering"), []
    primitive.def_abstract_eval(lambda: jax.core.ShapedArray((), "float32"))
    with Listener(lambda work: errors.append(work.error)), pytest.raises(NotImplementedError):
        jax.jit(lambda: primitive.bind())()
    assert errors == [None, NotImplementedError]

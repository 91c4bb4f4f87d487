"""The refs that a Jaxpr writes to."""

import jax
import jax.numpy as jnp

from jaxloupe._compat import refs


def test_a_ref_that_is_only_read_is_not_written():
    read, written, added = (jax.new_ref(jnp.full(2, value)) for value in (1.0, 2.0, 3.0))

    def fun(x):
        written[...] = x + read[...]
        jax.lax.fori_loop(0, 2, lambda *_: jax.ref.addupdate(added, ..., x), None)

    constants = refs.written_constants(jax.make_jaxpr(fun)(jnp.ones(2)))
    assert [float(ref[0]) for ref in constants] == [2, 3]

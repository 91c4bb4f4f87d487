"""The hardware of a compiled program."""

import jax

from jaxloupe._compat import executables


def test_the_device_follows_a_committed_argument():
    device = jax.devices()[1]
    compiled = jax.jit(jax.lax.sin).lower(jax.device_put(1.0, device)).compile()
    assert executables.device_of(compiled) == device

"""The gallery's programs, pinned. After an intended change, run this with JAXLOUPE_UPDATE_PINS=1 on each JAX."""

from pathlib import Path

import jax
import programs
import pytest

import jaxloupe as jl


def ode():
    """Under a rule of our own, which stands for Diffrax's. Tracing those would take longer than all other pins."""
    solve, args = programs.ode()
    solve = jax.custom_jvp(solve)
    solve.defjvp(lambda _, tangents: (tangents[0][None],) * 2)
    return solve, args


SMALL = {
    "training": lambda: programs.training(depth=1, tokens=2),
    "likelihood": lambda: programs.likelihood(count=2),
    "ode": ode,
    "recurrence": lambda: programs.recurrence(length=3),
    "resnet": programs.resnet,
    "sharded": programs.sharded,
}
OTHER_PRIMITIVES_BEFORE_0_12 = {"training", "likelihood", "recurrence", "sharded"}


@pytest.mark.parametrize("name", SMALL)
def test_a_gallery_program_is_as_pinned(name):
    fun, args = SMALL[name]()
    is_older = jax.__version_info__ < (0, 12) and name in OTHER_PRIMITIVES_BEFORE_0_12
    file_name = f"{name}-jax0.10.pin" if is_older else f"{name}.pin"
    jl.assert_pinned(jl.trace(fun, *args), Path(__file__).parent / "pins" / file_name)

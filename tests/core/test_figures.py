"""The aggregator, against figures that are known by construction."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import line_with

import jaxloupe as jl
from jaxloupe.core.cells import cells_of
from jaxloupe.core.figures import cells_by
from jaxloupe.draw.whole import main_region


class Inner(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jnp.sin(self.weight * x)


class Outer(eqx.Module):
    inner: Inner

    def __call__(self, x):
        x = self.inner(x)
        return jnp.sin(x)


def counts(op, fun, by, **options):
    cells = cells_of(main_region(jl.trace(fun, Outer(Inner(jnp.float32(2))), 1.0).graph())).all
    rows = cells_by(by, [cell for cell in cells if cell.node.op == op], **options)
    return {name: len(members) for name, members in rows.items()}


@pytest.mark.parametrize(
    ("by", "exclusive", "inclusive"),
    [
        ("module", {"model": 1, "model.inner": 1}, {"model": 2, "model.inner": 1}),
        ("function", {"Outer.__call__": 1, "Inner.__call__": 1}, {"Outer.__call__": 2, "Inner.__call__": 1}),
        ("primitive", {"sin": 2}, {"sin": 2}),
    ],
)
def test_exclusive_and_inclusive_rows(by, exclusive, inclusive):
    assert counts("sin", lambda model, x: model(x), by) == exclusive
    assert inclusive.items() <= counts("sin", lambda model, x: model(x), by, inclusive=True).items()


def test_the_backward_pass_is_a_part_of_its_line():
    assert counts("mul", jax.grad(lambda model, x: model(x)), "line") == {
        line_with(Inner.__call__, "weight"): 3,
        line_with(Outer.__call__, "sin"): 1,
    }

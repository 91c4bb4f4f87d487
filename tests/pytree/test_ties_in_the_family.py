"""Every function of the family keeps the ties within a tree, and none loses a tie between members in silence."""

import equinox as eqx
import evermore as evm
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxloupe as jl


class Sample(nnx.Module):
    def __init__(self, value):
        self.norm = self.shape = evm.Parameter(jnp.full(2, value))
        self.modifier = self.again = self.norm.scale()
        self.twin = evm.Parameter(jnp.full(2, value))


FAMILY = {
    "cast": lambda models: jl.tree_cast(models[0], "bfloat16"),
    "cast to its own dtype": lambda models: jl.tree_cast(models, "float32")[1],
    "stack": jl.tree_stack,
    "stack with ignore": lambda models: jl.tree_stack(models, ignore="name"),
    "pad_stack": lambda models: jl.tree_pad_stack(models)[0],
    "unstack": lambda models: jl.tree_unstack(jl.tree_stack(models))[1],
    "take": lambda models: jl.tree_take(jl.tree_stack(models), [1]),
    "concatenate": lambda models: jl.tree_concatenate([jl.tree_stack(models)] * 2),
}


@pytest.mark.parametrize("name", FAMILY)
def test_ties_within_a_tree_stay(name):
    models = [Sample(1.0), Sample(2.0)]
    found = FAMILY[name](models)
    assert found.norm is found.shape
    assert found.modifier is found.again
    assert found.twin is not found.norm
    assert found.modifier.value is found.norm.get_value()
    assert all(found.norm is not model.norm for model in models)


def test_a_cast_keeps_ties_between_members():
    class Param(eqx.Module):
        value: object

    variable, module = evm.Parameter(1.0), Param(jnp.ones(2))
    a, b, modifier = jl.tree_cast([(variable, module), (variable, module), variable.scale()], "bfloat16")
    assert a[0] is b[0]
    assert a[1] is b[1]
    assert modifier.value is a[0].get_value()
    assert modifier.value.dtype == "bfloat16"


def test_a_cast_ties_no_numbers_and_shares_no_variable_with_its_input():
    count, pair = nnx.Variable(jnp.int32(0)), (0.5, 0.5)
    cast = jl.tree_cast([count, pair, eqx.Partial(max, pair)], "bfloat16")
    assert cast[0] is not count
    assert cast[1][0] is not cast[1][1]
    assert type(cast[2].args[0][0]) is float


def test_concatenating_warns_of_a_variable_that_two_trees_hold():
    variable = nnx.Param(jnp.ones(2))
    with pytest.warns(jl.UntiedWarning, match="tree_concatenate.*member 0 is also") as caught:
        jl.tree_concatenate([[variable], [variable]])
    assert caught[0].filename == __file__

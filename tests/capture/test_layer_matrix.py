"""Layers keep their names under every pair of transformations.

Each model has two layers of one class and shape, so that only their places tell them apart. The first computes a
sine and the second a tanh, which says by construction whose each operation is. Each ends in a product, which
its caller transposes.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import executed

import jaxloupe as jl

X = jnp.ones((16, 16))
MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("outer", "inner"))


class EquinoxLayer(eqx.Module):
    weight: jax.Array
    activation: object = eqx.field(static=True)

    def __call__(self, x):
        return self.activation(self.weight * x) @ x


class NnxLayer(nnx.Module):
    def __init__(self, weight, activation):
        self.weight, self.activation = nnx.Param(weight), activation

    def __call__(self, x):
        return self.activation(self.weight * x) @ x


class NnxPair(nnx.Module):
    def __init__(self):
        self.first, self.second = NnxLayer(X, jnp.sin), NnxLayer(X, jnp.tanh)

    def __call__(self, x):
        return self.second(self.first(x).T).T


class EquinoxPair(eqx.Module):
    first: EquinoxLayer
    second: EquinoxLayer

    def __call__(self, x):
        return self.second(self.first(x).T).T


class LinenLayer(linen.Module):
    activation: object

    @linen.compact
    def __call__(self, x):
        return self.activation(self.param("weight", lambda key: X) * x) @ x


class LinenPair(linen.Module):
    @linen.compact
    def __call__(self, x):
        return LinenLayer(jnp.tanh, name="second")(LinenLayer(jnp.sin, name="first")(x).T).T


def grad(f, transforms, axis):
    def run(model, x):
        value, grads = transforms.value_and_grad(lambda model, x: f(model, x).sum())(model, x)
        return value + sum(jax.tree.leaves(grads))

    return run


def scan(f, transforms, axis):
    if transforms is nnx:
        loop = nnx.scan(f, in_axes=(None, nnx.Carry), out_axes=nnx.Carry, length=2)
        return lambda model, x: loop(model, x)
    return lambda model, x: jax.lax.scan(lambda x, _: (f(model, x), None), x, length=2)[0]


def cond(f, transforms, axis):
    branch = nnx.cond if transforms is nnx else jax.lax.cond
    return lambda model, x: branch(x[0, 0] > 0, f, lambda model, x: x, model, x)


def vmap(f, transforms, axis):
    return lambda model, x: transforms.vmap(f, in_axes=(None, 0))(model, jnp.stack([x, -x])).sum(0)


def shard_map(f, transforms, axis):
    def run(model, x):
        mesh = MESH if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_abstract_mesh()
        specs = {"in_specs": (jax.P(), jax.P()), "out_specs": jax.P()}
        return transforms.shard_map(f, mesh=mesh, axis_names={axis}, **specs)(model, x)

    return run


TRANSFORMS = {
    "jit": lambda f, transforms, axis: transforms.jit(f),
    "grad": grad,
    "vmap": vmap,
    "scan": scan,
    "remat": lambda f, transforms, axis: transforms.remat(f),
    "cond": cond,
    "shard_map": shard_map,
}


def twins(framework):
    """The transformations to use, a model, how to call it, and its name."""
    if framework == "linen":
        return jax, LinenPair().init(jax.random.key(0), X), LinenPair().apply, "LinenPair"
    pair = NnxPair() if framework == "nnx" else EquinoxPair(EquinoxLayer(X, jnp.sin), EquinoxLayer(X, jnp.tanh))
    return nnx if framework == "nnx" else jax, pair, lambda model, x: model(x), "model"


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TRANSFORMS, repeat=2)))
@pytest.mark.parametrize("framework", ["equinox", "nnx", "linen"])
def test_each_operation_is_in_its_layer(framework, outer, inner):
    transforms, model, call, name = twins(framework)
    fun = TRANSFORMS[outer](TRANSFORMS[inner](call, transforms, "inner"), transforms, "outer")
    # With a decoy, a name cannot come from being the only argument of its kind.
    program = jl.trace(lambda decoy, model, x: fun(model, x), twins(framework)[1], model, X)
    for stage in ("jaxpr", "optimized"):
        found = {(node.op[:3], origin.module) for node, origin in executed(program, stage)}
        expected = {("sin", f"{name}.first"), ("tan", f"{name}.second")}
        assert {pair for pair in found if pair[0] in ("sin", "tan")} == expected, stage
        assert {module for op, module in found if op == "dot"} == {f"{name}.first", f"{name}.second"}, stage
        assert {module for op, module in found if op == "cos"} <= {f"{name}.first"}, stage
        assert {module for _, module in found} <= {None, name, f"{name}.first", f"{name}.second"}, stage


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_reducer_is_in_the_layer_of_its_reduction(transform):
    model = EquinoxPair(EquinoxLayer(X, jax.nn.softmax), EquinoxLayer(X, jnp.sort))
    fun = TRANSFORMS[transform](lambda model, x: model(x), jax, "outer")
    program = jl.trace(lambda decoy, model, x: fun(model, x), model, model, X)
    modules = {origin.module for _, origin in executed(program, "optimized")}
    assert modules - {None, "model"} == {"model.first", "model.second"}

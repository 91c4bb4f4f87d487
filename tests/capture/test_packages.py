"""A project that is installed is still the user's code."""

import functools
import importlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxloupe as jl

SOURCE = """\
import equinox as eqx, flax.linen as nn, jax, jax.numpy as jnp, numpy as np
TABLE = np.ones((3, 400), "float32")
def net(x, scale=2.0):
    y = x * scale
    return (y * x).sum()
def wasteful(x):
    for _ in range(40):
        x = jnp.sin(x) * 2
    return x @ TABLE
class Model(eqx.Module):
    def __call__(self, x):
        return net(x)
class Linen(nn.Module):
    def __call__(self, x):
        return net(x)
"""
X = jnp.ones(3)
LINES = {"models.py:4", "models.py:5"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    package = tmp_path_factory.mktemp("env") / "site-packages" / "project"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "models.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(package.parent)
        yield importlib.import_module("project.models")
    del sys.modules["project"], sys.modules["project.models"]


def lines(program):
    return {row.name for row in program.cost() if row.flops}


WRAPPINGS = {
    "function": lambda m: m.net,
    "jit of grad": lambda m: jax.jit(jax.value_and_grad(m.net)),
    "grad of partial of jit": lambda m: jax.value_and_grad(functools.partial(jax.jit(m.net), scale=3.0)),
    "filters": lambda m: eqx.filter_jit(eqx.filter_value_and_grad(eqx.filter_checkpoint(m.net))),
    "nnx": lambda m: nnx.jit(nnx.value_and_grad(m.net)),
    "model": lambda m: m.Model(),
    "grad of model": lambda m: jax.value_and_grad(m.Model()),
    "vmap of model": lambda m: eqx.filter_vmap(m.Model()),
    "linen": lambda m: functools.partial(m.Linen().apply, {}),
}


@pytest.mark.parametrize("kind", WRAPPINGS)
def test_the_traced_functions_package_is_the_users(models, kind):
    program = jl.trace(WRAPPINGS[kind](models), X)
    assert lines(program) == LINES
    assert program._stages.capture.origins.packages == {"project"}


def test_a_toolkit_is_not_the_users():
    mlp = eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0))
    for fun in (mlp, nnx.Linear(3, 3, rngs=nnx.Rngs(0)), optax.l2_loss, jax.jit(jnp.sin)):
        assert not jl.trace(fun, X)._stages.capture.origins.packages


@pytest.mark.parametrize("name", ["project", "project.models"])
def test_including_makes_a_new_program_without_tracing(models, name):
    entries = []
    program = jl.trace(lambda x: entries.append(1) or models.net(x), X)
    before = lines(program), program.text("optimized", source=True)
    included = program.including(name)
    assert lines(included) == lines(included.including("optax").for_platform("tpu")) == LINES
    assert "models.py:5" in included.text("optimized", source=True)
    assert (lines(program), program.text("optimized", source=True)) == before
    assert lines(program).isdisjoint(LINES)
    assert (included.fingerprint(), included.text()) == (program.fingerprint(), program.text())
    assert entries == [1]


def test_lint_sees_into_the_package(models):
    for program in jl.trace(models.wasteful, X), jl.trace(lambda x: models.wasteful(x), X).including("project"):
        loop, constant = program.lint(max_constant_bytes=1000)
        assert (loop.rule, loop.line) == ("unrolled-loop", "models.py:8")
        assert (constant.message.split()[0], constant.line) == ("TABLE", "models.py:9")


def test_a_saved_module_may_name_a_package_that_is_not_here(models, tmp_path):
    text = jax.jit(lambda x: models.net(x)).lower(X).compile().as_text()
    (tmp_path / "module.txt").write_text(text.replace("/project/", "/elsewhere/"))
    program = jl.load_hlo(tmp_path / "module.txt")
    assert lines(program.including("elsewhere").including("optax")) == LINES
    assert lines(program).isdisjoint(LINES)


@pytest.mark.parametrize(
    ("package", "error", "message"),
    [
        *((name, ValueError, "no package") for name in ("no_such_package", "optax.nothing", "", ".optax", "a-b.c")),
        *((name, ValueError, "never shown") for name in ("jax", "jax.numpy", "functools", "sys")),
        *((value, TypeError, "names of packages") for value in (optax, ["optax"], None)),
    ],
)
def test_bad_packages(package, error, message):
    with pytest.raises(error, match=message):
        jl.trace(jnp.sin, X).including(package)

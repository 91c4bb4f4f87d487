"""A private name that is gone costs only the features that need it."""

import sys
import types

import jax
import jax.numpy as jnp
import pytest
from support import python

import jaxloupe as jl
from jaxloupe._compat.private import guarded, private_module


def test_a_private_module_reads_and_writes_through(monkeypatch):
    monkeypatch.setitem(sys.modules, "hidden", types.SimpleNamespace(value=1))
    private_module("hidden").value += 1
    assert sys.modules["hidden"].value == 2


def test_a_name_may_go_or_change_after_its_first_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "hidden", module := types.ModuleType("hidden"))
    proxy = private_module("hidden")
    for module.value in (1, 2):
        assert proxy.value == module.value
    del module.value
    with pytest.raises(jl.JaxloupeError, match=r"hidden\.value"):
        _ = proxy.value


@pytest.mark.parametrize("module", ["jax._src.core", "jax._src.gone"])
def test_a_missing_name_gives_both_versions(module):
    with pytest.raises(jl.JaxloupeError, match=f"jaxloupe {jl.__version__} .* JAX {jax.__version__}.* {module}.gone"):
        _ = private_module(module).gone


def test_a_guard_takes_only_its_own_errors():
    with pytest.raises(jl.JaxloupeError, match=f"JAX {jax.__version__}.*_gone"):
        guarded(lambda array: array._gone)(object())
    with pytest.raises(TypeError):
        guarded(lambda value: jnp.sin(value))("text")


def test_stacking_outlives_a_name_that_tracing_needs():
    code = """
        import jax, jax.numpy as jnp, equinox
        import sys, types
        # JAX's own code keeps the module that it has imported.
        sys.modules["jax._src.source_info_util"] = types.ModuleType("source_info_util")
        import jaxloupe as jl
        print(jl.tree_stack([jnp.ones(2)] * 3).shape)
        try:
            jl.trace(jax.grad(jax.lax.sin), 1.0).text("hlo")
        except jl.JaxloupeError as error:
            print(error)
    """
    shape, message = python(code).splitlines()
    assert shape == "(3, 2)"
    assert f"jaxloupe {jl.__version__} does not work with JAX {jax.__version__}" in message

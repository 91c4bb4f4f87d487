"""Paths stay in their steps, whatever their keys hold."""

import jax.numpy as jnp
import pytest

import jaxloupe as jl
from jaxloupe.core.paths import key_of, parse_path
from jaxloupe.draw.whole import main_region

KEYS = ["a.b", "a[0]", "]", "0..3", "it's", 'a "b"', "'\"]['", "back\\", " ", ""]


@pytest.mark.parametrize("key", [*KEYS, 3, (1, "]")])
def test_a_printed_path_is_read_back(key):
    path = ("model", f"[{key!r}]", ".weight", "[2]")
    assert parse_path("".join(path)) == path


def test_an_attribute_and_a_key_are_the_same_step():
    assert key_of(".mlp") == key_of("['mlp']") != key_of("['.mlp']")


@pytest.mark.parametrize("stage", ["jaxpr", "hlo", "optimized"])
def test_inputs_and_outputs_have_their_paths(stage):
    program = jl.trace(lambda p: {key: jnp.sin(p[key][0]) for key in p}, {key: [jnp.ones(2)] for key in KEYS})
    nodes = main_region(program.graph(stage)).nodes
    assert {node.path for node in nodes if node.kind == "input"} == {("p", f"[{key!r}]", "[0]") for key in KEYS}
    assert {node.path for node in nodes if node.kind == "output"} == {("result", f"[{key!r}]") for key in KEYS}

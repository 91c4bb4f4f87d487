"""The summary, the pictures, memory and the explorer agree on the layers, whatever their keys hold."""

import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from stacks import FRAMEWORKS, X, loss_of, network
from support import shown

import jaxloupe as jl
from jaxloupe.core.cells import cells_of
from jaxloupe.core.layers.tree import layers_of
from jaxloupe.draw.whole import main_region

KEYS = ["a", "a.weight", "a']['b", "0..3", "0..4", "[0]", 'it\'s "so"']


class Scale(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jnp.sin(x * self.weight.sum())


def apply_all(layers, x):
    for layer in jax.tree.leaves(layers, is_leaf=lambda node: isinstance(node, Scale)):
        x = layer(x)
    return x


def tree_of(program, stage="jaxpr"):
    return layers_of(cells_of(main_region(program.graph(stage))))


@pytest.fixture(scope="module")
def program():
    """Layer `i` of `KEYS` has `10 + i` parameters."""
    return jl.trace(apply_all, {key: Scale(jnp.ones(10 + i)) for i, key in enumerate(KEYS)}, X)


@pytest.mark.parametrize("stage", ["jaxpr", "hlo", "optimized"])
def test_each_parameter_belongs_to_its_layer(program, stage):
    owned = {layer.path: [p.size for p in layer.parameters] for layer in tree_of(program, stage).root.children.values()}
    assert owned == {("layers", f"[{key!r}]"): [10 + i] for i, key in enumerate(KEYS)}


def test_the_summary_and_the_picture_name_and_count_alike(program):
    rows = {row.name: row.parameters for row in program.summary()[1:]}
    assert rows == {f"layers[{key!r}]": 10 + i for i, key in enumerate(KEYS)}
    for name, count in rows.items():
        counts = re.findall(r"(\d+) parameters", "\n".join(shown(program.draw(focus=name).source)))
        assert set(counts) == {str(count)}


def test_memory_keeps_each_key_whole(program):
    names = {row.name.removeprefix("(arguments) ").removesuffix(".weight") for row in program.memory(detail=True)}
    assert len(names & {f"layers[{key!r}]" for key in KEYS}) == 5
    assert "layers (2 more)" in names


def test_the_explorer_leads_from_each_operation_to_the_row_of_its_layer(tmp_path):
    layers = {"0..3": [Scale(jnp.ones(2)) for _ in range(3)], "1": Scale(jnp.ones(3)), "1,2": Scale(jnp.ones(3))}
    program = jl.trace(apply_all, layers, X)
    page = program.draw().save(tmp_path / "page.html").read_text("utf-8")
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    cells = cells_of(main_region(program.graph())).all
    rows = {
        cell.origin.module: data["outline"]["rows"][data["rowOfCell"][cell.index]][1] for cell in cells if cell.count
    }
    folded = {f"layers['0..3'][{i}]": "layers['0..3'][0..2] ×3" for i in range(3)}
    assert rows == folded | {name: name for name in ("layers['1']", "layers['1,2']")}


@pytest.mark.parametrize("layout", ["unrolled", "scan"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_stage_has_the_summarys_parameters(framework, layout):
    model, call, _ = network(framework, layout)
    program = jl.trace(jax.grad(loss_of(call)), model, X)
    for stage in ("jaxpr", "hlo"):
        tree = tree_of(program, stage)
        assert sum(parameter.size for parameter in tree.parameters) == program.summary()[0].parameters == 208
        assert all(parameter.argument for parameter in tree.parameters)


def test_a_function_and_a_layer_of_one_name_have_a_row_each():
    def scale(x):
        return jnp.exp(x)

    outside = scale
    table = jl.trace(lambda scale, x: outside(scale(x)), Scale(jnp.ones(2)), X).summary()
    assert [(row.name, row.kind) for row in table[1:]] == [("scale", "Scale"), ("scale", "")]


@pytest.mark.parametrize("stage", ["jaxpr", "hlo"])
def test_a_layer_among_starred_arguments_has_its_parameters(stage):
    (layer,) = tree_of(jl.trace(lambda *args: args[0](args[1]), Scale(jnp.ones(7)), X), stage).root.children.values()
    assert [parameter.size for parameter in layer.parameters] == [7]


def test_a_computed_copy_of_a_starred_argument_is_the_same_layer():
    def both(*args):
        return args[0](X) + jax.tree.map(jnp.tanh, args[0])(X)

    assert [(row.name, row.parameters) for row in jl.trace(both, Scale(jnp.ones(7))).summary() if row.kind] == [
        ("args[0]", 7)
    ]

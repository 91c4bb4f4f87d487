import random

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from jaxloupe.core.order import post_order, strong_components, topological_order


def random_graph(seed, is_acyclic):
    rng = random.Random(seed)
    nodes = rng.sample(range(30), 30)
    return {node: {n for n in range(node if is_acyclic else 30) if rng.random() < 0.06} for node in nodes}


@pytest.mark.parametrize("seed", range(5))
def test_each_node_comes_once_and_after_what_it_uses(seed):
    used = random_graph(seed, is_acyclic=True)
    for order in (list(post_order(used, used.get)), topological_order(used)):
        assert sorted(order) == sorted(used)
        assert all(order.index(other) < order.index(node) for node in used for other in used[node])


@pytest.mark.parametrize("seed", range(5))
def test_cycles_are_those_that_scipy_finds(seed):
    used = random_graph(seed, is_acyclic=False)
    matrix = np.array([[other in used[node] for other in range(30)] for node in range(30)])
    count, labels = connected_components(matrix, connection="strong")
    expected = [np.flatnonzero(labels == label).tolist() for label in range(count)]
    assert sorted(map(sorted, strong_components(used))) == sorted(expected)
    assert sorted(topological_order(used)) == sorted(used)


def test_a_walk_is_deeper_than_python_can_recurse():
    assert list(post_order([50_000], lambda node: [node - 1] * (node > 0))) == list(range(50_001))


def test_a_walk_meets_each_key_once():
    assert list(post_order(["a", "B", "A"], lambda node: ["b"], key=str.lower)) == ["b", "a"]

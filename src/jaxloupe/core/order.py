"""Orders and cycles of a directed graph, given as the nodes that each node uses."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def post_order(
    starts: Iterable[T], used: Callable[[T], Iterable[T]], key: Callable[[T], Hashable] = lambda node: node
) -> Iterator[T]:
    """Yields every node that the starts lead to, once for each key, and after the nodes that it uses.

    It keeps a stack of its own, so no graph is too deep for it.
    """
    seen: set[Hashable] = set()
    path: list[T] = []
    pending = [iter(starts)]  # The starts, and then the unvisited operands of each node on the path.
    while pending:
        for node in pending[-1]:
            node_key = key(node)
            if node_key not in seen:
                seen.add(node_key)
                path.append(node)
                pending.append(iter(used(node)))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()


def users_in(used: Mapping[T, Collection[T]]) -> dict[T, list[T]]:
    """Returns the graph with its edges reversed."""
    users: dict[T, list[T]] = {node: [] for node in used}
    for node, operands in used.items():
        for operand in operands:
            users[operand].append(node)
    return users


def topological_order(used: Mapping[T, Collection[T]]) -> list[T]:
    """Returns the nodes in topological order. The mapping's own order settles ties, and breaks cycles."""
    nodes, users = list(used), users_in(used)
    positions = {node: position for position, node in enumerate(nodes)}
    missing_operands = {node: len(operands) for node, operands in used.items()}
    ready = [positions[node] for node in nodes if not missing_operands[node]]
    cycle_breakers = iter(nodes)
    order = []
    while missing_operands:
        if ready:
            node = nodes[heapq.heappop(ready)]
        else:
            node = next(candidate for candidate in cycle_breakers if candidate in missing_operands)
        del missing_operands[node]
        order.append(node)
        for user in users[node]:
            if user in missing_operands:
                missing_operands[user] -= 1
                if not missing_operands[user]:
                    heapq.heappush(ready, positions[user])
    return order


def reached(starts: Iterable[T], *neighbours: Mapping[T, Collection[T]]) -> list[list[T]]:
    """Returns, for each start that no earlier one reaches, the nodes that it is the first to reach."""
    seen: set[T] = set()
    groups = []
    for start in starts:
        if start in seen:
            continue
        seen.add(start)
        group = [start]
        for node in group:  # A breadth-first search: the list grows as we go.
            for mapping in neighbours:
                for neighbour in mapping[node]:
                    if neighbour not in seen:
                        seen.add(neighbour)
                        group.append(neighbour)
        groups.append(group)
    return groups


def strong_components(used: Mapping[T, Collection[T]]) -> list[list[T]]:
    """Returns the strongly connected components, by Kosaraju's algorithm."""
    finished = list(post_order(used, used.__getitem__))
    return reached(reversed(finished), users_in(used))

"""Orders and cycles of a directed graph, given as the nodes that each node uses."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def post_order(
    starts: Iterable[T], used: Callable[[T], Iterable[T]], key: Callable[[T], Hashable] = lambda node: node
) -> Iterator[T]:
    """All that the starts lead to, once for each key, and after what it uses. No depth is too great."""
    seen, path, pending = set[Hashable](), list[T](), [iter(starts)]
    while pending:
        for node in pending[-1]:
            if (own := key(node)) not in seen:
                seen.add(own)
                path.append(node)
                pending.append(iter(used(node)))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()


def users_in(used: Mapping[T, Collection[T]]) -> dict[T, list[T]]:
    users: dict[T, list[T]] = {node: [] for node in used}
    for node, others in used.items():
        for other in others:
            users[other].append(node)
    return users


def in_order(used: Mapping[T, Collection[T]]) -> list[T]:
    """Each node after those that it uses. The mapping's own order settles ties, and breaks cycles."""
    nodes, users = list(used), users_in(used)
    places = {node: place for place, node in enumerate(nodes)}
    waiting = {node: len(others) for node, others in used.items()}
    ready, left, found = [places[node] for node in nodes if not waiting[node]], iter(nodes), []
    while waiting:
        node = nodes[heapq.heappop(ready)] if ready else next(node for node in left if node in waiting)
        del waiting[node]
        found.append(node)
        for user in users[node]:
            if user in waiting:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, places[user])
    return found


def reached(starts: Iterable[T], *neighbours: Mapping[T, Collection[T]]) -> list[list[T]]:
    """For each start in turn, the nodes that it is the first to reach."""
    seen, groups = set[T](), []
    for start in starts:
        if start not in seen:
            seen.add(start)
            group = [start]
            for node in group:
                for other in (other for mapping in neighbours for other in mapping[node] if other not in seen):
                    seen.add(other)
                    group.append(other)
            groups.append(group)
    return groups


def strong_components(used: Mapping[T, Collection[T]]) -> list[list[T]]:
    """The largest sets of nodes that all reach each other, by Kosaraju's algorithm."""
    return reached([*post_order(used, used.__getitem__)][::-1], users_in(used))

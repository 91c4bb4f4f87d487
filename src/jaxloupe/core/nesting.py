"""How deep bodies may lie inside bodies, and room on Python's stack to go that deep."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from jaxloupe.core.graph import Region, regions
from jaxloupe.errors import NestingError

MAX_DEPTH = 200

# JAX takes 20 frames to lower each level of scan.
_RECURSION_LIMIT = 25 * MAX_DEPTH
_lock = threading.Lock()
_limits_to_restore: list[int] = []


def check_depth(main: Region) -> None:
    """Raises a `NestingError` if bodies lie more than `MAX_DEPTH` deep."""
    depths: dict[Region, int] = {}
    for region in reversed(regions(main)):
        callees = (body.region for node in region.nodes for body in node.bodies)
        depths[region] = max((depths[callee] + 1 for callee in callees), default=0)
    if depths[main] > MAX_DEPTH:
        raise NestingError(
            f"{main.name} nests calls, loops and branches {depths[main]:,} deep, and the limit is {MAX_DEPTH}."
            " `text()` can still list it."
        )


@contextlib.contextmanager
def refusing_overflow() -> Iterator[None]:
    """Turns a `RecursionError` into a `NestingError` that says what to do."""
    try:
        yield
    except NestingError:
        raise
    except RecursionError as error:
        raise NestingError(
            f"The function nests its calls too deep for Python's recursion limit of {sys.getrecursionlimit():,}."
            " If its recursion does end, raise that with `sys.setrecursionlimit`."
        ) from error


@contextlib.contextmanager
def room_to_nest() -> Iterator[None]:
    """Increases Python's recursion limit. All threads share it, so it stays until the last of them has left."""
    with _lock:
        _limits_to_restore.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_limits_to_restore[-1], _RECURSION_LIMIT))
    try:
        with refusing_overflow():
            yield
    finally:
        with _lock:
            sys.setrecursionlimit(_limits_to_restore.pop())

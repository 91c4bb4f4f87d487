"""A status line for work that turns out to be slow. It is for people, so pipes and doctests get none."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

PATIENCE = 2.0
"""The seconds before the line appears."""

_Show = Callable[[str], None]


@contextlib.contextmanager
def status(activity: str) -> Iterator[None]:
    """Shows the activity and its running time while the block lasts, and then erases them."""
    show = _notebook_writer() or _terminal_writer()
    if show is None:
        yield
        return
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        if finished.wait(PATIENCE):
            return
        while not finished.is_set():
            show(f"jaxloupe: {activity} ({time.monotonic() - start:.0f} s)")
            finished.wait(1)
        show("")

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


def _terminal_writer() -> _Show | None:
    stream = sys.stderr
    try:
        if not (sys.stdout.isatty() and stream.isatty()):
            return None
    except (AttributeError, ValueError):  # No stream, or a closed one.
        return None
    width = 0

    def show(text: str) -> None:
        nonlocal width
        stream.write(f"\r{text.ljust(width)}\r")
        stream.flush()
        width = len(text)

    return show


def _notebook_writer() -> _Show | None:
    if not type(sys.stdout).__module__.startswith("ipykernel"):
        return None
    handle = sys.modules["IPython.display"].DisplayHandle()
    is_shown = False

    def show(text: str) -> None:
        nonlocal is_shown
        bundle = {"text/plain": text} if text else {}
        if is_shown:
            handle.update(bundle, raw=True)
        else:
            handle.display(bundle, raw=True)
        is_shown = True

    return show

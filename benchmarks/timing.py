"""What the benchmarks share: a clock, and a table of ratios against their targets."""

import gc
import platform
import time

import jax


def seconds(job, *args):
    jax.block_until_ready(args)
    gc.collect()
    start = time.perf_counter()
    jax.block_until_ready(job(*args))
    return time.perf_counter() - start


def cold_seconds(job, *args):
    jax.clear_caches()
    return seconds(job, *args)


class Report:
    """Prints a Markdown table as the rows come in."""

    def __init__(self, *columns):
        print(f"JAX {jax.__version__}, Python {platform.python_version()}, {jax.default_backend()}\n")
        self.missed = []
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells, met=True):
        print(f"| {' | '.join(cells)} |", flush=True)
        if not met:
            self.missed.append(cells[0])

    def exit_status(self):
        print(f"\nMissed: {'; '.join(self.missed)}\n" if self.missed else "\nAll targets met.\n")
        return int(bool(self.missed))

"""Graphs and pictures, as multiples of the time JAX takes to trace and lower. Exits with 1 on a miss."""

import sys
import tempfile
import tracemalloc
from pathlib import Path

import equinox as eqx
import jax
import programs
from timing import Report, cold_seconds, seconds

import jaxloupe as jl

ROUNDS = 3


def against_lowering(report, case, fun, args, jobs):
    def floor():
        eqx.filter_jit(fun).lower(*args).lowered.compiler_ir("hlo")

    rounds = [[cold_seconds(job) for job in (floor, *(job for job, _ in jobs.values()))] for _ in range(ROUNDS)]
    lowering, *ours = map(min, zip(*rounds, strict=True))
    for (name, (_, target)), time in zip(jobs.items(), ours, strict=True):
        ratio = time / lowering
        report.row(f"{case}: {name}", f"{time:.2f} s", f"{ratio:.1f}× lowering", f"{target}×", met=ratio <= target)


def chain_cost(length):
    """Seconds and peak bytes for each equation, from a traced chain to its DOT text."""

    def chain(x):
        for _ in range(length):
            x = jax.lax.sin(x)
        return x

    timed, measured = jl.trace(chain, 1.0), jl.trace(chain, 1.0)
    time = seconds(lambda: timed.graph().to_dot())
    tracemalloc.start()
    measured.graph().to_dot()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return time / length, peak / length


def pictures(report, case, fun, args, folder):
    jobs = {
        "dump_hlo_graph": (lambda: jl.dump_hlo_graph(fun, *args), 2),
        "SVG": (lambda: jl.show(fun, *args).save(folder / "picture.svg"), 3),
        "explorer": (lambda: jl.show(fun, *args).save(folder / "picture.html"), 6),
    }
    against_lowering(report, case, fun, args, jobs)
    megabytes = (folder / "picture.html").stat().st_size / 1e6
    report.row(f"{case}: explorer's file", "", f"{megabytes:.2f} MB", "3 MB", met=megabytes < 3)


def main():
    report = Report("Case", "Time", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as folder:
        pictures(report, "12 layers", *programs.training(12), Path(folder))
        pictures(report, "120 layers", *programs.training(120), Path(folder))
        pictures(report, "100 modifiers", *programs.likelihood(), Path(folder))

    short, long = chain_cost(10_000), chain_cost(100_000)
    growth = [b / a for a, b in zip(short, long, strict=True)]
    cell = f"an equation takes {growth[0]:.1f}× the time and {growth[1]:.1f}× the memory that it does at 10,000"
    report.row("100,000-equation chain to DOT", f"{long[0] * 1e5:.2f} s", cell, "linear", met=max(growth) < 2)
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())

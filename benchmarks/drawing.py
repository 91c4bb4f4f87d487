"""Graphs and pictures, as multiples of the time JAX takes to trace and lower. Exits with 1 on a miss."""

import sys
import tracemalloc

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


def main():
    report = Report("Case", "Time", "Ratio", "Target")
    for case in ("training", "likelihood"):
        fun, args = programs.ALL[case]()
        jobs = {"dump_hlo_graph": (lambda fun=fun, args=args: jl.dump_hlo_graph(fun, *args), 2)}
        against_lowering(report, case, fun, args, jobs)

    short, long = chain_cost(10_000), chain_cost(100_000)
    growth = [b / a for a, b in zip(short, long, strict=True)]
    cell = f"an equation takes {growth[0]:.1f}× the time and {growth[1]:.1f}× the memory that it does at 10,000"
    report.row("100,000-equation chain to DOT", f"{long[0] * 1e5:.2f} s", cell, "linear", met=max(growth) < 2)
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())

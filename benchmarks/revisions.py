"""This checkout's processor time as a multiple of a git revision's. Exits with 1 if a case is slower. Linux only.

    python benchmarks/revisions.py e9b29d2 [parts of the names of cases]

The two run each case at the same moment on one core, so whatever else slows the machine slows both alike.
"""

import functools
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
ROUNDS, FEWEST_ROUNDS, SECONDS_A_CASE = 15, 3, 10
NOISE = 0.05


def processor_seconds():
    """With Graphviz, which is a child."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def serve(source, connection, ready, core):
    os.sched_setaffinity(0, {core})
    sys.path.insert(0, str(source))
    import jax
    import revision_cases

    assert Path(revision_cases.jl.__file__).is_relative_to(source)
    connection.send(list(revision_cases.CASES))
    for name in iter(connection.recv, None):
        job = revision_cases.CASES[name]()
        gc.collect()
        ready.wait()
        start = processor_seconds()
        result = jax.block_until_ready(job())
        connection.send(processor_seconds() - start)
        del job, result


def rounds_of(name, connections):
    def both():
        for connection in connections:
            connection.send(name)
        return [connection.recv() for connection in connections]

    rounds = [both()]  # The first pays for imports, and is left out.
    while len(rounds) <= FEWEST_ROUNDS or (len(rounds) <= ROUNDS and sum(map(sum, rounds)) < SECONDS_A_CASE):
        rounds.append(both())
    return rounds[1:]


def main(revision, *wanted):
    from timing import Report

    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(subprocess.run, check=True, stdout=subprocess.PIPE)
        run(["tar", "-x", "-C", folder], input=run(["git", "archive", revision, "src"], cwd=ROOT).stdout)
        context, connections = multiprocessing.get_context("spawn"), []
        ready, core = context.Barrier(2), max(os.sched_getaffinity(0))
        for root in (Path(folder), ROOT):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(root.resolve() / "src", theirs, ready, core), daemon=True).start()
            theirs.close()
            connections.append(ours)
        names, _ = (connection.recv() for connection in connections)
        report = Report("Case", revision, "Now", "Multiple")
        for name in names:
            if not wanted or any(part in name for part in wanted):
                rounds = rounds_of(name, connections)
                ratio = median(now / then for then, now in rounds)
                times = [f"{median(times) * 1000:,.0f} ms" for times in zip(*rounds, strict=True)]
                report.row(name, *times, f"{ratio:.2f}", met=ratio <= 1 + NOISE)
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

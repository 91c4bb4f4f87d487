"""This checkout's time as a multiple of a git revision's. Exits with 1 if a case is slower. Linux only.

    python benchmarks/revisions.py e9b29d2 [parts of the names of cases]

The two run each case at the same moment on one core, so whatever else slows the machine slows both alike, and their
processor times are compared. An explorer keeps two cores busy, so there they take turns, and the best time counts.
"""

import functools
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
ROUNDS, FEWEST_ROUNDS, SECONDS_A_CASE = 31, 3, 20
NOISE = 0.05


def processor_seconds():
    """With Graphviz, which is a child."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def serve(source, connection, ready):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    sys.path.insert(0, str(source))
    import jax
    import revision_cases

    assert Path(revision_cases.jl.__file__).is_relative_to(source)
    connection.send(list(revision_cases.CASES))
    for name, by_turns in iter(connection.recv, None):
        os.sched_setaffinity(0, cores if by_turns else {max(cores)})
        job, clock = revision_cases.CASES[name](), time.perf_counter if by_turns else processor_seconds
        gc.collect()
        if not by_turns:
            ready.wait()
        start = clock()
        result = jax.block_until_ready(job())
        connection.send(clock() - start)
        del job, result


def is_by_turns(name):
    return name.endswith("explorer")


def rounds_of(name, connections):
    by_turns = is_by_turns(name)

    def both():
        times = []
        for group in [[one] for one in connections] if by_turns else [connections]:
            for connection in group:
                connection.send((name, by_turns))
            times += [connection.recv() for connection in group]
        return times

    rounds = [both()]  # The first pays for imports, and is left out.
    end = time.monotonic() + SECONDS_A_CASE * (6 if by_turns else 1)  # The clock is the noisier measure.
    while len(rounds) <= FEWEST_ROUNDS or (len(rounds) <= ROUNDS and time.monotonic() < end):
        rounds.append(both())
    return rounds[1:]


def main(revision, *wanted):
    from timing import Report

    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(subprocess.run, check=True, stdout=subprocess.PIPE)
        run(["tar", "-x", "-C", folder], input=run(["git", "archive", revision, "src"], cwd=ROOT).stdout)
        context, connections = multiprocessing.get_context("spawn"), []
        ready = context.Barrier(2)
        for root in (Path(folder), ROOT):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(root.resolve() / "src", theirs, ready), daemon=True).start()
            theirs.close()
            connections.append(ours)
        names, _ = (connection.recv() for connection in connections)
        report = Report("Case", revision, "Now", "Multiple")
        for name in names:
            if not wanted or any(part in name for part in wanted):
                rounds = rounds_of(name, connections)
                summarize = min if is_by_turns(name) else median
                times = [summarize(version_times) for version_times in zip(*rounds, strict=True)]
                ratio = times[1] / times[0] if is_by_turns(name) else median(now / then for then, now in rounds)
                cells = [f"{seconds * 1000:,.0f} ms" for seconds in times]
                report.row(name, *cells, f"{ratio:.2f}", met=ratio <= 1 + NOISE)
        for connection in connections:
            connection.send(None)
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

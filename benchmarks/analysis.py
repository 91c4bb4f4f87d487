"""The analyses as multiples of the trace, and `memory` against XLA's total. Exits with 1 on a miss."""

import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import programs
from timing import Report, seconds

import jaxloupe as jl

ROUNDS = 3


def chain(length):
    def iterate(x):
        for _ in range(length // 2):
            x = jnp.sin(x) * 2
        return x

    return iterate, (jnp.ones(4),)


def against_trace(fun, args, question):
    """The best times of a cold trace, and of the first question put to it."""
    rounds = []
    for _ in range(ROUNDS):
        jax.clear_caches()
        traced = []
        tracing = seconds(lambda traced=traced: traced.append(jl.trace(fun, *args)))
        rounds.append((tracing, seconds(question, traced[0])))
    return map(min, zip(*rounds, strict=True))


def speed():
    report = Report("Program", "Trace", "`cost`", "`lint`", "Target")
    cases = {name: build() for name, build in programs.ALL.items()}
    cases |= {f"{length:,} equations": chain(length) for length in (10_000, 100_000)}
    for name, (fun, args) in cases.items():
        times = [list(against_trace(fun, args, question)) for question in (jl.Program.cost, jl.Program.lint)]
        cells = [f"{ours:.2f} s, {ours / tracing:.2f}×" for tracing, ours in times]
        met = all(ours <= 1.5 * tracing for tracing, ours in times)
        report.row(name, f"{times[0][0]:.2f} s", *cells, "1.5×", met=met)
    return report.exit_status()


def edited_chain(length, edits):
    """With `"none"`, with `"ten"` insertions, or with `"all"` its constants changed."""
    extra = range(7, length // 2, length // 20) if edits == "ten" else ()
    shift = 0.5 if edits == "all" else 2

    def iterate(x):
        for i in range(length // 2):
            x = jnp.sin(x) * (i + shift)
            x = x + 1 if i in extra else x
        return x

    return iterate, (jnp.ones(4),)


def comparing():
    def traced(length, edits="none"):
        fun, args = edited_chain(length, edits)
        return jl.trace(fun, *args)

    report, costs = Report("Equations", "Trace", "`fingerprint`", "`diff`, 10 edits", "`diff`, all edited"), []
    for length in (10_000, 100_000):
        made = []
        tracing = seconds(lambda made=made, length=length: made.append(traced(length)))
        few, many = traced(length, "ten"), traced(length, "all")
        times = [seconds(made[0].fingerprint), seconds(made[0].diff, few), seconds(made[0].diff, many)]
        assert (len(made[0].diff(few)), len(made[0].diff(many))) == (10, length // 2)
        costs.append(sum(times) / length)
        cells = [f"{time:.1f} s, {time / tracing:.1f}×" for time in times]
        report.row(f"{length:,}", f"{tracing:.1f} s", *cells, met=costs[-1] < 2 * costs[0])
    return report.exit_status()


def allocated(jitted, args):
    found = jitted.lower(*args).compile().compiled.memory_analysis()
    return (
        found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes - found.alias_size_in_bytes
    )


def memory_programs():
    for name, options, donate in [
        ("32 tokens", {}, "none"),
        ("32 tokens, remat", {"remat": True}, "none"),
        ("32 tokens, donated", {}, "all"),
        ("512 tokens", {"tokens": 512}, "none"),
        ("512 tokens, remat", {"tokens": 512, "remat": True}, "none"),
    ]:
        fun, args = programs.training(**options)
        yield f"Train step, {name}", eqx.filter_jit(fun, donate=donate), args

    def attend(x, w):
        return jnp.tanh(jax.nn.softmax(x @ x.T) @ x @ w), None

    def relax(field):
        warmed = jnp.tanh(field)
        return warmed - jax.lax.fori_loop(0, 5, lambda i, total: total + warmed[7 * i], 0.0)

    scanned = jax.grad(lambda ws, x: jax.lax.scan(attend, x, ws)[0].sum())
    yield "Gradient of 12 scanned layers", eqx.filter_jit(scanned), (jnp.ones((12, 64, 64)), jnp.ones((2048, 64)))
    yield "`linalg.solve`", eqx.filter_jit(jnp.linalg.solve), (jnp.eye(512), jnp.eye(512))
    yield "A small loop, donated", eqx.filter_jit(relax, donate="all"), (jnp.ones(1_000_000),)


def memory():
    warnings.filterwarnings("ignore", "Some donated buffers")  # The tokens have no output to go to.
    report = Report("Program", "XLA allocates", "`memory`", "Error", "Target")
    for name, jitted, args in memory_programs():
        theirs, ours = allocated(jitted, args), sum(row.bytes for row in jl.trace(jitted, *args).memory())
        error = ours / theirs - 1
        report.row(
            name, f"{theirs / 1e6:.1f} MB", f"{ours / 1e6:.1f} MB", f"{error:+.2%}", "0.1%", met=-0.001 <= error <= 0
        )
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(max(globals()[name]() for name in sys.argv[1:] or ["speed", "memory", "comparing"]))

"""Stacking, against `jax.tree.map(jnp.stack)` and evermore in one run. Exits with 1 if a target is missed."""

import resource
import subprocess
import sys
from functools import partial
from statistics import median

import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np
import programs
from timing import Report, cold_seconds, seconds

import jaxloupe as jl

REPEATS = 25


def idiom(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def indexing(stacked):
    return [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(1000)]


def trees_of(count, leaves, shape):
    """Each call gives new arrays, since JAX remembers an array's copy on the host."""
    return lambda: jax.device_put([[np.full(shape, i, np.float32) for _ in range(leaves)] for i in range(count)])


def first_and_repeat(funs, make):
    """Calls take turns, so that a busy spell on the machine slows all alike."""
    first = [min(times) for times in zip(*([cold_seconds(fun, make()) for fun in funs] for _ in range(3)), strict=True)]
    rounds = [[seconds(fun, make()) for fun in funs] for _ in range(REPEATS + 1)]
    return first, [median(times) for times in zip(*rounds[1:], strict=True)]


def effect(nominal, modifier):
    found = modifier.offset_and_scale(nominal)
    return found.offset, found.scale


def total(nominal, offsets, scales):
    return jnp.sum(scales.prod(0) * (nominal + offsets.sum(0)))


def grouped_gradient(nominal):
    gradient = jax.jit(jax.grad(lambda groups: total(nominal, *groups.map(partial(effect, nominal)))))
    return lambda modifiers: gradient(jl.tree_group(modifiers))


def first_gradients():
    modifiers, nominal = programs.mixed_modifiers(400)

    def stacked_inside(stack):
        def fun(modifiers):
            kinds = [jax.vmap(partial(effect, nominal))(stack(modifiers[start::2])) for start in (0, 1)]
            return total(nominal, *map(jnp.concatenate, zip(*kinds, strict=True)))

        return jax.jit(jax.grad(fun))

    jobs = grouped_gradient(nominal), stacked_inside(idiom), stacked_inside(evm.util.tree_stack)
    return [cold_seconds(job, modifiers) for job in jobs]


def print_extra_memory():
    """Growth of the peak, as a multiple of the result. It runs in a process of its own, whose peak is fresh."""
    trees = jax.block_until_ready([[jnp.full((512, 512), i, "float32") for _ in range(4)] for i in range(32)])
    jl.tree_stack([[jnp.zeros((128, 256))]] * 32)  # Loads the compiler.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = jax.block_until_ready(jl.tree_stack(trees))
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024)
    print(growth / sum(leaf.nbytes for leaf in result))


def main():
    # First, because a child starts out with its parent's peak.
    memory = float(subprocess.check_output([sys.executable, __file__, "--memory"]))
    report = Report("Case", "jaxloupe", "Against the idiom", "Against evermore", "Target")

    def row(case, times, target):
        ours, *peers = times
        ratios = [f"{peer / ours:.1f}×" for peer in peers] + [""] * (2 - len(peers))
        report.row(
            case,
            f"{ours * 1000:,.0f} ms",
            *ratios,
            f"{target}×" if target else "",
            met=peers[0] / ours >= target,
        )

    stackers = jl.tree_stack, idiom, evm.util.tree_stack
    idiom([jnp.zeros(1)] * 2)  # Starts the backend and the compiler.
    for case, funs, make, targets in [
        ("1,000 trees of 3 small leaves", stackers, trees_of(1000, 3, 8), (100, 2)),
        ("8 models of 100 leaves", stackers, trees_of(8, 100, (64, 64)), (5, 3)),
        ("32 trees of 4 MB", stackers, trees_of(32, 4, (512, 512)), (0, 0.8)),
        ("Unstack 1,000 rows", (jl.tree_unstack, indexing), lambda: trees_of(1, 3, (1000, 8))()[0], (2, 2)),
    ]:
        for call, times, target in zip(("first", "repeat"), first_and_repeat(funs, make), targets, strict=True):
            row(f"{case}, {call} call", times, target)
    row("400 modifiers, first gradient", first_gradients(), 10)
    report.row(
        "32 trees of 4 MB, peak extra memory",
        f"{memory:.2f} × result",
        "",
        "",
        "1.2 × result",
        met=memory <= 1.2,
    )

    def per_tree(count):
        return min(seconds(jl.tree_stack, trees_of(count, 3, 8)()) for _ in range(2)) / count

    base = per_tree(1000)
    for count in (10_000, 100_000):
        each = per_tree(count)
        cell = f"{each * 1e6:.0f} µs a tree, {each / base:.1f} × that at 1,000"
        report.row(f"{count:,} trees", cell, "", "", "linear", met=each / base < 2)
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(print_extra_memory() if "--memory" in sys.argv else main())

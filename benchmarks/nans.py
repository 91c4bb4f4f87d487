"""`find_nan` as a multiple of a first plain run of the same function. Exits with 1 on a miss."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import programs
from timing import Report, cold_seconds

import jaxloupe as jl

ROUNDS = 2


def in_a_weight(block):
    return eqx.tree_at(lambda block: block.mlp.layers[0].weight, block, replace_fn=lambda w: w.at[3, 5].set(jnp.nan))


def activated_by(activation):
    return lambda block: eqx.tree_at(lambda block: block.mlp.activation, block, activation)


FAULTS = {
    "a weight": (in_a_weight, "argument"),
    "an activation": (activated_by(lambda x: jnp.log(x)), "log"),
    "the backward pass": (activated_by(lambda x: jnp.sqrt(jnp.maximum(x, 0))), "mul"),
}


def against_plain(fun, args):
    """The best times of a first plain run and of a first search, and the report."""
    reports = []

    def search():
        reports.append(jl.find_nan(fun, *args))

    rounds = [(cold_seconds(fun, *args), cold_seconds(search)) for _ in range(ROUNDS)]
    return *map(min, zip(*rounds, strict=True)), reports[0]


def spoiled_step(depth, spoil):
    step, (model, state, tokens) = programs.training(depth)
    return step, (eqx.tree_at(lambda model: model.blocks[1], model, replace_fn=spoil), state, tokens)


def train_steps():
    report = Report("Layers", "Jitted", "The NaN is in", "First plain run", "`find_nan`", "Target")
    for depth, is_jitted in ((2, True), (4, True), (2, False)):
        for name, (spoil, primitive) in FAULTS.items():
            step, args = spoiled_step(depth, spoil)
            plain, search, found = against_plain(eqx.filter_jit(step) if is_jitted else step, args)
            assert found.primitive == primitive
            assert "blocks[1]" in (found.argument or found.module)
            cells = f"{plain:.1f} s", f"{search:.1f} s, {search / plain:.1f}×", "3×"
            report.row(str(depth), "yes" if is_jitted else "no", name, *cells, met=search <= 3 * plain)
    return report.exit_status()


def spoiled_scan():
    def run(xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ jnp.eye(128) + jnp.log(x)), None), jnp.zeros(128), xs)[0]

    return run, [jnp.ones((10_000, 128)).at[9000, 5].set(-1)]


def long_scan():
    run, args = spoiled_scan()
    plain, search, found = against_plain(jax.jit(run), args)
    print(f"find_nan, step 9,000 of 10,000: {search:.1f} s, {search / plain:.0f}× a first ordinary run\n")
    return int(found.iterations != (9000,))


if __name__ == "__main__":
    sys.exit(max(globals()[name]() for name in sys.argv[1:] or ["train_steps", "long_scan"]))

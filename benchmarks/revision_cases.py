"""The rows of docs/speed.md that every release has. A case prepares what is not timed, and returns the job."""

import functools
import itertools
import tempfile
from functools import partial
from pathlib import Path

import analysis
import jax
import jax.numpy as jnp
import nans
import numpy as np
import programs
import stacking

import jaxloupe as jl

FOLDER = tempfile.TemporaryDirectory()


def cold(job, *args):
    jax.block_until_ready(args)
    jax.clear_caches()
    return partial(job, *args)


def repeat(job, make, times):
    """Several calls, so that they outlast the scheduler's turns."""
    for _ in range(3):
        job(make())
    inputs = jax.block_until_ready([make() for _ in range(times)])
    return lambda: [job(each) for each in inputs]


def saver(file):
    return lambda fun, *args: jl.show(fun, *args).save(Path(FOLDER.name) / file)


def picture(job, build):
    fun, args = build()
    return cold(job, fun, *args)


def question(ask, *builds):
    return partial(ask, *[cold(jl.trace, fun, *args)() for fun, args in (build() for build in builds)])


def first_stack(count, leaves, shape, rounds):
    """Each round has a shape of its own, since `tree_stack` counts how often it has met one."""
    return cold(jl.tree_stack, stacking.trees_of(count, leaves, (*np.atleast_1d(shape), *[1] * next(rounds)))())


def first_gradient():
    modifiers, nominal = programs.mixed_modifiers(400)
    return cold(stacking.grouped_gradient(nominal), modifiers)


def sharing(source, target):
    from jaxloupe import backend

    array = backend.convert(np.ones(25_000_000, "float32"), source)
    return repeat(lambda x: backend.convert(x, target, share=True), lambda: array, 1000)


def agnostic_call(framework):
    import torch

    from jaxloupe import backend

    tanh = {"numpy": np.tanh, "torch": torch.tanh, "jax": jnp.tanh}[framework]
    fun = backend.make_agnostic(implementation=framework, value_fn=lambda x: tanh(x).sum(-1))
    array = backend.convert(np.ones((512, 16), "float32"), framework)
    return repeat(fun, lambda: array, 1000)


def cases():
    for name, size in {
        "1,000 small trees": (1000, 3, 8),
        "8 models": (8, 100, (64, 64)),
        "32 trees of 4 MB": (32, 4, (512, 512)),
    }.items():
        yield f"Stacking, {name}, first", partial(first_stack, *size, itertools.count())
        yield f"Stacking, {name}, repeat", partial(repeat, jl.tree_stack, stacking.trees_of(*size), 5)
    stacked = stacking.trees_of(1, 3, (1000, 8))
    yield "Stacking, unstack, first", lambda: cold(jl.tree_unstack, stacked()[0])
    yield "Stacking, unstack, repeat", partial(repeat, jl.tree_unstack, lambda: stacked()[0], 5)
    yield "Stacking, 400 modifiers", first_gradient

    built = {name: functools.cache(build) for name, build in programs.ALL.items()}
    deep = functools.cache(partial(programs.training, 120))
    for name, build in {"12 layers": built["training"], "120 layers": deep, "likelihood": built["likelihood"]}.items():
        for kind, job in {"dump": jl.dump_hlo_graph, "SVG": saver("a.svg"), "explorer": saver("a.html")}.items():
            yield f"Pictures, {name}, {kind}", partial(picture, job, build)

    chains = {f"{length:,} equations": length for length in (10_000, 100_000)}
    for name, build in (built | {name: partial(analysis.chain, length) for name, length in chains.items()}).items():
        yield f"Trace, {name}", partial(picture, jl.trace, build)
        yield f"Cost, {name}", partial(question, jl.Program.cost, build)
        yield f"Lint, {name}", partial(question, jl.Program.lint, build)
    for name, length in chains.items():
        plain, few, many = (partial(analysis.edited_chain, length, edits) for edits in ("none", "ten", "all"))
        yield f"DOT text, {name}", partial(question, lambda program: program.graph().to_dot(), plain)
        yield f"Fingerprint, {name}", partial(question, jl.Program.fingerprint, plain)
        yield f"Diff, {name}, ten edits", partial(question, jl.Program.diff, plain, few)
        yield f"Diff, {name}, all edited", partial(question, jl.Program.diff, plain, many)
    yield "NaN in a long scan", partial(picture, jl.find_nan, nans.spoiled_scan)
    for name, (spoil, _) in nans.FAULTS.items():
        yield f"NaN in {name} of a train step", partial(picture, jl.find_nan, partial(nans.spoiled_step, 2, spoil))

    yield "Backend, PyTorch to JAX", partial(sharing, "torch", "jax")
    yield "Backend, JAX to PyTorch", partial(sharing, "jax", "torch")
    for framework in ("numpy", "torch", "jax"):
        yield f"Backend, a {framework} call", partial(agnostic_call, framework)


CASES = dict(cases())

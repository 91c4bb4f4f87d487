"""Shared conversion against a copy, and the overhead of a call within one framework. Exits with 1 on a miss."""

import sys
import timeit
from functools import partial
from operator import methodcaller
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import Report

from jaxloupe import backend


def typical(*jobs, number):
    """Median seconds for each call. The jobs take turns, so that a busy spell slows all alike."""
    rounds = [[timeit.timeit(job, number=number) / number for job in jobs] for _ in range(101)]
    return [median(times) for times in zip(*rounds, strict=True)]


def sharing(report):
    tensor, array = torch.ones(25_000_000), jnp.ones(25_000_000)
    for name, ours, copy in [
        (
            "PyTorch to JAX",
            lambda: backend.convert(tensor, "jax", share=True).block_until_ready(),
            lambda: jnp.array(tensor.numpy()).block_until_ready(),
        ),
        (
            "JAX to PyTorch",
            lambda: backend.convert(array, "torch", share=True),
            lambda: torch.from_numpy(np.array(array)),
        ),
    ]:
        (shared,), (copied,) = typical(ours, number=20), typical(copy, number=1)
        ratio = copied / shared
        report.row(
            f"Sharing 100 MB, {name}", f"{shared * 1e6:.0f} µs", f"{ratio:.0f}× as fast", "100×", met=ratio >= 100
        )


def input_for_100_microseconds(make, fun):
    size = 64
    while typical(partial(fun, make(size)), number=5)[0] < 90e-6:
        size = int(size * 1.15)
    return make(size)


def overhead(report):
    for framework, fun in [
        ("numpy", lambda x: np.tanh(x).sum(-1)),
        ("torch", lambda x: torch.tanh(x).sum(-1)),
        ("jax", lambda x: jnp.tanh(x).sum()),
    ]:
        agnostic = backend.make_agnostic(implementation=framework, value_fn=fun)
        plain = jax.jit(jax.vmap(fun)) if framework == "jax" else fun
        times = calls(plain, agnostic, framework, methodcaller("block_until_ready") if framework == "jax" else id)
        extra = times[1] / times[0] - 1
        report.row(
            f"A {framework} call of {times[0] * 1e6:.0f} µs",
            f"{times[1] * 1e6:.0f} µs",
            f"{extra:+.0%}",
            "10%",
            met=extra < 0.1,
        )


def calls(plain, agnostic, framework, wait):
    x = input_for_100_microseconds(
        lambda size: backend.convert(np.ones((size, 16), "float32"), framework), lambda x: wait(plain(x))
    )
    return typical(lambda: wait(plain(x)), lambda: wait(agnostic(x)), number=50)


if __name__ == "__main__":
    report = Report("Case", "jaxloupe", "Against the peer", "Target")
    sharing(report)
    overhead(report)
    sys.exit(report.exit_status())

"""A grouped HistFactory likelihood, against pyhf's JAX backend and itself. Exits with 1 if a target is missed."""

import sys
from statistics import median

import jax
import jax.numpy as jnp
import likelihoods
import numpy as np
import optax
import pyhf
from timing import Report, cold_seconds, seconds

import jaxloupe as jl

ROUNDS, TOYS, ADAM_STEPS = 5, 1000, 300
CASES = "building and first gradient", "repeat gradient", "first Hessian", "repeat Hessian"


def ours(spec):
    nll, groups = likelihoods.grouped(likelihoods.Model(spec))
    return nll, groups.vector


def pyhf_model(spec):
    codes = {"normsys": {"interpcode": "code1"}, "histosys": {"interpcode": "code4p"}}
    return pyhf.Workspace(spec, validate=False).model(poi_name=None, modifier_settings=codes, validate=False)


def theirs(spec, parameters):
    model = pyhf_model(spec)
    observed = {row["name"]: row["data"] for row in spec["observations"]}
    counts = np.concatenate([observed[name] for name in model.config.channels])
    start = jnp.asarray(np.concatenate([np.ravel(parameters[name][...]) for name in model.config.par_order]))
    return lambda vector: likelihoods.poisson(model.expected_actualdata(vector), counts).sum(), start


def measured(build):
    """The seconds for each case, and what must agree, in a form that ignores the parameters' order."""
    made = {}

    def first():
        made["nll"], made["start"] = build()
        made["gradient"] = jax.jit(jax.value_and_grad(made["nll"]))
        return made["gradient"](made["start"])

    times = [cold_seconds(first)]
    gradient, hessian, start = made["gradient"], jax.jit(jax.hessian(made["nll"])), made["start"]
    times.append(seconds(lambda: [gradient(start)[1].block_until_ready() for _ in range(200)]) / 200)
    times += [seconds(hessian, start), median(seconds(hessian, start) for _ in range(3))]
    value, slopes = gradient(start)
    return times, np.concatenate([[value], np.sort(slopes), np.linalg.eigvalsh(hessian(start))])


def by_turns(*builds):
    """The median seconds of each case, for each way to build the likelihood. They must agree."""
    rounds = [[measured(build) for build in builds] for _ in range(ROUNDS)]
    for _, results in rounds[0][1:]:
        np.testing.assert_allclose(rounds[0][0][1], results, rtol=1e-8, atol=1e-7)
    return np.median([[times for times, _ in turn] for turn in rounds], axis=0)


def milliseconds(*times):
    return [f"{time * 1000:,.3f} ms" for time in times]


def against_pyhf(report, name, spec, targets):
    model = likelihoods.Model(spec)
    mine, other = by_turns(lambda: ours(spec), lambda: theirs(spec, model.parameters))
    for case, a, b, target in zip(CASES, mine, other, targets, strict=True):
        cells = *milliseconds(a, b), f"{b / a:.1f}× as fast", f"{target}×"
        report.row(f"{name} of {len(model.modifiers):,} modifiers against pyhf, {case}", *cells, met=b / a >= target)


def against_holders(report):
    """Making the modifiers is left out, since evermore's take far longer to make than modules do."""
    spec = likelihoods.workspace(symmetric=True)

    def builder(model):
        def build():
            nll, groups = likelihoods.grouped(model)
            return nll, groups.vector

        return build

    classes = likelihoods.NativeModel, likelihoods.HeldModel, likelihoods.Model
    native, *peers = by_turns(*(builder(cls(spec)) for cls in classes))
    for name, times in zip(("holders of the same effects", "modules written for the job"), peers, strict=True):
        for case, a, b in zip(CASES, native, times, strict=True):
            cells = *milliseconds(a, b), f"{a / b:.2f}× the time", "1.25×"
            report.row(f"Native modifiers against {name}, {case}", *cells, met=a / b <= 1.25)


def equations_of_gradient(nll, vector):
    return sum(row.equations for row in jl.trace(jax.grad(nll), vector).cost())


def growth_with_modifiers(report):
    def size_and_compile(channels):
        nll, start = ours(likelihoods.workspace(channels))
        first = median(cold_seconds(jax.jit(jax.value_and_grad(nll)), start) for _ in range(ROUNDS))
        return equations_of_gradient(nll, start), first

    (few, short), (many, long) = size_and_compile(20), size_and_compile(180)
    report.row("20,160 modifiers against 2,240, equations", str(many), str(few), "", "equal", met=many == few)
    cells = *milliseconds(long, short), f"{long / short:.2f}× the time", "2×"
    report.row("20,160 modifiers against 2,240, first gradient", *cells, met=long <= 2 * short)


def growth_with_parameters(report):
    def size(channels, nuisances):
        model = likelihoods.NativeModel(likelihoods.workspace(channels, nuisances=nuisances))
        nll, groups = likelihoods.grouped(model, constrained=True)
        return len(groups.shared), equations_of_gradient(nll, groups.vector)

    (few, small), (many, large) = size(12, 30), size(180, 5000)
    name = f"{many:,} parameters against {few}, with constraints, equations"
    report.row(name, str(large), str(small), "", "equal", met=large == small)


def toy_fits(report):
    """Both sides take the same steps of Adam under `vmap`, with a Gaussian constraint on every parameter."""
    spec = likelihoods.workspace(4, 3, nuisances=12, each=6, bins=(3, 8), symmetric=True)
    model, peer = likelihoods.NativeModel(spec), pyhf_model(spec)
    observed, is_bin = jl.tree_pad_stack(model.observed)
    toys = jnp.asarray(np.random.default_rng(0).poisson(observed, (TOYS, *observed.shape)), float)
    adam = optax.adam(optax.cosine_decay_schedule(0.05, ADAM_STEPS))

    def fitter(nll, names):
        centre = np.array([0.0 if name.startswith("sys") else 1.0 for name in names])
        width = np.array([1.0 if name.startswith("sys") else 0.1 for name in names])

        def fit(counts):
            def loss(vector):
                return nll(vector, counts) + jnp.sum(((vector - centre) / width) ** 2) / 2

            def step(_, carry):
                updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
                return carry[0] + updates, state

            start = jnp.asarray(centre + 0.01)  # Off 0, where pyhf's interpolation switches its branch.
            return jax.lax.fori_loop(0, ADAM_STEPS, step, (start, adam.init(start)))[0][names.index("strength0")]

        return jax.jit(jax.vmap(fit))

    def peer_nll(vector, counts):
        return likelihoods.poisson(peer.expected_actualdata(vector), counts[np.asarray(is_bin)]).sum()

    nll, groups = likelihoods.grouped(model)
    fits = fitter(nll, groups.labels), fitter(peer_nll, peer.config.par_names)
    first = np.median([[cold_seconds(fit, toys) for fit in fits] for _ in range(ROUNDS)], axis=0)
    np.testing.assert_allclose(*(fit(toys) for fit in fits), atol=1e-4)
    repeat = np.median([[seconds(fit, toys) for fit in fits] for _ in range(ROUNDS)], axis=0)
    for case, (a, b) in (("first", first), ("repeat", repeat)):
        name = f"{TOYS:,} toy fits of {len(groups.vector)} values against pyhf, {case}"
        report.row(name, *milliseconds(a, b), f"{b / a:.1f}× as fast", "1×", met=a <= b)


def main():
    jax.config.update("jax_enable_x64", True)
    pyhf.set_backend("jax", precision="64b")
    report = Report("Case", "jaxloupe", "Peer", "Ratio", "Target")
    one_bin = likelihoods.workspace(3, 3, nuisances=8, each=4, bins=(1, 1))
    against_pyhf(report, "One-bin channels", one_bin, (1, 1, 1, 1))
    against_pyhf(report, "20 channels", likelihoods.workspace(), (5, 20, 7, 25))
    against_holders(report)
    growth_with_modifiers(report)
    growth_with_parameters(report)
    toy_fits(report)
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())

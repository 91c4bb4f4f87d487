"""HistFactory likelihoods for the benchmark and the tests: generated pyhf workspaces, and their modifiers as modules.

`Model` has modules that hold their parameters, and `NativeModel` has evermore's own modifiers.

The interpolations are those that pyhf calls `code1` and `code4p`.
"""

import math

import equinox as eqx
import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np

import jaxloupe as jl


class Normalisation(eqx.Module):
    alpha: evm.Parameter
    up: np.ndarray
    down: np.ndarray

    def __call__(self):
        alpha = self.alpha[...]
        return 0.0, jnp.exp(jnp.abs(alpha) * jnp.log(jnp.where(alpha > 0, self.up, self.down)))


class Morphing(eqx.Module):
    alpha: evm.Parameter
    rise: np.ndarray
    fall: np.ndarray

    def __call__(self):
        alpha = self.alpha[...]
        rounded = jnp.where(jnp.abs(alpha) > 1, jnp.abs(alpha), alpha**2 * (15 - 10 * alpha**2 + 3 * alpha**4) / 8)
        return alpha * (self.rise + self.fall) / 2 + rounded * (self.rise - self.fall) / 2, 1.0


class Multiplier(eqx.Module):
    factor: evm.Parameter

    def __call__(self):
        return 0.0, self.factor[...]


def workspace(channels=20, samples=8, nuisances=180, each=12, bins=(3, 20), symmetric=False):
    """Each sample has a strength, its channel's statistical error, and `each` of the shared systematics.

    evermore and pyhf interpolate alike only between normalisations that are `symmetric`.
    """
    rng = np.random.default_rng(7)

    def systematic(number, counts):
        size = rng.uniform(0.01, 0.08, (2, len(counts)))
        if number % 2:
            return "normsys", {"hi": 1 + size[0, 0], "lo": 1 / (1 + size[0, 0]) if symmetric else 1 - size[1, 0]}
        return "histosys", {"hi_data": (counts * (1 + size[0])).tolist(), "lo_data": (counts * (1 - size[1])).tolist()}

    def sample(channel, number, counts):
        found = {f"strength{number}": ("normfactor", None), f"stat{channel}": ("staterror", (counts / 20).tolist())}
        found |= {f"sys{i}": systematic(i, counts) for i in rng.permutation(nuisances)[:each]}
        modifiers = [{"name": name, "type": kind, "data": data} for name, (kind, data) in found.items()]
        return {"name": f"sample{number}", "data": counts.tolist(), "modifiers": modifiers}

    tables = [rng.uniform(5, 60, (samples, rng.integers(bins[0], bins[1] + 1))) for _ in range(channels)]
    return {
        "channels": [
            {"name": f"channel{c}", "samples": [sample(c, s, counts) for s, counts in enumerate(table)]}
            for c, table in enumerate(tables)
        ],
        "observations": [{"name": f"channel{c}", "data": rng.poisson(t.sum(0)).tolist()} for c, t in enumerate(tables)],
        "measurements": [{"name": "measurement", "config": {"poi": "strength0", "parameters": []}}],
        "version": "1.0.0",
    }


class Model:
    """The parameters start away from their nominal values, so that every branch is taken."""

    def __init__(self, spec):
        self.observed = [np.array(observation["data"], float) for observation in spec["observations"]]
        samples = [(c, sample) for c, channel in enumerate(spec["channels"]) for sample in channel["samples"]]
        self.channel_of = np.array([c for c, _ in samples])
        self.nominal = [np.array(sample["data"]) for _, sample in samples]
        self.sample_of = [s for s, (_, sample) in enumerate(samples) for _ in sample["modifiers"]]
        self.parameters = {}
        entries = (entry for _, sample in samples for entry in sample["modifiers"])
        self.modifiers = [self._modifier(e, self.nominal[s]) for e, s in zip(entries, self.sample_of, strict=True)]

    def _modifier(self, entry, nominal):
        name = entry["name"]
        if name not in self.parameters:
            pull = np.sin(len(self.parameters) + np.arange(len(nominal)))
            start = {"staterror": 1 + pull / 50, "normfactor": 1 + pull[0] / 10}.get(entry["type"], 1.3 * pull[0])
            cls = evm.NormalParameter if entry["type"] in ("normsys", "histosys") else evm.Parameter
            self.parameters[name] = cls(jnp.asarray(start), name=name)
        return self.modifier(self.parameters[name], entry, nominal)

    def modifier(self, parameter, entry, nominal):
        data = entry["data"]
        if entry["type"] == "normsys":
            return Normalisation(parameter, np.array(data["hi"]), np.array(data["lo"]))
        if entry["type"] == "histosys":
            return Morphing(parameter, np.subtract(data["hi_data"], nominal), np.subtract(nominal, data["lo_data"]))
        return Multiplier(parameter)

    def groups(self):
        return jl.tree_group(self.modifiers, shared=lambda node: isinstance(node, evm.Parameter), pad=True)

    def effects(self, groups):
        """The shift and the scale of each sample."""
        return groups.reduce(lambda m: m(), by=self.sample_of, how=("sum", "prod"))


class NativeModel(Model):
    def modifier(self, parameter, entry, nominal):
        data = entry["data"]
        if entry["type"] == "normsys":
            return parameter.scale_log_symmetric(data["hi"])
        if entry["type"] == "histosys":
            return parameter.morphing(np.array(data["hi_data"]), np.array(data["lo_data"]))
        return parameter.scale()

    def groups(self):
        return jl.tree_group(self.modifiers, shared=list(self.parameters.values()), pad=True)

    def effects(self, groups):
        how = {"offset": "sum", "scale": "prod"}
        effect = groups.reduce(lambda m, hist: m.offset_and_scale(hist), by=self.sample_of, each=self.nominal, how=how)
        return effect.offset, effect.scale


class Holder(eqx.Module):
    parameter: evm.Parameter
    effect: evm.effect.BaseEffect

    def offset_and_scale(self, hist):
        return self.effect(self.parameter[...], hist)


class HeldModel(NativeModel):
    """evermore's effects, each beside its parameter."""

    groups = Model.groups

    def modifier(self, parameter, entry, nominal):
        return Holder(parameter, super().modifier(parameter, entry, nominal).effect)


def poisson(rates, counts):
    return rates - counts * jnp.log(rates)


def log_prior(parameter):
    return 0.0 if parameter.prior is None else parameter.prior.log_prob(parameter[...])


def grouped(model, constrained=False):
    """The likelihood as a function of one vector, and the groups. It takes other counts as a second argument."""
    groups = model.groups()
    nominal, _ = jl.tree_pad_stack(model.nominal, fill="edge")
    observed, is_bin = jl.tree_pad_stack(model.observed)

    def nll(vector, counts=observed):
        at = groups.with_vector(vector)
        shifts, scales = model.effects(at)
        rates = jax.ops.segment_sum((nominal + shifts) * scales, model.channel_of, len(counts))
        total = jnp.sum(poisson(rates, counts), where=is_bin)
        return total - at.map_shared(log_prior).sum() if constrained else total

    return nll, groups


def looped(model, modifiers):
    effects = [modifier() for modifier in modifiers]
    rates = [0] * len(model.observed)
    for s, (nominal, channel) in enumerate(zip(model.nominal, model.channel_of, strict=True)):
        sample_effects = [effect for effect, sample in zip(effects, model.sample_of, strict=True) if sample == s]
        shifts, scales = zip(*sample_effects, strict=True)
        rates[channel] += math.prod(scales, start=nominal + sum(shifts))
    return sum(poisson(*pair).sum() for pair in zip(rates, model.observed, strict=True))

"""What the other tools say of a grouped model."""

import equinox as eqx
import evermore as evm
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloupe as jl

KINDS = ["Modifier(Linear)", "Modifier(SymmetricExponential)", "Modifier(VerticalTemplateMorphing)"]


def model(samples=12, up=1.1, kappa=1.02, first_bin=5.0):
    """The arguments are those of sample 3, whose modifiers are the members 9 to 11."""
    mu, jes = evm.Parameter(1.2, name="mu"), evm.NormalParameter(0.3, name="jes")
    hists, modifiers = [np.linspace(5, 9, 2 + s % 3, dtype="f4") for s in range(samples)], []
    for s, hist in enumerate(hists):
        modifiers += [mu.scale(), jes.scale_log_symmetric(kappa if s == 3 else 1.02)]
        modifiers += [jes.morphing(hist * (up if s == 3 else 1.1), hist * 0.8)]
    hists[3][0] = first_bin
    groups, by = jl.tree_group(modifiers, shared=[mu, jes], pad=True), np.arange(3 * samples) // 3

    def nll(vector):
        how = {"offset": "sum", "scale": "prod"}
        effect = groups.with_vector(vector).reduce(lambda m, h: m.offset_and_scale(h), by=by, each=hists, how=how)
        return (effect.scale * (1 + effect.offset)).sum()

    return groups, nll


def test_kinds_of_one_class_are_told_apart():
    groups, nll = model()
    assert repr(groups) == f"<Groups: {', '.join(f'12 × {kind}' for kind in KINDS)}; 2 shared>"
    for fun in (nll, jax.grad(nll)):
        program = jl.trace(fun, groups.vector)
        rows = [(row.name, row.repeats) for row in program.summary() if row.kind == "Modifier"]
        assert rows == [(f"{kind}[0..11]", 12) for kind in KINDS]
        assert not [word for word in ("for_all", "for_table", "weighed", "named") if word in program.text()]
    picture = jl.trace(nll, groups.vector).draw().source
    assert all(kind in picture for kind in KINDS)


class Step(eqx.Module):
    weight: jax.Array
    rule: object = eqx.field(static=True)

    def __call__(self):
        return self.weight.sum() * 2


def test_titles_use_static_fields_and_then_numbers():
    members = [Step(jnp.ones(n), rule) for n, rule in [(1, "soft"), (1, np.tanh), (2, None), (3, None)]]
    groups = jl.tree_group(members, shared=[member.weight for member in members])
    assert repr(groups) == "<Groups: 1 × Step(soft), 1 × Step(tanh), 1 × Step #2, 1 × Step #3; 4 shared>"
    assert repr(jl.tree_group([jnp.ones(n) for n in range(20)])).endswith(" and 12 more>")


def test_a_summary_counts_the_stacks_and_keeps_two_groups_apart():
    a, b = (jl.tree_group([Step(jnp.ones(n), None) for _ in range(count)]) for n, count in [(2, 3), (5, 4)])
    table = jl.trace(lambda a: a.map(Step.__call__).sum() + b.map(Step.__call__).sum(), a).summary()
    assert [(row.name, row.parameters) for row in table if row.kind] == [("Step[0..2]", 6), ("Step (2)[0..3]", 20)]


@pytest.mark.parametrize("by", ["module", "line"])
def test_a_probe_watches_the_batches_that_run(by):
    groups, nll = model()
    gradient, values = jl.probe(jax.grad(nll), by=by)(groups.vector)
    np.testing.assert_allclose(gradient, jax.grad(nll)(groups.vector), rtol=1e-5)
    text = str(values)
    assert "f32[12,4]" in text
    assert "f32[4," not in text
    assert "run padded" in text
    if by == "module":
        assert all(text.count(f"{kind}.effect ") == 2 for kind in KINDS)
        assert "unhealthy" not in text


CHANGES = {
    "a template": ({"up": 1.2}, r"`\.effect\.up_template` of member 11: "),
    "a number": ({"kappa": 1.03}, r"`\.effect\.kappa` of member 10: "),
    "a histogram": ({"first_bin": 6.0}, r"`each\[segment\]` of segment 3: "),
}


@pytest.mark.parametrize(("change", "message"), CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("samples", [4, 36])
def test_a_pin_names_the_member_and_the_field(tmp_path, change, message, samples):
    def program(**options):
        groups, nll = model(samples, **options)
        return jl.trace(jax.jit(jax.grad(nll)), groups.vector)

    before, after = program(), program(**change)
    jl.assert_pinned(before, tmp_path / "model.pin", update=True)
    with pytest.raises(AssertionError, match=message):
        jl.assert_pinned(after, tmp_path / "model.pin")
    (edit,) = before.diff(after)
    assert message.replace("\\", "") in edit.detail


def test_a_pin_without_its_comments_holds_and_names_the_field(tmp_path):
    path, (groups, nll) = tmp_path / "model.pin", model()
    jl.assert_pinned(jl.trace(nll, groups.vector), path, update=True)
    assert "# by member: 2=" in path.read_text()
    path.write_text("".join(line for line in path.read_text().splitlines(True) if "# by" not in line))
    jl.assert_pinned(jl.trace(nll, groups.vector), path)
    with pytest.raises(AssertionError, match=r"`\.effect\.up_template` of some member"):
        jl.assert_pinned(jl.trace(model(up=1.2)[1], groups.vector), path)


def test_a_nan_in_a_value_names_the_members_that_hold_it():
    groups, _ = model(4)
    report = jl.find_nan(lambda g: g.map(lambda m: m.value), groups.with_values({"mu": np.nan}))
    assert "groups.shared[0], held by members 0, 3, 6 and 9" in str(report).replace(" g.", " groups.")


class Param(eqx.Module):
    value: jax.Array
    lower: float | None = eqx.field(static=True, default=None)
    frozen: bool = False


@pytest.mark.parametrize("cls", [evm.Parameter, Param])
@pytest.mark.parametrize("difference", [{"lower": 0.0}, {"frozen": True}])
def test_explain_advises_shared_for_bounds_and_flags(cls, difference):
    text = str(jl.tree_group([[cls(jnp.ones(()))], [cls(jnp.ones(()), **difference)]]).explain())
    assert "`shared=`" in text
    assert "ignore=" not in text


@pytest.mark.parametrize("count", [9, 40])
def test_a_pin_names_the_member_that_parts_from_a_common_number(tmp_path, count):
    class Scale(eqx.Module):
        kappa: float

    def program(odd):
        groups = jl.tree_group([Scale(odd if i == 7 else 1.1) for i in range(count)])
        return jl.trace(lambda x: groups.map(lambda member: member.kappa**x), 0.5)

    jl.assert_pinned(program(1.1), tmp_path / "model.pin", update=True)
    with pytest.raises(AssertionError, match=r"`\.kappa` of member 7 now differs from the others"):
        jl.assert_pinned(program(1.2), tmp_path / "model.pin")


def test_a_reduction_leaks_no_tracer():
    groups, nll = model(4)
    with jax.checking_leaks():
        found = jax.jit(jax.grad(nll))(groups.vector)
    np.testing.assert_allclose(found, jax.grad(nll)(groups.vector), rtol=1e-5)

"""Sums and products for each segment."""

from typing import NamedTuple

import evermore as evm
import jax
import jax.numpy as jnp
import likelihoods
import numpy as np
import pytest
from flax import nnx
from jax import P

import jaxloupe as jl


def is_parameter(node):
    return isinstance(node, nnx.Variable)


def factors(values):
    return jl.tree_group([nnx.Param(jnp.float32(value)) for value in values], shared=is_parameter)


@pytest.mark.parametrize("values", [[0, 2, 3, 5], [0, 0, 3, 5], [0, 0, 0, 5], [1e-20, 2, -3, 5], [0] + [1.1] * 18])
def test_a_product_has_three_derivatives_at_zero(values):
    groups = factors(values)

    def product(vector):
        return groups.with_vector(vector).reduce(lambda p: p[...], by=[0] * len(values), how="prod")[0]

    def derivatives(fun):
        return jax.jit(lambda v: (fun(v), jax.grad(fun)(v), jax.hessian(fun)(v), jax.jacrev(jax.hessian(fun))(v)))

    assert not jl.tree_diff(derivatives(product)(groups.vector), derivatives(jnp.prod)(groups.vector), rtol=1e-5)


BY, BINS = np.array([0, 2, 0, 2, 2, 3]), np.linspace(0.5, 2, 18, dtype="f4").reshape(6, 3)
PARAMETERS, OWNER = [nnx.Param(jnp.float32(value)) for value in (0.3, -0.8, 0)], np.array([0, 1, 2, 0, 1, 1])
GROUPS = jl.tree_group([(PARAMETERS[i], row) for i, row in zip(OWNER, BINS, strict=True)], shared=is_parameter)


def effect(a, bins, shift):
    return jnp.where(a > 0, bins**a + shift, 1 + jnp.sin(a * bins + shift))


def grouped(how, vector, shift):
    return GROUPS.with_vector(vector).reduce(lambda m: effect(m[0][...], m[1], shift), by=BY, how=how)


def looped(how, vector, shift):
    rows = jnp.stack([effect(vector[i], row, shift) for i, row in zip(OWNER, BINS, strict=True)])
    return jnp.stack([getattr(jnp, how)(rows[s == BY], axis=0) for s in range(4)])


def sharded(fun):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("toys",))
    body = jax.shard_map(lambda v, s: fun(v[0], s)[None], mesh=mesh, in_specs=(P("toys"), P()), out_specs=P("toys"))
    return lambda v, s: body(jnp.stack([v, 2 * v]), s).sum()


def scanned(fun):
    return lambda v, s: jax.lax.scan(lambda v, _: (v * jnp.cos(fun(v, s)), None), v, length=2)[0].sum()


TRANSFORMS = {
    "forward": jax.jacfwd,
    "forward, unbatched": lambda f: lambda v, s: jax.jvp(lambda v: f(v, s), (v,), (v,)),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "forward twice, unbatched": lambda f: jax.jacfwd(lambda v, s: jax.jvp(lambda v: f(v, s), (v,), (v,))[1]),
    "reverse twice": lambda f: jax.jacrev(jax.grad(f)),
    "third": lambda f: jax.jacfwd(jax.hessian(f)),
    "a captured value": lambda f: jax.hessian(f, (0, 1)),
    "a captured value outside": lambda f: jax.jacfwd(jax.grad(f), 1),
    "vmap": lambda f: lambda v, s: jax.vmap(jax.grad(f), (0, None))(jnp.stack([v, -v]), s),
    "jit inside": lambda f: jax.hessian(jax.jit(f)),
    "remat": lambda f: jax.hessian(jax.checkpoint(f)),
    "scan": lambda f: jax.hessian(scanned(f)),
    "shard_map": lambda f: jax.hessian(sharded(f)),
}


@pytest.mark.parametrize("how", ["sum", "prod"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_under_transformations(how, transform):
    def both(vector, shift):
        return [transform(lambda v, s, f=f: jnp.sin(f(how, v, s)).sum())(vector, shift) for f in (grouped, looped)]

    assert not jl.tree_diff(*jax.jit(both)(GROUPS.vector, jnp.float32(0.2)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("how", ["sum", "prod"])
def test_replicated_parameters_and_sharded_data(how):
    def loss(f, vector, shifts):
        return jnp.sin(f(how, vector, shifts)).sum()

    shifts, mesh = jnp.arange(6.0), jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    parallel = jax.shard_map(
        lambda v, s: jax.lax.psum(loss(grouped, v, s), "d"), mesh=mesh, in_specs=(P(), P("d")), out_specs=P()
    )
    want = jax.jit(jax.grad(lambda v: loss(looped, v, shifts[:3]) + loss(looped, v, shifts[3:])))(GROUPS.vector)
    np.testing.assert_allclose(jax.jit(jax.grad(parallel))(GROUPS.vector, shifts), want, rtol=1e-4)
    with jax.set_mesh(jax.make_mesh((3,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
        found = gradient(grouped, np.asarray(GROUPS.vector), jax.device_put(np.arange(3, dtype="f4"), P("d")))
    np.testing.assert_allclose(found, gradient(looped, GROUPS.vector, shifts[:3]), rtol=1e-4)


def test_a_guarded_root_and_a_custom_gradient_keep_reverse_modes_answer():
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    groups = factors([-1, 4])
    for fun, want in [(lambda a: jnp.sqrt(jnp.where(a > 0, a, 0)), [0, 0.25]), (doubled, [2, 2])]:
        found = jax.grad(lambda g, f=fun: g.reduce(lambda p: f(p[...]) * jnp.ones(1), by=[0, 0]).sum())(groups)
        assert found.vector.tolist() == want


@pytest.mark.parametrize("how", ["sum", "prod"])
def test_memory_with_one_huge_segment(how):
    rows = np.random.default_rng(0).uniform(0.999, 1.001, (4000, 8)).astype("f4")
    by, groups = np.maximum(np.arange(4000) - 2000, 0), jl.tree_group(list(rows))
    fun = jax.jit(jax.value_and_grad(lambda g: g.reduce(jnp.abs, by=by, how=how)[0].sum()))
    assert fun.lower(groups).compile().memory_analysis().temp_size_in_bytes < 12 * rows.nbytes
    want = [getattr(np, how)(rows[:2001], axis=0), *rows[2001:]]
    np.testing.assert_allclose(groups.reduce(jnp.abs, by=by, how=how), want, rtol=1e-4)


def test_types_are_those_of_a_python_loop():
    groups = jl.tree_group([{"ok": True, "n": 2, "x": jnp.bfloat16(1), "tag": "t"}] * 600)
    found = groups.reduce(lambda m: m, by=[1] * 600)
    assert (found["ok"].tolist(), found["x"].tolist(), found["x"].dtype) == ([0, 600], [0, 600], "bfloat16")
    assert found["tag"] == "t"
    assert jl.tree_group([2, 3]).reduce(lambda n: {"a": (n, 1), "b": n}, by=[1, 1], how={"a": "prod", "b": "sum"})["a"][
        0
    ].tolist() == [1, 6]


def test_effects_happen_once_for_each_member():
    seen = []
    groups = jl.tree_group([1.0, 2.0, 3.0])
    groups.reduce(lambda x: jax.debug.callback(seen.append, x) or x, by=[0, 0, 1], how="prod")
    jax.effects_barrier()
    assert sorted(seen) == [1, 2, 3]


def test_a_likelihood_equals_the_loop_and_does_not_grow():
    def program(**size):
        model = likelihoods.Model(likelihoods.workspace(**size))
        return model, *likelihoods.grouped(model)

    model, nll, groups = program(channels=2, samples=2, nuisances=4, each=3)
    want = jax.jit(jax.value_and_grad(lambda v: likelihoods.looped(model, groups.with_vector(v).ungroup())))
    assert not jl.tree_diff(jax.jit(jax.value_and_grad(nll))(groups.vector), want(groups.vector), rtol=1e-4, atol=1e-3)

    def equations(channels):
        _, nll, groups = program(channels=channels)
        return sum(row.equations for row in jl.trace(jax.grad(nll), groups.vector).cost())

    assert equations(4) == equations(25)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": [0]}, ValueError, "1 segment numbers, but there are 2 members"),
        ({"by": [0, -1]}, ValueError, "-1 for member 1"),
        ({"by": [0.0, 1.0]}, TypeError, "one integer for each member"),
        ({"by": [0, 1], "how": "max"}, ValueError, "'max'"),
        ({"by": [0, 2], "each": [1.0, 2.0]}, ValueError, "2 entries, but member 1 is in segment 2"),
        ({"by": [0, 1], "each": {"a": np.ones(2)}}, TypeError, "a tree for each segment"),
        ({"by": [0, 1], "batch_size": 0}, ValueError, "batch_size"),
        ({"by": [0, 1], "how": ("sum", "prod")}, ValueError, "prefix"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        factors([1, 2]).reduce(lambda p: p[...], **options)


def test_traced_segments_and_unequal_lengths_are_refused():
    with pytest.raises(TypeError, match="by is traced"):
        jax.jit(lambda by: factors([1, 2]).reduce(lambda p: p[...], by=by))(jnp.arange(2))
    with pytest.raises(ValueError, match=r"\(2,\) for member 0.*pad=True"):
        jl.tree_group([jnp.ones(2), jnp.ones(3)]).reduce(jnp.sin, by=[0, 1])


@pytest.mark.parametrize("how", ["sum", "prod"])
def test_only_a_length_of_one_broadcasts_within_a_segment(how):
    groups = jl.tree_group([jnp.full(n, 2.0) for n in (1, 3, 2, 1)], pad=True)
    assert groups.reduce(jnp.abs, by=[0, 0, 1, 1], how=how).tolist() == [[4, 4, 4]] * 2
    with pytest.raises(
        ValueError, match=r"segment 1: `result` has the shape \(\d,\) for member [12] and .* member [12]"
    ):
        groups.reduce(jnp.abs, by=[0, 1, 1, 0], how=how)


class Effect(NamedTuple):
    offset: object
    scale: object


@pytest.mark.parametrize(
    "result", [Effect, evm.effect.OffsetAndScale, lambda a, b: {"scale": b, "offset": a, "unit": "GeV"}]
)
def test_how_names_fields(result):
    def reduce(how):
        return factors([2, 3]).reduce(lambda p: {"inner": result(p[...], p[...])}, by=[0, 0], how={"inner": how})

    found = reduce({"scale": "prod", "offset": "sum"})["inner"]
    assert [leaf.tolist() for leaf in jax.tree.leaves(found) if not isinstance(leaf, str)] == [[5], [6]]
    with pytest.raises(ValueError, match=r"how names 'scael'.*'offset', 'scale'"):
        reduce({"scael": "prod", "offset": "sum"})
    with pytest.raises(ValueError, match="whether to add or multiply the field 'offset'"):
        reduce({"scale": "prod"})


EACH = {
    "ragged": [np.float32([1, 2]), np.float32([3, 4, 5]), np.float32([6])],
    "rows": np.arange(1, 7, dtype="f4").reshape(3, 2),
    "trees": [{"h": jnp.ones(2), "n": 1}, {"h": jnp.full(3, 2.0), "n": 2}, {"h": jnp.full(1, 3.0), "n": 0}],
    "unlike trees": [{"h": jnp.ones(2), "flip": "no"}, {"h": jnp.arange(3.0), "flip": "yes"}, jnp.ones(2)],
    "the longest has no member": [np.float32([1, 2]), np.float32([3]), np.float32([6, 7]), np.ones(5, "f4")],
}


@pytest.mark.parametrize("name", EACH)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_each_member_gets_its_segments_tree(name, batch_size):
    def term(value, tree, shift):
        hist = tree["h"] ** tree.get("n", 1) if isinstance(tree, dict) else tree
        return value * (hist[::-1] if isinstance(tree, dict) and tree.get("flip") == "yes" else hist) + shift

    groups, by = factors([2, 3, 5, 7]), [1, 0, 1, 2]

    def scaled(t):
        return jax.tree.map(lambda x: x * t if hasattr(x, "shape") else x, EACH[name])

    def grouped(vector, t):
        at = groups.with_vector(vector)
        return at.reduce(lambda p, *rest: term(p[...], *rest), 0.5, by=by, each=scaled(t), batch_size=batch_size)

    def looped(vector, t):
        rows = [
            sum((term(vector[i], tree, 0.5) for i in range(4) if by[i] == segment), 0 * term(0, tree, 0))
            for segment, tree in enumerate(scaled(t))
        ]
        return jnp.stack([jnp.pad(row, (0, max(map(len, rows)) - len(row)), "edge") for row in rows])

    np.testing.assert_allclose(grouped(groups.vector, 1), looped(groups.vector, 1), rtol=1e-6)
    slopes = [jax.jit(jax.jacfwd(fun, (0, 1)))(groups.vector, 1.5) for fun in (grouped, looped)]
    assert not jl.tree_diff(*slopes, rtol=1e-5)


def test_a_template_that_does_not_fit_its_histogram():
    jes = evm.NormalParameter()
    groups = jl.tree_group([jes.morphing(jnp.ones(n), jnp.ones(n)) for n in (4, 3, 4)], shared=[jes], pad=True)
    for lengths, member in [((4, 4, 4), 1), ((4, 3, 3), 2)]:
        with pytest.raises(TypeError, match=rf"member {member}, where .*`each\[segment\]` has the shape"):
            groups.reduce(lambda m, hist: m(hist), by=[0, 1, 2], each=[jnp.ones(n) for n in lengths])


@pytest.mark.parametrize("how", ["sum", "prod"])
def test_batch_size_bounds_the_memory(how):
    groups = jl.tree_group(list(np.linspace(0, 1, 64, dtype="f4")))

    def run(size):
        def reduce(groups):
            return groups.reduce(
                lambda x: jnp.sort(jnp.sin(x * jnp.arange(5000)))[-9], by=[0] * 64, how=how, batch_size=size
            )

        compiled = jax.jit(reduce).lower(groups).compile()
        return compiled(groups), compiled.memory_analysis().temp_size_in_bytes

    (whole, large), (batched, small) = run(None), run(4)
    np.testing.assert_allclose(batched, whole, rtol=1e-5)
    assert small < large / 4


@pytest.mark.parametrize("cls", [likelihoods.NativeModel, likelihoods.HeldModel])
def test_evermores_effects_give_the_likelihood_of_plain_modules(cls):
    spec = likelihoods.workspace(channels=3, samples=2, nuisances=4, each=3, symmetric=True)
    found = []
    for model in (cls(spec), likelihoods.Model(spec)):
        nll, groups = likelihoods.grouped(model, constrained=True)
        found.append((groups.labels, jax.jit(jax.value_and_grad(nll))(groups.vector)))
    assert not jl.tree_diff(*found, rtol=1e-4, atol=1e-3)

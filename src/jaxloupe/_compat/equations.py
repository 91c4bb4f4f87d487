"""Running single equations, and reading the parameters that decide what they compute."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.linear_util import WrappedFun
from jax.extend.source_info_util import SourceInfo

from jaxloupe._compat.arrays import converted
from jaxloupe._compat.jaxprs import AnyJaxpr, SubJaxpr, as_body, opened
from jaxloupe._compat.private import guarded, private_module
from jaxloupe._compat.versions import public_core

config = private_module("jax._src.config")
core = private_module("jax._src.core")
discharge = private_module("jax._src.state.discharge")
source_info_util = private_module("jax._src.source_info_util")
state_types = private_module("jax._src.state.types")

# These are labels, repeat what a body's inputs and outputs say, or are thunks that hold derivative rules.
_NOT_COMPUTATION = {
    "scan": {"_split_transpose", "ft_in", "ft_out", "linear", "num_carry", "num_consts"},
    "while": {"body_nconsts", "cond_nconsts"},
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"bwd", "fwd_jaxpr_thunk", "out_trees"},
    "convert_element_type": {"weak_type"},
    "shard_map": {"in_specs"},
    "pallas_call": {"name"},
}


@guarded
def run(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation and returns its results. Nothing is donated, so the operands stay valid."""
    params = eqn.params
    if any(params.get("donated_invars", ())):
        params = {**params, "donated_invars": (False,) * len(operands)}
    bound = eqn.primitive.get_bind_params(params)
    bodies, params = bound if isinstance(bound, tuple) else ((), bound)  # Before JAX 0.10, bodies come first.
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*bodies, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def run_body(body: SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(body.jaxpr, body.constants, *inputs)


def typed_like(values: np.ndarray, array: Any) -> Any:
    """Returns `values` with the weak type and sharding of `array`, so that an equation accepts them in its place."""
    placed = jax.device_put(values, array.sharding if isinstance(array, jax.Array) and array.committed else None)
    return converted(placed, placed.dtype, jax.typeof(array).weak_type)


def typed_as(array: Any, aval: Any) -> Any:
    """Returns the array with the weak type of `aval`, and with its sharding over explicit mesh axes."""
    if any(aval.sharding.spec):
        array = jax.sharding.reshard(array, aval.sharding)
    return converted(array, aval.dtype, True) if aval.weak_type else array


def compilation_key(eqn: JaxprEqn) -> Hashable:
    """Returns a key that is equal for equations that compile to the same program."""
    return eqn.primitive, tuple(eqn.params.items()), tuple(atom.aval for atom in eqn.invars)


@guarded
def manual_axes(eqn: JaxprEqn) -> tuple[str, ...]:
    """Returns the axes that a `shard_map` maps over, in the mesh's order."""
    manual = eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]
    return tuple(axis for axis in eqn.params["mesh"].axis_names if axis in manual)


@guarded
def solver_of(eqn: JaxprEqn) -> SubJaxpr | None:
    """Returns the body that a linear solve or a linear map runs, and None for any other equation."""
    positions = range(len(eqn.invars))
    if eqn.primitive.name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        feeds = [*positions[start : start + counts.solve], *positions[sum(counts) :]]
        return as_body(eqn.params["jaxprs"].solve, "solve", feeds)
    if eqn.primitive.name in ("linear_map", "linear_solve"):
        # Ours and Lineax's have no Jaxpr until they are lowered.
        traced = jax.make_jaxpr(lambda *operands: eqn.primitive.impl(*operands, **eqn.params))
        return as_body(traced(*(atom.aval for atom in eqn.invars)), "solve", positions)
    return None


def computing_parameters(eqn: JaxprEqn) -> dict[str, Any]:
    """Returns the parameters and settings that decide what an equation computes."""
    ignored = _NOT_COMPUTATION.get(eqn.primitive.name, ())
    params = {key: value for key, value in eqn.params.items() if key not in ignored}
    hijax_primitive = params.pop("_prim", None)
    if hijax_primitive:
        params |= {"class": type(hijax_primitive), **hijax_primitive.params}
    partitionable, compute_type = _settings(eqn.ctx)
    if eqn.primitive.name.startswith(("random_", "threefry")):
        params["partitionable"] = partitionable
    if eqn.primitive.name == "ffi_call":
        narrow_integers = _narrow_integers(params["attributes"])
        if narrow_integers:
            params["attribute dtypes"] = narrow_integers
    if compute_type:
        params["compute_type"] = compute_type
    if eqn.ctx.xla_metadata:
        params["xla_metadata"] = eqn.ctx.xla_metadata
    return params


def _narrow_integers(attributes: Iterable[tuple[str, Any]]) -> tuple[tuple[str, np.dtype], ...]:
    """Returns the name and dtype of each integer attribute of a foreign call that is not an int64.

    A foreign function sees the width of an integer, and a Python int reaches it as an int64.
    """
    dtypes = [(name, value.dtype) for name, value in attributes if isinstance(value, np.integer)]
    return tuple((name, dtype) for name, dtype in dtypes if dtype != np.int64)


def may_be_code(parameter: object) -> bool:
    """Returns whether a parameter is a function, or a sequence that holds one."""
    if type(parameter) in (tuple, list):
        return any(map(may_be_code, parameter))  # type: ignore[call-overload]
    return isinstance(parameter, WrappedFun) or (callable(parameter) and not isinstance(parameter, type))


@guarded
def outermost_params(traced: jax.stages.Traced) -> dict[str, Any]:
    """Returns the parameters of the `jit` that was traced, which is the only one that can have `compiler_options`."""
    return {**traced._params, "compiler_options": dict(traced._params["compiler_options_kvs"])}


def blank_equation(name: str) -> JaxprEqn:
    """Returns an equation of a new primitive, with no operands, results or source."""
    return public_core.new_jaxpr_eqn([], [], Primitive(name), {}, public_core.no_effects)


@functools.lru_cache(maxsize=64)
@guarded
def _settings(context: Any) -> tuple[bool, str | None]:
    """Returns the settings `threefry_partitionable` and `compute_type` that an equation was traced under."""
    if not hasattr(context, "configs"):
        return context.threefry_partitionable, context.compute_type
    values = dict(zip(config.jaxpr_eqn_ctx_names(), context.configs, strict=True))
    return values["jax_threefry_partitionable"], values["compute_on_context_manager"]


def whole_tracebacks() -> AbstractContextManager[None]:
    """Returns a context in which JAX leaves its own frames in the tracebacks of exceptions."""
    return config.traceback_filtering("off")


def has_effects(eqn: JaxprEqn) -> bool:
    """Returns whether an equation has side effects.

    JAX lists the use of a named axis as an effect. That does not count here, since it can happen in any order.
    """
    return bool(eqn.effects) and any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


@guarded
def placements(params: Mapping[str, Any], side: str) -> list[Any]:
    """Returns the sharding and layout that a `jit` asks of each operand (`"in"`) or result (`"out"`), or None."""
    requests: list[Any] = []
    for sharding, layout in zip(params[f"{side}_shardings"], params[f"{side}_layouts"], strict=True):
        is_specified = isinstance(sharding, jax.sharding.Sharding) or layout
        requests.append((sharding, layout) if is_specified else None)
    return requests


def stand_in(value: object) -> object:
    """Returns a picklable substitute for a JAX object, without source positions. Other values stay as they are."""
    if isinstance(value, WrappedFun):
        return value.f, value.transforms, value.params
    if isinstance(value, jax.stages.Traced):
        return value.jaxpr, value.in_tree, value.out_tree
    if isinstance(value, jax.tree_util.PyTreeDef):
        return "tree", value.node_data(), value.children()
    if isinstance(value, jax.Device):
        return f"{value.platform}:{value.id}"
    if isinstance(value, jax.sharding.Mesh):
        return value.abstract_mesh, value.devices.tolist()
    if isinstance(value, public_core.DebugInfo | SourceInfo | source_info_util.Traceback):
        return None
    if isinstance(value, Primitive):
        return value.name
    if isinstance(value, jax.core.AbstractValue | jax.sharding.AbstractMesh | jax.sharding.PartitionSpec):
        return repr(value)
    return value


def without_refs(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns a Jaxpr with plain values in place of refs. Refs among the inputs come back as further outputs."""
    return discharge.discharge_state(jaxpr) if _uses_refs(opened(jaxpr)) else jaxpr  # type: ignore[arg-type]


def _uses_refs(jaxpr: Jaxpr) -> bool:
    if any(isinstance(var.aval, jax.ref.AbstractRef) for var in jaxpr.invars):
        return True
    ref_effects = (state_types.RefEffect, core.InternalMutableArrayEffect)
    for eqn in jaxpr.eqns:
        if any(isinstance(effect, ref_effects) for effect in eqn.effects):
            return True
    return False

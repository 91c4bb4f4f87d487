"""Running single equations, and telling what in them is the computation."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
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

# Names, what a body's wiring says anyway, and the thunks that hold derivative rules.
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
    """It donates nothing, so the operands can be looked at afterwards."""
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


def like(values: np.ndarray, array: Any) -> Any:
    """With the same weak type and sharding, so that an equation takes it in place of `array`."""
    placed = jax.device_put(values, array.sharding if isinstance(array, jax.Array) and array.committed else None)
    return converted(placed, placed.dtype, jax.typeof(array).weak_type)


def typed_as(array: Any, aval: Any) -> Any:
    """With the weak type of `aval` and, inside `shard_map`, its layout over the explicit axes."""
    if any(aval.sharding.spec):
        array = jax.sharding.reshard(array, aval.sharding)
    return converted(array, aval.dtype, True) if aval.weak_type else array


def likeness(eqn: JaxprEqn) -> Hashable:
    """Equal for equations that compile to the same program."""
    return eqn.primitive, tuple(eqn.params.items()), tuple(atom.aval for atom in eqn.invars)


@guarded
def manual_axes(eqn: JaxprEqn) -> tuple[str, ...]:
    """Those that a `shard_map` maps over, in the mesh's order."""
    manual = eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]
    return tuple(axis for axis in eqn.params["mesh"].axis_names if axis in manual)


@guarded
def solver_of(eqn: JaxprEqn) -> SubJaxpr | None:
    """The body that a linear solve or a linear map runs. Lineax's has no Jaxpr until it is lowered."""
    positions = range(len(eqn.invars))
    if eqn.primitive.name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        feeds = [*positions[start : start + counts.solve], *positions[sum(counts) :]]
        return as_body(eqn.params["jaxprs"].solve, "solve", feeds)
    if eqn.primitive.name in ("linear_map", "linear_solve"):
        traced = jax.make_jaxpr(lambda *operands: eqn.primitive.impl(*operands, **eqn.params))
        return as_body(traced(*(atom.aval for atom in eqn.invars)), "solve", positions)
    return None


def computing_parameters(eqn: JaxprEqn) -> dict[str, Any]:
    ignored = _NOT_COMPUTATION.get(eqn.primitive.name, ())
    params = {key: value for key, value in eqn.params.items() if key not in ignored}
    if prim := params.pop("_prim", None):
        params |= {"class": type(prim), **prim.params}
    partitionable, compute_type = _settings(eqn.ctx)
    if eqn.primitive.name.startswith(("random_", "threefry")):
        params["partitionable"] = partitionable
    if eqn.primitive.name == "ffi_call" and (narrow := _narrow_integers(params["attributes"])):
        params["attribute dtypes"] = narrow
    settings = {"compute_type": compute_type, "xla_metadata": eqn.ctx.xla_metadata}
    return params | {key: value for key, value in settings.items() if value}


def _narrow_integers(attributes: Iterable[tuple[str, Any]]) -> tuple[tuple[str, np.dtype], ...]:
    """Elsewhere an integer parameter is only a number. A Python int reaches a foreign function as an int64."""
    return tuple((key, v.dtype) for key, v in attributes if isinstance(v, np.integer) and v.dtype != np.int64)


def may_be_code(parameter: object) -> bool:
    """Whether it is a function, or holds one."""
    if type(parameter) in (tuple, list):
        return any(map(may_be_code, parameter))  # type: ignore[call-overload]
    return isinstance(parameter, WrappedFun) or (callable(parameter) and not isinstance(parameter, type))


@guarded
def outermost_params(traced: jax.stages.Traced) -> dict[str, Any]:
    """Those of the `jit` that was traced. Only it can have `compiler_options`."""
    return {**traced._params, "compiler_options": dict(traced._params["compiler_options_kvs"])}


def blank_equation(name: str) -> JaxprEqn:
    """It has no operands, results or source."""
    return public_core.new_jaxpr_eqn([], [], Primitive(name), {}, public_core.no_effects)


@functools.lru_cache(maxsize=64)
@guarded
def _settings(context: Any) -> tuple[bool, str | None]:
    if not hasattr(context, "configs"):
        return context.threefry_partitionable, context.compute_type
    values = dict(zip(config.jaxpr_eqn_ctx_names(), context.configs, strict=True))
    return values["jax_threefry_partitionable"], values["compute_on_context_manager"]


def whole_tracebacks() -> AbstractContextManager[None]:
    return config.traceback_filtering("off")


def has_effects(eqn: JaxprEqn) -> bool:
    """Naming a mapped axis is listed among them, but can be done in any order."""
    return bool(eqn.effects) and any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


@guarded
def placements(params: Mapping[str, Any], side: str) -> list[Any]:
    """What a `jit` asks of each operand (`"in"`) or result (`"out"`). None if nothing."""
    pairs = zip(params[f"{side}_shardings"], params[f"{side}_layouts"], strict=True)
    return [(s, layout) if isinstance(s, jax.sharding.Sharding) or layout else None for s, layout in pairs]


def stand_in(value: object) -> object:
    """For JAX's objects that cannot be pickled or that hold source positions: what matters of them."""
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
    """Each ref becomes a plain value. Refs among the inputs come back as further outputs."""
    inner = opened(jaxpr)
    has_refs = any(isinstance(var.aval, jax.ref.AbstractRef) for var in inner.invars) or any(
        isinstance(effect, state_types.RefEffect | core.InternalMutableArrayEffect)
        for eqn in inner.eqns
        for effect in eqn.effects
    )
    return discharge.discharge_state(jaxpr) if has_refs else jaxpr  # type: ignore[arg-type]

"""Reading and copying Jaxprs. On JAX 0.10 a closed Jaxpr wraps an open one; on 0.12 they are one class."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import new_source_info

from jaxloupe._compat.private import guarded, private_module
from jaxloupe._compat.shardings import differing_axes
from jaxloupe._compat.versions import public_core
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.order import post_order

dtypes = private_module("jax._src.dtypes")
partial_eval = private_module("jax._src.interpreters.partial_eval")

T = TypeVar("T")
AnyJaxpr = Jaxpr | ClosedJaxpr
_HOLDERS = (tuple, list, Jaxpr, ClosedJaxpr)


class SubJaxpr(NamedTuple):
    """A body of an equation. `feeds[i]` is the operand that becomes its input `i`, where that is known."""

    role: str
    jaxpr: Jaxpr
    feeds: Sequence[int] | None
    constants: Sequence[Any] = ()


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def constants_of(jaxpr: AnyJaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def as_body(jaxpr: AnyJaxpr, role: str = "", feeds: Sequence[int] | None = None) -> SubJaxpr:
    return SubJaxpr(role, opened(jaxpr), feeds, constants_of(jaxpr))


def _jaxprs_in(role: str, value: Any) -> Iterator[tuple[str, AnyJaxpr]]:
    if isinstance(value, AnyJaxpr):
        yield role, value
    elif isinstance(value, (tuple, list)):
        for i, item in enumerate(value):
            if isinstance(item, _HOLDERS):
                yield from _jaxprs_in(value._fields[i] if hasattr(value, "_fields") else f"{role} {i}", item)


def has_jaxpr(parameter: object) -> bool:
    return any(_jaxprs_in("", parameter))


def sub_jaxprs(primitive: str, params: Mapping[str, Any], operand_count: int) -> list[SubJaxpr]:
    """Every Jaxpr among the parameters of a primitive, known to us or not."""
    if primitive in traits.ONLY_NUMBERS:
        return []
    operands = range(operand_count)
    if primitive == "while":
        first_body_const = params["cond_nconsts"]
        first_carry = first_body_const + params["body_nconsts"]
        cond_feeds = [*operands[:first_body_const], *operands[first_carry:]]
        return [
            as_body(params["cond_jaxpr"], "cond", cond_feeds),
            as_body(params["body_jaxpr"], "body", operands[first_body_const:]),
        ]
    if primitive == "cond":
        return [as_body(b, f"branch {i}", operands[1:]) for i, b in enumerate(params["branches"])]
    found = []
    for key, value in [("jaxpr", params["jaxpr"])] if primitive == "jit" else params.items():
        for role, jaxpr in _jaxprs_in(key, value):
            in_order = primitive in traits.PASS_OPERANDS_IN_ORDER and len(opened(jaxpr).invars) == operand_count
            role = "body" if role in ("jaxpr", "call_jaxpr", "call") else role.removesuffix("_jaxpr")
            found.append(as_body(jaxpr, role, operands if in_order else None))
    return found


def bodies_of(eqn: JaxprEqn) -> list[SubJaxpr]:
    if "_prim" in eqn.params:
        return _expanded(eqn)
    return sub_jaxprs(eqn.primitive.name, eqn.params, len(eqn.invars))


@guarded
def _expanded(eqn: JaxprEqn) -> list[SubJaxpr]:
    """A hijax primitive keeps its Jaxprs to itself, so its body is what it expands to."""
    inputs: list[Any] = [Var(operand.aval) for operand in eqn.invars]
    outputs = [Var(result.aval) for result in eqn.outvars]
    alone = eqn.replace(invars=inputs, outvars=outputs, source_info=new_source_info())
    debug = public_core.DebugInfo("jaxloupe", operation_name(eqn), None, None)
    high = Jaxpr([], inputs, outputs, [alone], eqn.effects, debug, True)
    try:
        low = partial_eval.lower_jaxpr2(ClosedJaxpr(high, ()))
    except NotImplementedError:
        return []
    return [as_body(low, "body", range(len(inputs)) if len(opened(low).invars) == len(inputs) else None)]


def evaluate(
    body: SubJaxpr,
    inputs: Sequence[T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
    literal: Callable[[Literal], T],
    values: dict[Any, T] | None = None,
) -> list[T]:
    """The one walk along a body's wires, for values of any sort. `values` is filled with that of each variable."""
    jaxpr, known = body.jaxpr, {} if values is None else values
    known.update(zip(jaxpr.constvars, body.constants, strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))
    for eqn in jaxpr.eqns:
        operands = [literal(atom) if isinstance(atom, Literal) else known[atom] for atom in eqn.invars]
        known.update(zip(eqn.outvars, apply(eqn, operands), strict=True))
    return [literal(atom) if isinstance(atom, Literal) else known[atom] for atom in jaxpr.outvars]


def nested(jaxpr: AnyJaxpr) -> Iterator[SubJaxpr]:
    """The one walk into bodies: each at any depth once, after those that it calls, and `jaxpr` last."""

    def callees(body: SubJaxpr) -> list[SubJaxpr]:
        calls = [eqn for eqn in body.jaxpr.eqns if eqn.primitive.name not in traits.ONLY_NUMBERS]
        return [inner for eqn in calls for inner in sub_jaxprs(eqn.primitive.name, eqn.params, len(eqn.invars))]

    return post_order([as_body(jaxpr)], callees, lambda body: (id(body.jaxpr), *map(id, body.constants)))


def equations_in(*jaxprs: AnyJaxpr) -> Iterator[JaxprEqn]:
    return (eqn for jaxpr in jaxprs for body in nested(jaxpr) for eqn in body.jaxpr.eqns)


def operation_name(eqn: JaxprEqn) -> str:
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def parameters_of(eqn: JaxprEqn) -> Mapping[str, Any]:
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def is_inlined_while_tracing(params: Mapping[str, Any]) -> bool:
    """Whether a `jit` leaves no equation of its own, as most of `jax.numpy` does not."""
    inline = params.get("inline", False)
    return inline is True or getattr(inline, "_name_", "") == "JAX_EARLY"


@guarded
def loop_operand_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a loop's operands are constants, and how many are carried. The rest are scanned over."""
    params = eqn.params
    if eqn.primitive.name != "scan":
        return params["cond_nconsts"] + params["body_nconsts"], len(eqn.outvars)
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


@guarded
def body_repeats(eqn: JaxprEqn) -> Sequence[Any] | None:
    """The lengths over which a scan, a map over devices or a Pallas grid runs its body. Some may not be ints."""
    params = eqn.params
    if eqn.primitive.name == "shard_map":
        return [params["mesh"].shape[axis] for axis in params.get("newly_manual_axes", params.get("manual_axes", ()))]
    if eqn.primitive.name == "pallas_call":
        return params["grid_mapping"].grid
    return [params["length"]] if eqn.primitive.name == "scan" else None


def input_names(jaxpr: Jaxpr) -> Sequence[str]:
    names = jaxpr.debug_info.arg_names
    return names if names is not None and len(names) == len(jaxpr.invars) else [""] * len(jaxpr.invars)


def function_name(jaxpr: Jaxpr) -> str:
    return (jaxpr.debug_info.func_src_info or "").partition(" at ")[0]


def definition_of(jaxpr: Jaxpr) -> tuple[str, int] | None:
    """The file and line of the function that was traced."""
    file, _, line = (jaxpr.debug_info.func_src_info or "").partition(" at ")[2].rpartition(":")
    return (file, int(line)) if line.isdigit() else None


def array_type(aval: Any) -> ArrayType:
    if not isinstance(aval, jax.core.ShapedArray):
        inner = getattr(aval, "inner_aval", None)
        held = ArrayType("") if inner is None else array_type(inner)
        return dataclasses.replace(held, own_name=aval.str_short(short_dtypes=True))
    return ArrayType(
        dtypes.short_dtype_name(aval.dtype).replace("void", "float0"),
        tuple(length if isinstance(length, int) else str(length) for length in aval.shape),
        aval.weak_type,
        tuple(spec) if any(spec := aval.sharding.spec) else (),
        "host" if aval.memory_space == jax.memory.Space.Host else "device",
        mesh_axes=() if (mesh := aval.sharding.mesh).empty or mesh.auto_axes else tuple(map(str, mesh.axis_names)),
        varying=() if mesh.empty else differing_axes(aval),
    )


def data_of(constant: Any) -> Any:
    """JAX wraps NumPy's data to give it a weak type."""
    return constant if isinstance(constant, jax.core.Tracer) else getattr(constant, "val", constant)


def with_source_info(
    jaxpr: AnyJaxpr,
    source_info_of: Callable[[JaxprEqn], Any],
    params_of: Callable[[JaxprEqn], Mapping[str, Any]] = lambda eqn: eqn.params,
) -> Any:
    """A copy in which each equation, at any depth, has new source info. Shared bodies stay shared."""
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, tuple | list):
            if not has_jaxpr(value):
                return value
            items = [copy(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not isinstance(value, AnyJaxpr):
            return value
        if id(value) not in copies:
            if isinstance(value, Jaxpr):
                copies[id(value)] = value.replace(eqns=[copy_eqn(eqn) for eqn in value.eqns])
            else:
                copies[id(value)] = value.replace(jaxpr=copy(value.jaxpr))
        return copies[id(value)]

    def copy_eqn(eqn: JaxprEqn) -> JaxprEqn:
        params = dict(params_of(eqn))
        if eqn.primitive.name not in traits.ONLY_NUMBERS:
            params = {key: copy(value) for key, value in params.items()}
        return eqn.replace(params=params, source_info=source_info_of(eqn))

    return copy(jaxpr)


@guarded
def with_names(jaxpr: AnyJaxpr, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    inner = opened(jaxpr)
    debug = inner.debug_info._replace(arg_names=tuple(inputs), result_paths=tuple(outputs))
    renamed = inner.replace(debug_info=debug)
    return renamed if inner is jaxpr else jaxpr.replace(jaxpr=renamed)


@guarded
def with_outputs(jaxpr: AnyJaxpr, outputs: Sequence[Any]) -> Any:
    """Returns a copy that gives these variables, without the equations that neither they nor an effect need."""
    inner = opened(jaxpr)
    needed, kept = set(map(id, outputs)), []
    for eqn in reversed(inner.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            kept.append(eqn)
            needed.update(map(id, eqn.invars))
    debug = inner.debug_info._replace(result_paths=("",) * len(outputs))
    cut = inner.replace(eqns=kept[::-1], outvars=list(outputs), debug_info=debug)
    return cut if inner is jaxpr else jaxpr.replace(jaxpr=cut)


@dataclasses.dataclass(frozen=True)
class Comment:
    """Takes the place of an equation's traceback, which the printer hands back with each line."""

    equation: int
    text: str

    def raw_frames(self) -> tuple[list[Any], list[int]]:
        """Before JAX 0.10 the printer hands back a frame instead, so the comment goes in the name of one."""
        name = f"{self.equation} {self.text}"
        return [(lambda: None).__code__.replace(co_filename="<comment>", co_name=name, co_qualname=name)], [0]


def _comment(source: Any) -> Any:
    if getattr(source, "file_name", None) != "<comment>":
        return source
    equation, _, text = source.function_name.partition(" ")
    return Comment(int(equation), text)


@guarded
def printed_with_sources(jaxpr: AnyJaxpr) -> Iterator[tuple[str, list[Any]]]:
    """JAX's listing with one equation a line, each line with the tracebacks of the equations it shows."""
    spans: list[list[tuple[int, int, Any]]] = []
    text = jaxpr.pretty_print(use_color=False, source_map=spans)
    for index, line in enumerate(text.split("\n")):
        own = sorted(spans[index] if index < len(spans) else [], key=lambda span: span[0])
        found = [(start, end, _comment(source)) for start, end, source in own]
        # The printer puts a short Jaxpr on one line.
        inline = [span for span in found if line[: span[0]].endswith((" let ", "; "))]
        if len(inline) < 2 or any(left[1] > right[0] for left, right in itertools.pairwise(inline)):
            yield line, [source for _, _, source in found]
            continue
        indent = " " * (len(line) - len(line.lstrip()))
        yield line[: inline[0][0]].rstrip(), [span[2] for span in found if span not in inline]
        for start, end, source in inline:
            yield f"{indent}    {line[start:end]}", [source]
        yield f"{indent} {line[inline[-1][1] :]}", []

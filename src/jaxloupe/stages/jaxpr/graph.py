"""A Jaxpr as a graph."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxloupe._compat import equations, jaxprs, stacks
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.origins import OriginReader
from jaxloupe.capture.recorder import CallTag
from jaxloupe.core import traits
from jaxloupe.core.graph import UNKNOWN_TRIPS, Body, Node, Operand, Port, Region, Scalar
from jaxloupe.core.paths import Path, parse_path
from jaxloupe.stages.annotations import annotate_jaxpr, argument_notes, placed
from jaxloupe.stages.jaxpr.attributes import attributes_of

# Of these primitives' bodies, the others are kept for differentiation.
_RUNNING_ROLE = {"custom_linear_solve": "solve", "linear_call": "callee"}
_NEVER_SYMBOLIC = {int, bool, str, type(None)}


def jaxpr_graph(capture: Capture) -> Region:
    return graph_maker(capture, has_probes=True)()


def graph_maker(capture: Capture, *, has_probes: bool) -> Callable[[], Region]:
    """It holds the Jaxpr, but none of the tracers that the function closed over."""
    closed, origins, name = capture.traced.jaxpr, capture.origins, capture.name
    # Tracers that the function closes over come before its arguments, and have only a name.
    closed_over = capture.inputs[: len(capture.inputs) - len(capture.input_paths)]
    inputs = [*((name,) for name in closed_over), *capture.input_paths]
    outputs, notes = capture.outputs, argument_notes(capture)

    @np.errstate(over="ignore")  # A literal that is too large for its type becomes inf.
    def make() -> Region:
        builder = _RegionBuilder(closed, origins, has_probes)
        main = builder.region(jaxprs.as_body(closed), name, inputs)
        annotate_jaxpr(main, notes)
        for output, result, var in zip(outputs, main.results, closed.outvars, strict=True):
            main.add(Node("output", "output", (builder.type_of(var.aval),), (result,), output, path=parse_path(output)))
        return main

    return make


class _RegionBuilder:
    def __init__(self, main: jaxprs.AnyJaxpr, origins: OriginReader, has_probes: bool) -> None:
        self._origin_of, self._has_probes = origins.of, has_probes
        self._top_level = set(map(id, main.eqns))
        self.type_of, self._traced_in = functools.cache(jaxprs.array_type), functools.cache(_traced_in)
        self._regions: dict[tuple[object, ...], Region] = {}

    def region(self, body: jaxprs.SubJaxpr, name: str, input_paths: Sequence[Path]) -> Region:
        region, numbers = Region(name), itertools.count()

        def constant(aval: Any, value: Any) -> Operand:
            types, params = (self.type_of(aval),), {"value": value}
            return Port(region.add(Node("constant", "constant", types, name=f"const{next(numbers)}", params=params)))

        def literal(atom: Literal) -> Operand:
            return constant(atom.aval, atom.val) if getattr(atom.aval, "shape", ()) else self._scalar(atom)

        def apply(eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
            if not self._has_probes and eqn.primitive.name == traits.PROBE:
                return operands
            index = region.add(self._node(eqn, tuple(operands)))
            return [Port(index, position) for position in range(len(eqn.outvars))]

        for var, path in zip(body.jaxpr.invars, input_paths, strict=True):
            node = Node("input", "input", (self.type_of(var.aval),), name="".join(path), path=path)
            region.inputs.append(region.add(node))
        constants = [
            constant(var.aval, value) for var, value in itertools.zip_longest(body.jaxpr.constvars, body.constants)
        ]
        inputs: list[Operand] = [*map(Port, region.inputs)]
        region.results = tuple(jaxprs.evaluate(body._replace(constants=constants), inputs, apply, literal))
        return region

    def _node(self, eqn: JaxprEqn, operands: tuple[Operand, ...]) -> Node:
        op, params = jaxprs.operation_name(eqn), jaxprs.parameters_of(eqn)
        # Most equations have no parameter that is set, and a large program has a great many of them.
        is_bare = not any(value is not None for value in eqn.params.values())
        found = [] if is_bare else jaxprs.bodies_of(eqn)
        name = params.get("name")
        if not isinstance(name, str):
            name = jaxprs.function_name(found[0].jaxpr) if op in traits.CUSTOM_DERIVATIVES else ""
        bodies = []
        for number, body in enumerate(found):
            key = body.jaxpr, *map(id, body.constants)
            if key not in self._regions:
                names = _scan_input_names(eqn) if op == "scan" else jaxprs.input_names(body.jaxpr)
                self._regions[key] = self.region(body, name or f"{op} {body.role}", [*map(parse_path, names)])
            bodies.append(_as_it_runs(Body(body.role, self._regions[key], body.feeds), eqn, number, len(found)))
        concrete = (
            {} if is_bare else {key: own for key, value in params.items() if (own := _concrete(value)) is not value}
        )
        types = tuple([self.type_of(var.aval) for var in eqn.outvars])
        return Node(
            "operation",
            op,
            (placed(types[0], params.get("sharding")),) if op == "sharding_constraint" else types,
            operands,
            name,
            () if is_bare or op == traits.PROBE else attributes_of(op, params),
            self._origin_of(eqn, id(eqn) not in self._top_level),
            tuple(bodies),
            op,
            {**params, **concrete} if concrete else params,
            bool(concrete),
            equations.has_effects(eqn),
            id(eqn),
            traced_in=self._traced_in(stacks.source_of(eqn)[1]),
        )

    def _scalar(self, literal: Literal) -> Scalar:
        own, dtype = self.type_of(literal.aval), getattr(literal.aval, "dtype", None)
        if isinstance(dtype, np.dtype) and dtype.names is None:
            # Printed in its own precision, 0.1 is not 0.10000000149011612.
            scalar = Scalar(np.asarray(jaxprs.data_of(literal.val)).astype(dtype)[()])
        else:
            scalar = Scalar(own.text)
        scalar.dtype = own.dtype
        return scalar


def _traced_in(entries: tuple[Any, ...]) -> tuple[tuple[str, int], ...]:
    calls = ((tag.primitive, id(tag)) for tag in entries if isinstance(tag, CallTag))
    return (*[("vmap", 0)] * stacks.vmaps_in(entries), *calls)


def _as_it_runs(body: Body, eqn: JaxprEqn, number: int, count: int) -> Body:
    op = jaxprs.operation_name(eqn)
    if op in traits.LOOPS:
        fixed, carried = jaxprs.loop_operand_counts(eqn)
        first = list(body.feeds or ()).index(fixed) if carried else 0
        body = body._replace(carried=range(first, first + carried))
    if op == "while":
        return body._replace(doubt=UNKNOWN_TRIPS)
    if op == "cond":
        choices = eqn.params.get("branches_platforms")
        return body._replace(platforms=frozenset(choices[number] or ())) if choices else body
    if op in _RUNNING_ROLE:
        return body._replace(runs=int(body.role == _RUNNING_ROLE[op]))
    if (repeats := jaxprs.body_repeats(eqn)) is not None:
        known = [length for length in repeats if isinstance(length, int)]
        return body._replace(runs=math.prod(known), doubt=UNKNOWN_TRIPS * (len(known) < len(repeats)))
    return body if count == 1 and body.feeds is not None else body._replace(doubt=f"the bodies of {op} count once")


def _concrete(value: Any) -> Any:
    """With 1 for each symbolic length. `value` itself if it has none."""
    if type(value) in _NEVER_SYMBOLIC:
        return value
    if type(value) is not tuple:
        return 1 if jax.export.is_symbolic_dim(value) else value
    items = tuple(map(_concrete, value))
    return value if all(map(operator.is_, items, value)) else items


def _scan_input_names(scan: JaxprEqn) -> list[str]:
    consts, carried = jaxprs.loop_operand_counts(scan)
    return ["fixed"] * consts + ["carry"] * carried + ["slice"] * (len(scan.invars) - consts - carried)

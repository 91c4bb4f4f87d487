"""From a Jaxpr to terms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs, stacks
from jaxloupe.analysis.diff.targets import path_in, with_targets
from jaxloupe.analysis.diff.terms import (
    Block,
    Constant,
    Described,
    Occurrence,
    Result,
    Term,
    Value,
    fingerprint_of,
    without_leftovers,
)
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.derivatives import DERIVATIVES, Rules, rules_of
from jaxloupe.capture.object_texts import UNSEEN, ObjectTexts, Reading, has_unseen, unseen
from jaxloupe.capture.outside_code import OutsideCode
from jaxloupe.core import traits
from jaxloupe.errors import JaxloupeError
from jaxloupe.pytree.groups.marks import row_owners

RULE = "derivative rule"

_MAX_TERMS = 3_000_000


def terms_of(
    capture: Capture, derivatives: int = DERIVATIVES, digest_of: Callable[[list[Term]], str] = fingerprint_of
) -> list[Term]:
    """`digest_of` sums up a derivative rule, or another Jaxpr that is a parameter."""
    with capture.config.applied(), jax.core.eval_context():
        code = capture.outside_code
        shared = _Shared(code, capture.constant_digests | code.constants, list(code.readings()), {}, digest_of)
        flattener = _Flattener(shared, derivatives)
        terms = flattener.whole(capture.traced.jaxpr, capture.inputs, capture.outputs)
    options = equations.outermost_params(capture.traced)["compiler_options"]
    return with_targets(terms, capture.nnx_inputs) + _option_terms(options)


def _option_terms(options: Mapping[str, Any]) -> list[Term]:
    op = "compiler_options"
    return [
        Term(op, {"option": key}, (repr(value),), [], Block(), Occurrence(equations.blank_equation(op), None), key)
        for key, value in sorted(options.items())
    ]


class _Shared(NamedTuple):
    """Between a program and its rules."""

    code: OutsideCode
    constant_digests: Mapping[int, str]
    readings: list[Reading]
    refs: dict[str, dict[int, tuple[int, Any]]]
    """Those that look alike, numbered in the order of first use."""
    digest_of: Callable[[list[Term]], str]


class _Context(NamedTuple):
    scope: Block
    caller: Occurrence | None = None
    is_differentiated: bool = False
    is_overridden: bool = False
    """Whether an outer custom rule stands for all derivatives here."""


class _Flattener:
    def __init__(self, shared: _Shared, derivatives: int) -> None:
        self._shared, self._derivatives = shared, derivatives
        jaxpr_text = functools.partial(_jaxpr_text, shared=shared, derivatives=derivatives)
        self._texts = ObjectTexts(jaxpr_text, shared.code.packages, shared.readings)
        self._texts_now = ObjectTexts(None, shared.code.packages)
        self._type_text = functools.cache(_type_text)
        self._parameters: dict[int, tuple[JaxprEqn, dict[str, str]]] = {}
        self._rules: dict[int, str] = {}
        self._terms: list[Term] = []
        self._last_effect: Term | None = None

    def whole(self, jaxpr: jaxprs.AnyJaxpr, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> list[Term]:
        inner, scope = jaxprs.opened(jaxpr), Block()

        def end(op: str, position: int, atom: Any, operands: list[Value], names: Sequence[str]) -> Result:
            types = (self._type_text(atom.aval) + " (weak)" * getattr(atom.aval, "weak_type", False),)
            name = names[position] if names else ""
            # Under which key a result is returned is behaviour. The name of an NNX argument that it updates is not.
            params = {"position": str(position), "path": path_in(name) if operands else ""}
            return Result(self._add(Term(op, params, types, operands, scope, name=name)))

        given: list[Value] = [end("input", i, var, [], inputs) for i, var in enumerate(inner.invars)]
        results = self._body(jaxprs.as_body(jaxpr), given, _Context(scope))
        for position, (atom, result) in enumerate(zip(inner.outvars, results, strict=True)):
            end("output", position, atom, [result], outputs)
        return without_leftovers(self._terms)

    def _add(self, term: Term) -> Term:
        if len(self._terms) >= _MAX_TERMS:
            raise JaxloupeError(f"With its jitted calls spread out, the program has over {_MAX_TERMS:,} operations.")
        self._terms.append(term)
        return term

    def _body(self, body: jaxprs.SubJaxpr, inputs: Sequence[Value], context: _Context) -> list[Value]:
        constants = [
            self._constant(value, var.aval) for var, value in zip(body.jaxpr.constvars, body.constants, strict=True)
        ]
        return jaxprs.evaluate(
            body._replace(constants=constants),
            inputs,
            lambda eqn, operands: self._equation(eqn, operands, context),
            lambda literal: self._constant(literal.val, literal.aval),
        )

    def _constant(self, value: Any, aval: Any) -> Constant:
        data, dtype = jaxprs.data_of(value), getattr(aval, "dtype", None)
        is_plain = isinstance(aval, jax.core.ShapedArray) and isinstance(dtype, np.dtype) and dtype.names is None
        if is_plain and not aval.shape and not isinstance(value, jax.core.Tracer):
            return _scalar(data, dtype)
        known = self._shared.constant_digests.get(id(value))
        text = self._type_text(aval)
        digest = f"{text}{known or self._texts.of(data)}"
        if isinstance(value, jax.Ref):  # A write to one is not read from another, whatever they hold.
            alike = self._shared.refs.setdefault(digest, {})
            if number := alike.setdefault(id(value), (len(alike), value))[0]:
                digest, text = f"{digest} {number}", f"{text} #{number + 1}"
        return Constant(digest, text, data, False, row_owners(data))

    def _equation(self, eqn: JaxprEqn, operands: list[Value], context: _Context) -> list[Value]:
        op, site = jaxprs.operation_name(eqn), Occurrence(eqn, context.caller)
        if op == "convert_element_type" and (converted := _converted(eqn, operands[0])):
            return [converted]
        is_differentiated = context.is_differentiated or bool(stacks.differentiations(stacks.source_of(eqn)[1]))
        bodies, scopes = jaxprs.bodies_of(eqn), []
        if bodies:
            inside = _Context(
                context.scope, site, is_differentiated, context.is_overridden or op in traits.CUSTOM_DERIVATIVES
            )
            if op in traits.BOUNDARIES and bodies[0].feeds is not None:
                operands = self._placed(operands, eqn, "in", inside)
                return self._placed(self._body(bodies[0], operands, inside), eqn, "out", inside)
            scopes = [Block(f"{context.scope.place}/{op} {role}") for role in ("inputs", *(b.role for b in bodies))]
            operands = self._with_bodies(op, eqn, operands, bodies, scopes, inside)

        params = self._parameters_of(eqn, bodies)
        if op in traits.CUSTOM_DERIVATIVES and self._derivatives and not context.is_overridden:
            params = {**params, RULE: self._rule(eqn)}
        types, has_effects = tuple([self._type_text(var.aval) for var in eqn.outvars]), equations.has_effects(eqn)
        after = self._last_effect if has_effects else None
        term = self._add(
            Term(op, params, types, operands, context.scope, site, "", has_effects, after, is_differentiated)
        )
        if has_effects:
            self._last_effect = term
        for scope in scopes:
            scope.owner = term
        return [Result(term, position) for position in range(len(types))]

    def _with_bodies(
        self,
        op: str,
        eqn: JaxprEqn,
        operands: list[Value],
        bodies: list[jaxprs.SubJaxpr],
        scopes: list[Block],
        context: _Context,
    ) -> list[Value]:
        """What a body closes over comes in the order of first use, so it is wired through instead of numbered."""

        def bound(kind: str, position: int | str | None, aval: Any, start: list[Value]) -> Value:
            params = {} if position is None else {"position": position if isinstance(position, str) else str(position)}
            types = (self._type_text(aval),)
            return Result(self._add(Term(kind, params, types, start, scopes[0], context.caller, is_leftover=True)))

        given, own = list(operands), operands[:1] if op == "cond" else []
        if op in traits.LOOPS:
            fixed, carried = jaxprs.loop_operand_counts(eqn)
            own = [bound("carry", i, eqn.invars[fixed + i].aval, [operands[fixed + i]]) for i in range(carried)]
            sliced = zip(bodies[0].jaxpr.invars[fixed + carried :], operands[fixed + carried :], strict=False)
            given[fixed:] = own + [bound("slice", None, var.aval, [whole]) for var, whole in sliced]
        elif op == "shard_map":
            parts = zip(bodies[0].jaxpr.invars, operands, eqn.params["in_specs"], strict=True)
            given = [
                bound("shard", Described(self._texts.of(spec), str(spec)), var.aval, [whole])
                for var, whole, spec in parts
            ]
        elif op not in traits.BRANCHES | traits.REMATS:
            own, given = list(operands), []
        for body, scope in zip(bodies, scopes[1:], strict=True):
            if given and body.feeds is not None:
                inputs = [given[position] for position in body.feeds]
            else:
                inputs = [bound("parameter", i, var.aval, []) for i, var in enumerate(body.jaxpr.invars)]
            own += self._body(body, inputs, context._replace(scope=scope))
        return own

    def _placed(self, values: list[Value], eqn: JaxprEqn, side: str, context: _Context) -> list[Value]:
        """The shardings that a `jit` asks for outlive its boundary."""
        wanted = equations.placements(eqn.params, side) if eqn.primitive.name == "jit" else ()
        atoms, placed = eqn.invars if side == "in" else eqn.outvars, list(values)
        for i, placement in enumerate(wanted):
            if placement is not None:
                params, types = {"sharding": self._texts.of(placement)}, (self._type_text(atoms[i].aval),)
                term = Term(f"{side}_shardings", params, types, [values[i]], context.scope, context.caller)
                placed[i] = Result(self._add(term))
        return placed

    def _parameters_of(self, eqn: JaxprEqn, bodies: list[jaxprs.SubJaxpr]) -> dict[str, str]:
        if id(eqn) not in self._parameters:
            params = sorted(equations.computing_parameters(eqn).items())
            is_wired = bool(bodies) and "_prim" not in eqn.params
            texts = {key: self._parameter(value) for key, value in params if not (is_wired and jaxprs.has_jaxpr(value))}
            self._parameters[id(eqn)] = eqn, texts
        return self._parameters[id(eqn)][1]

    def _parameter(self, value: Any) -> str:
        if value is None:  # Most are.
            return "None"
        return self._shared.code.parameters.get(id(value)) or self._texts.of_parameter(value) or ""

    def _rule(self, eqn: JaxprEqn) -> str:
        if id(eqn) not in self._rules:
            # Inside another rule it matters only to a higher derivative, which JAX could not take either.
            unknown = unseen(eqn) if self._derivatives == DERIVATIVES else "unknown"
            self._rules[id(eqn)] = " ".join(
                _jaxpr_text(rule, self._shared, self._derivatives - 1)
                if isinstance(rule, jaxprs.AnyJaxpr)
                else rule or unknown
                for rule in self._traced_rules(eqn)
            )
        return self._rules[id(eqn)]

    def _traced_rules(self, eqn: JaxprEqn) -> Rules:
        code = self._shared.code
        if rules := code.rules.get((id(eqn), self._derivatives)):
            return rules
        return [None] if code.has_changed(eqn, self._texts_now) else rules_of(eqn)


def _jaxpr_text(jaxpr: jaxprs.AnyJaxpr, shared: _Shared, derivatives: int) -> str:
    terms = _Flattener(shared, derivatives).whole(jaxpr)
    constants = (operand.digest for term in terms for operand in term.operands if type(operand) is Constant)
    texts = (*constants, *(text for term in terms for text in term.params.values()))
    return f"#{shared.digest_of(terms)}{UNSEEN if any(map(has_unseen, texts)) else ''}"


def _type_text(aval: Any) -> str:
    own = jaxprs.array_type(aval)
    return own.text + f"@{own.sharding}" * bool(own.sharding)


@functools.cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out in Python each time.


def _scalar(value: Any, dtype: Any) -> Constant:
    with np.errstate(over="ignore"):
        scalar = np.asarray(value).astype(dtype)
    return Constant(f"{_name_of(dtype)}{scalar.tobytes().hex()}", str(scalar[()]), scalar, True)


def _converted(eqn: JaxprEqn, operand: Value) -> Value | None:
    """A Python number is cast where it is written, unless it first crosses a `jit` boundary."""
    before, after = (getattr(atom.aval, "dtype", None) for atom in (eqn.invars[0], eqn.outvars[0]))
    if eqn.params.get("sharding") is not None or not isinstance(after, np.dtype):
        return None
    if before == after:
        return operand
    is_number = type(operand) is Constant and operand.is_scalar
    if is_number and isinstance(before, np.dtype) and (before.kind, after.kind) not in _LOSSY:
        return _scalar(operand.value, after)  # type: ignore[union-attr]
    return None


_LOSSY = {(before, after) for before in "fcV" for after in "iu"} | {("c", after) for after in "fVb"}

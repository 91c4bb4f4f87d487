"""`find_nan` and `find_nonfinite`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloupe._compat import jaxprs
from jaxloupe.analysis.nans.elements import INFINITY, NAN, Index, Symptom, first_index, symptoms_of
from jaxloupe.analysis.nans.explaining import explained
from jaxloupe.analysis.nans.levels import Level, Spot
from jaxloupe.analysis.nans.report import NanReport
from jaxloupe.analysis.nans.runner import Runner
from jaxloupe.call.reach import data_and_code_parts, reachable
from jaxloupe.call.resolving import Call, resolve_call
from jaxloupe.call.running import LeftArray, Trial, check_concrete, roots_of
from jaxloupe.capture.as_jit import capture_with_inputs
from jaxloupe.capture.as_plain_call import capture_plain_call
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.recorder import Recorder
from jaxloupe.errors import JaxloupeError
from jaxloupe.run.refs import pure_body


def find_nan(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NanReport | None:
    """Runs `fun(*args, **kwargs)`, and follows the first NaN in its outputs back to the operation that made it.

    The outputs are the result and any state that the call changes, and that state is then put back. NaNs that `where`
    discards are passed over. If no output has a NaN it returns None, after one run. Otherwise the call is traced, and
    parts of it run again, with their prints and callbacks.

    Examples:
        >>> report = jl.find_nan(lambda x: jnp.log(x).sum(), jnp.array([1.0, -2.0]))
        >>> report.primitive, report.index, report.operands
        ('log', (1,), (-2.0,))
    """
    return _find("find_nan", [NAN], fun, args, kwargs)


def find_nonfinite(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NanReport | None:
    """Like `find_nan`, but it follows the first element of the outputs that is either NaN or infinite.

    Examples:
        >>> report = jl.find_nonfinite(lambda x: x * 60000 + 1, jnp.array([1, 2], "float16"))
        >>> report.primitive, report.index, report.operands
        ('mul', (1,), (2.0, 60000.0))
    """
    return _find("find_nonfinite", [NAN, INFINITY], fun, args, kwargs)


class _Sighting(NamedTuple):
    """An element of an output that is NaN or infinite."""

    output: str
    at: Index
    symptom: Symptom

    def __str__(self) -> str:
        return f"{self.output}{list(self.at)}" if self.at else self.output

    @property
    def noun(self) -> str:
        return "a NaN" if self.symptom == NAN else "an infinity"


class _Explanation(NamedTuple):
    report: NanReport
    is_of_sighting: bool
    """Whether it follows the very element that the plain call gave."""


def _find(
    job: str, symptoms: Sequence[Symptom], fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> NanReport | None:
    plain, entered = resolve_call(fun, args, kwargs, enters_jit=False), resolve_call(fun, args, kwargs)
    check_concrete(job, plain)
    may_donate = entered.jit is None or any(argument.donated for argument in entered.arguments)
    with jax.debug_nans(False), jax.debug_infs(False):
        with Trial(plain, may_donate=may_donate) as trial, np.errstate(all="ignore"):
            suspect = _first_suspect(trial.arrays_left(trial.run()), symptoms)
            if suspect is None:
                return None
            sighting = _first_sighting([(suspect.name, suspect.value)], symptoms)
            assert sighting is not None
        if entered.jit is None:
            explanation = _explain_eager_call(plain, sighting, symptoms)
        else:
            explanation = _explain(entered, *capture_with_inputs(entered), sighting, symptoms)
    if suspect.is_as_before:  # Only the trace tells whether it is an output at all.
        return explanation.report if explanation else None
    if explanation is None:
        raise JaxloupeError(
            f"{plain.name} gives {sighting.noun} in {sighting}, but none when it runs operation by operation. It was"
            " there before, or XLA's fusions round differently, or the function does not give the same result twice."
        )
    if explanation.is_of_sighting:
        return explanation.report
    doubt = (
        f"It is not sure that this is the one you saw. The plain call has {sighting.noun} in {sighting}, which it"
        " lacks when it runs operation by operation."
    )
    return dataclasses.replace(explanation.report, hint=" ".join(filter(None, [explanation.report.hint, doubt])))


def _explain_eager_call(call: Call, sighting: _Sighting, symptoms: Sequence[Symptom]) -> _Explanation | None:
    """Python's numbers and NumPy's 64-bit arrays are first held, since tracing would round them.

    If the NaN is then a constant, it was among those or was made from them, and tracing them tells where.
    """
    with np.errstate(all="ignore"):
        capture, inputs, _ = capture_plain_call(call, Recorder)
    exact = _explain(call, capture, inputs, sighting, symptoms)
    if exact is not None and exact.is_of_sighting and exact.report.primitive != "constant":
        return exact
    rounded = _explain(call, *capture_with_inputs(call), sighting, symptoms)
    return rounded if rounded is not None and rounded.is_of_sighting else exact


def _first_suspect(arrays: Iterable[LeftArray], symptoms: Sequence[Symptom]) -> LeftArray | None:
    """Returns the first array with a symptom that the call has surely made, or else the first with one at all."""
    fallback = None
    for array in arrays:
        if set(symptoms).intersection(symptoms_of(array.value)):
            if not array.is_as_before:
                return array
            fallback = fallback or array
    return fallback


def _first_sighting(outputs: Iterable[tuple[str, Any]], symptoms: Sequence[Symptom]) -> _Sighting | None:
    for name, value in outputs:
        present = [symptom for symptom in symptoms_of(value) if symptom in symptoms]
        if present:
            sightings = (_Sighting(name, first_index(symptom.test(np.asarray(value))), symptom) for symptom in present)
            return min(sightings, key=lambda sighting: sighting.at)
    return None


def _explain(
    call: Call, capture: Capture, values: Sequence[Any], sighting: _Sighting, symptoms: Sequence[Symptom]
) -> _Explanation | None:
    """Runs the traced program, and follows the sighted element, or else any like it. Returns None if there is none."""
    body = pure_body(capture.traced.jaxpr)
    inputs = jax.device_put([value[...] if isinstance(value, jax.Ref) else value for value in values])
    outputs = dict(zip(_output_names(call, capture, values), body.jaxpr.outvars, strict=True))

    def report(top: Level, sighting: _Sighting) -> NanReport:
        start = Spot(top, outputs[sighting.output], sighting.at)
        return explained(call, capture, start, sighting.symptom, str(sighting))

    def has_sighting(top: Level) -> bool:
        return sighting.symptom.shows(top.read(outputs[sighting.output]), sighting.at)

    is_output = sighting.output in outputs
    if is_output:
        top = Level(body, inputs, [outputs[sighting.output]], Runner(splits_bodies=True), capture.origins)
        if has_sighting(top):
            return _Explanation(report(top, sighting), True)
    # It may take the rounding of a body that is compiled as a whole.
    for splits_bodies in [False] if is_output else [True, False]:
        top = Level(body, inputs, body.jaxpr.outvars, Runner(splits_bodies), capture.origins)
        if is_output and has_sighting(top):
            return _Explanation(report(top, sighting), True)
        other = _first_sighting(((name, top.read(atom)) for name, atom in outputs.items()), symptoms)
        if other is not None:
            # The trace may have another name for the output, as for one in a plain object.
            return _Explanation(report(top, other), not is_output and other[1:] == sighting[1:])
    return None


def _output_names(call: Call, capture: Capture, values: Sequence[Any]) -> list[str]:
    """A pure body also returns the contents of each ref, those that it closes over first."""
    held = [*jaxprs.as_body(capture.traced.jaxpr).constants, *values]
    refs = [value for value in held if isinstance(value, jax.Ref)]
    parts = reachable(roots_of(call), data_and_code_parts) if refs else ()
    names = {id(part.value): part.name for part in parts}
    return [*capture.outputs, *(names.get(id(ref), f"ref{number}") for number, ref in enumerate(refs))]

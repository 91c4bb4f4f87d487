"""Tracing a call with marks, in such a way that its result and its NNX updates can be had from running the Jaxpr."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxloupe._compat import rebuilding
from jaxloupe.capture.call import Call
from jaxloupe.capture.capture import Capture, capture_with_inputs
from jaxloupe.capture.interception import make_call
from jaxloupe.capture.marks import LineMarker, ModuleMarker
from jaxloupe.capture.packages import own_packages
from jaxloupe.frameworks import nnx_updates


class MarkedCall(NamedTuple):
    capture: Capture
    inputs: list[Any]
    result_of: Callable[[Sequence[Any]], Any]
    """Takes the Jaxpr's outputs, and updates the NNX objects among the arguments as the call itself would."""


@contextlib.contextmanager
def marked_call(call: Call, *, marks_lines: bool) -> Iterator[MarkedCall]:
    """`result_of` is for use inside the block. Without it, the arguments stay as they are."""
    packages, recorders, outline = own_packages(call), list[ModuleMarker](), list[Any]()

    def new_recorder() -> ModuleMarker:
        recorders.append(LineMarker(packages) if marks_lines else ModuleMarker())
        return recorders[-1]

    def pure(*states: Any) -> list[Any]:
        values = crossing.entered(list(states))
        for argument, value in zip(call.arguments, values, strict=True):
            if crossing.has_nodes:
                recorders[-1].name_argument(argument.name, value)
        pairs, treedef = jax.tree.flatten_with_path(crossing.leaving(make_call(call, values)))
        is_traced = [isinstance(leaf, jax.core.Tracer) for _, leaf in pairs]
        arrays = [leaf for (_, leaf), traced in zip(pairs, is_traced, strict=True) if traced]
        names = [("state" if keys[0].idx else "result") + jax.tree_util.keystr(keys[1:]) for keys, _ in pairs]
        outline[:] = (
            treedef,
            [(n, t, None if t else leaf) for n, t, (_, leaf) in zip(names, is_traced, pairs, strict=True)],
        )
        return arrays

    def result_of(outputs: Sequence[Any]) -> Any:
        arrays, (treedef, leaves) = iter(outputs), outline
        return crossing.left(treedef.unflatten([next(arrays) if traced else leaf for _, traced, leaf in leaves]))

    with nnx_updates.crossing([argument.value for argument in call.arguments]) as crossing:
        pairs = zip(call.arguments, crossing.states, strict=True)
        arguments = [dataclasses.replace(argument, value=state, keyword=None) for argument, state in pairs]
        capture, inputs = capture_with_inputs(Call(pure, call.name, arguments), new_recorder)
        names = [name for name, traced, _ in outline[1] if traced]
        outputs = (*names, *capture.outputs[len(names) :])
        capture = dataclasses.replace(capture.including(packages), outputs=outputs)
        yield MarkedCall(capture, [*rebuilding.closed_over_tracers(capture.traced), *inputs], result_of)

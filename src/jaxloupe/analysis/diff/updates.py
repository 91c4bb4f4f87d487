"""Which NNX argument an output updates.

The new value of `target.kernel` is an output of that name. Names of arguments do not count in a comparison, so
without a mark it would equal an update of `online.kernel`.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

from jaxloupe.analysis.diff.terms import Term

UPDATED_INPUT = "updates"
"""The parameter of such an output that holds the position of the input."""

_ROOT = re.compile(r"^\w+")


def path_in(name: str) -> str:
    """Returns the name of an input or an output without its root: `.kernel` for `target.kernel`."""
    return _ROOT.sub("", name)


def _root_of(name: str) -> str:
    return name.removesuffix(path_in(name))


def mark_updates(terms: list[Term], nnx_inputs: Collection[str]) -> list[Term]:
    """Returns the terms with a mark on each output that is new state of an argument.

    It goes by names, so that it also serves for terms that were read from a pin.
    """
    positions: dict[str, str] = {}
    for term in terms:
        if term.op == "input":
            positions[term.name] = term.params["position"]
            # A variable that the call adds to a model has no input, so the model's first one stands for it.
            positions.setdefault(_root_of(term.name), term.params["position"])
    nnx_names = set(nnx_inputs)

    def mark(output: Term) -> Term:
        root = _root_of(output.name)
        # What the function returns is called `result`, and so may an argument be.
        is_returned = root == "result" and output.name not in nnx_names
        if is_returned or root not in positions:
            return output
        position = positions.get(output.name, positions[root])
        return dataclasses.replace(output, params={**output.params, UPDATED_INPUT: position})

    return [mark(term) if term.op == "output" else term for term in terms]

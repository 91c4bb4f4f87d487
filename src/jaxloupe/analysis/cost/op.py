"""What a rule is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxloupe.core.array_type import ArrayType


class Op(NamedTuple):
    """An operation under the name and with the parameters that it has in a Jaxpr."""

    name: str
    inputs: Sequence[ArrayType]
    outputs: Sequence[ArrayType]
    params: Mapping[str, Any]
    body_flops: int = 0
    """The FLOPs of one application of its reducer or combiner."""

    @property
    def size(self) -> int:
        """The number of elements in its first result."""
        return self.outputs[0].size


Count = Callable[[Op], float]


def operands_and_results(op: Op) -> int:
    return sum(array.bytes for array in (*op.inputs, *op.outputs))


class Rule(NamedTuple):
    """How to count the FLOPs of a primitive, and the bytes that it reads and writes."""

    flops: Count
    bytes: Count = operands_and_results
    doubt: Callable[[Op], str] | None = None
    """Returns why the figures are not exact for this operation, or an empty string if they are."""


def nothing(op: Op) -> int:
    return 0


NO_RULE = Rule(nothing)

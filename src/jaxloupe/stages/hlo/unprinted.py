"""The bodies that XLA leaves out when it prints an `async-start` in short, such as `reduce-scatter-start`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jaxloupe._compat.hlo import local_id
from jaxloupe.core import traits
from jaxloupe.stages.hlo.text import Definition, InstructionName, element


def unprinted_definitions(
    proto: Any, printed: Mapping[InstructionName, Definition]
) -> Iterator[tuple[InstructionName, Definition]]:
    """Yields a definition for each instruction that the listing lacks.

    Such a body has parameters and one other instruction, whose attributes are on the line of the start.
    """
    unprinted_bodies = {}
    for computation in proto.computations:
        if (computation.name, computation.instructions[0].name) not in printed:
            unprinted_bodies[computation.id] = computation
    if not unprinted_bodies:
        return
    for caller in proto.computations:
        waits = [instruction for instruction in caller.instructions if instruction.opcode in traits.WAITS]
        next_steps = {local_id(wait.operand_ids[0]): wait for wait in waits}
        for start in caller.instructions:
            if start.opcode != "async-start" or start.called_ids[0] not in unprinted_bodies:
                continue
            body = unprinted_bodies[start.called_ids[0]]
            operands_shape, result_shape = _final_shapes(caller.name, start, next_steps, printed)
            for instruction in body.instructions:
                if instruction.opcode == "parameter":
                    shape, _ = element(operands_shape, [instruction.parameter_number])
                    definition = Definition(shape, {})
                else:
                    definition = Definition(result_shape, printed[caller.name, start.name].attributes)
                yield (body.name, instruction.name), definition


def _final_shapes(
    computation: str, start: Any, next_steps: Mapping[int, Any], printed: Mapping[InstructionName, Definition]
) -> tuple[str, str]:
    """Returns the shapes of an asynchronous call's operands and result. A later step may be the first to have them."""
    operands_shape = result_shape = "()"
    step = start
    while step is not None:
        shape = printed[computation, step.name].shape
        if step.opcode == "async-done":
            result_shape = shape
        else:
            operands_shape, _ = element(shape, [0])
            result_shape, _ = element(shape, [1])
        step = next_steps.get(local_id(step.id))
    return operands_shape, result_shape

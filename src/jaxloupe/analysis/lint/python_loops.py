"""The loops in Python code, read from its bytecode so that no source file is needed."""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from jaxloupe.core.origin import Frame

# How many low bits of the argument are flags.
_NAME_SHIFTS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_METHOD": 0, "LOAD_NAME": 0}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")


class PythonLoop(NamedTuple):
    code_id: int
    start: int
    end: int


class _Instruction(NamedTuple):
    op: str
    argument: int
    loaded: str
    """The variable or attribute that it reads, if any."""
    line: int | None
    start: int
    end: int
    """Where the next one starts."""


def loops_around(frames: Mapping[tuple[int, int], tuple[CodeType, Frame]]) -> dict[int, list[PythonLoop]]:
    """The loops around each call, outermost first, by its frame's id: the frames of two calls on a line are equal."""
    found: dict[int, list[PythonLoop]] = {}
    current, ahead, around = None, list[PythonLoop](), list[PythonLoop]()
    for (_, offset), (code, frame) in sorted(frames.items()):
        if code is not current:
            current, ahead, around = code, _loops_in(code)[::-1], []
        entered = []
        while ahead and ahead[-1].start <= offset:
            entered.append(ahead.pop())
        found[id(frame)] = around = [loop for loop in around + entered if offset < loop.end]
    return found


def _loops_in(code: CodeType) -> list[PythonLoop]:
    instructions = list(_instructions(code))
    starts_of_for = {instruction.start for instruction in instructions if instruction.op == "FOR_ITER"}
    jumps_back: dict[int, int] = {}
    for index, instruction in enumerate(instructions):
        # An exception handler lies at the end of the code, and jumps back without interrupts being checked.
        if "BACKWARD" in instruction.op and "NO_INTERRUPT" not in instruction.op:
            jumps_back[instruction.end - 2 * instruction.argument] = index
    ends = {
        start: instructions[index].end
        for start, index in jumps_back.items()
        # Python 3.12 ends some handlers with an ordinary jump back.
        if start in starts_of_for or all(i.op != "POP_EXCEPT" for i in instructions[max(index - 4, 0) : index])
    }
    line_ends = {instruction.line: instruction.end for instruction in instructions}
    for before, instruction in itertools.pairwise(instructions):
        if _names_a_loop_in_c(before, instruction):
            ends[instruction.start] = line_ends[instruction.line]
    return [PythonLoop(id(code), start, end) for start, end in sorted(ends.items())]


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """`dis.get_instructions` is quadratic in the number of jumps."""
    units, lines = code.co_code, [position[0] for position in code.co_positions()]
    variables = [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]
    offsets = [offset for offset in range(0, len(units), 2) if dis.opname[units[offset]] != "CACHE"]
    start = argument = 0
    for offset, end in itertools.pairwise([*offsets, len(units)]):
        op, argument = dis.opname[units[offset]], argument << 8 | units[offset + 1]
        if op == "EXTENDED_ARG":
            continue
        loaded = variables[argument] if op in _VARIABLE_LOADS else ""
        if op in _NAME_SHIFTS:
            loaded = code.co_names[argument >> _NAME_SHIFTS[op]]
        yield _Instruction(op, argument, loaded, lines[offset // 2], start, end)
        start, argument = end, 0


def _names_a_loop_in_c(before: _Instruction, instruction: _Instruction) -> bool:
    is_attribute = instruction.op in ("LOAD_ATTR", "LOAD_METHOD")
    is_standard = not is_attribute or before.loaded in ("functools", "ft", "itertools")
    return instruction.loaded in ("accumulate", "map", "reduce") and is_standard

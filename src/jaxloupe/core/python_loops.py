"""Finding the loops in Python code. A stack alone cannot tell ten calls from one call that loops ten times.

Loops are read from bytecode, so a function that has been traced needs no source file. For a frame that is known only by
its file and line, as in a saved module, the file is compiled first.
"""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from jaxloupe.core.origin import Frame

_NAME_LOADS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_METHOD": 0, "LOAD_NAME": 0}
"""For each instruction that loads a name, how many low bits of its argument are flags."""
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")


class PythonLoop(NamedTuple):
    """A range of offsets in the bytecode of one function."""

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
    """The offset of the next instruction."""


def loops_around(frames: Mapping[tuple[int, int], tuple[CodeType, Frame]]) -> dict[int, list[PythonLoop]]:
    """Returns the loops around each call, outermost first.

    `frames` is keyed by the `id` of a code object and an offset in it. The result is keyed by the `id` of each frame,
    since the frames of two calls on one line are equal.
    """
    loops_by_frame: dict[int, list[PythonLoop]] = {}
    current_code = None
    upcoming: list[PythonLoop] = []
    enclosing: list[PythonLoop] = []
    # One sweep through each function keeps this linear, even for generated code with thousands of loops.
    for (_, offset), (code, frame) in sorted(frames.items()):
        if code is not current_code:
            current_code, upcoming, enclosing = code, _loops_in(code)[::-1], []
        entered = []
        while upcoming and upcoming[-1].start <= offset:
            entered.append(upcoming.pop())
        enclosing = [loop for loop in enclosing + entered if offset < loop.end]
        loops_by_frame[id(frame)] = enclosing
    return loops_by_frame


def is_in_loop(frame: Frame) -> bool:
    """Returns whether a frame's line is in a loop of its function, or False if the source is not at hand."""
    if frame.file not in linecache.cache and os.path.exists(frame.file) and not os.path.isfile(frame.file):
        return False  # Reading a pipe or a device might never end.
    return _compiled("".join(linecache.getlines(frame.file))).is_in_loop(frame.line)


class _CompiledSource:
    """The functions of one source file. Each is searched for loops when one of its lines is first asked about."""

    def __init__(self, module: CodeType | None) -> None:
        self._codes_by_line: dict[int | None, list[CodeType]] = {}
        self._looped_lines: dict[int, set[int | None]] = {}
        pending = [] if module is None else [module]
        while pending:
            code = pending.pop()
            for line in {line for _, _, line in code.co_lines()}:
                self._codes_by_line.setdefault(line, []).append(code)
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]

    def is_in_loop(self, line: int) -> bool:
        for code in self._codes_by_line.get(line, ()):
            if id(code) not in self._looped_lines:
                self._looped_lines[id(code)] = _looped_lines(code)
            if line in self._looped_lines[id(code)]:
                return True
        return False


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> _CompiledSource:
    try:
        with warnings.catch_warnings(action="ignore"):
            # A notebook's cell may use `await` outside a function.
            module = compile(source, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        module = None
    return _CompiledSource(module)


def _looped_lines(code: CodeType) -> set[int | None]:
    line_of_instruction = [position[0] for position in code.co_positions()]
    lines: set[int | None] = set()
    for loop in _loops_in(code):
        lines.update(line_of_instruction[loop.start // 2 : loop.end // 2])  # An instruction is two bytes long.
    return lines


def _loops_in(code: CodeType) -> list[PythonLoop]:
    """Returns the loops of one function, in the order of their starts."""
    instructions = list(_instructions(code))
    last_jump_to: dict[int, int] = {}
    for index, instruction in enumerate(instructions):
        # An exception handler lies at the end of the code, and jumps back without interrupts being checked.
        if "BACKWARD" in instruction.op and "NO_INTERRUPT" not in instruction.op:
            last_jump_to[instruction.end - 2 * instruction.argument] = index

    starts_of_for = {instruction.start for instruction in instructions if instruction.op == "FOR_ITER"}
    ends: dict[int, int] = {}
    for start, index in last_jump_to.items():
        # Python 3.12 ends some handlers with an ordinary jump back.
        ends_handler = any(earlier.op == "POP_EXCEPT" for earlier in instructions[max(index - 4, 0) : index])
        if start in starts_of_for or not ends_handler:
            ends[start] = instructions[index].end

    # A loop that runs in C is taken to last from its name to the end of that line.
    line_ends = {instruction.line: instruction.end for instruction in instructions}
    for previous, instruction in itertools.pairwise(instructions):
        if _loads_builtin_loop(previous, instruction):
            ends[instruction.start] = line_ends[instruction.line]
    return [PythonLoop(id(code), start, end) for start, end in sorted(ends.items())]


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """Decodes bytecode in linear time. `dis.get_instructions` is quadratic in the number of jumps."""
    bytecode = code.co_code
    lines = [position[0] for position in code.co_positions()]
    variables = [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]
    offsets = [offset for offset in range(0, len(bytecode), 2) if dis.opname[bytecode[offset]] != "CACHE"]
    start = argument = 0
    for offset, end in itertools.pairwise([*offsets, len(bytecode)]):
        op = dis.opname[bytecode[offset]]
        argument = argument << 8 | bytecode[offset + 1]
        if op == "EXTENDED_ARG":
            continue
        loaded = ""
        if op in _VARIABLE_LOADS:
            loaded = variables[argument]
        elif op in _NAME_LOADS:
            loaded = code.co_names[argument >> _NAME_LOADS[op]]
        yield _Instruction(op, argument, loaded, lines[offset // 2], start, end)
        start, argument = end, 0


def _loads_builtin_loop(previous: _Instruction, instruction: _Instruction) -> bool:
    """Returns whether an instruction loads `map`, `functools.reduce` or `itertools.accumulate`."""
    if instruction.loaded not in ("accumulate", "map", "reduce"):
        return False
    is_attribute = instruction.op in ("LOAD_ATTR", "LOAD_METHOD")
    return not is_attribute or previous.loaded in ("functools", "ft", "itertools")

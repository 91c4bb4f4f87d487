"""Looking into Python's functions, code and frames."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any


def closure_of(fun: FunctionType, *, strict: bool = False) -> dict[str, Any]:
    """Returns the variables that a function closes over. One without a value is left out, or if `strict` an error."""
    variables = {}
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:
            if strict:
                raise
    return variables


def defaults_of(fun: FunctionType) -> dict[str, Any]:
    names = fun.__code__.co_varnames[: fun.__code__.co_argcount]
    positional = dict(zip(reversed(names), reversed(fun.__defaults__ or ()), strict=False))
    return positional | (fun.__kwdefaults__ or {})


def with_inner_code(code: CodeType) -> list[CodeType]:
    """Returns the code, and that of all functions that are defined inside it."""
    codes = [code]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            codes += with_inner_code(constant)
    return codes


def names_in(code: CodeType) -> list[str]:
    """Returns the globals and the attributes that it names, in nested functions too."""
    return list(dict.fromkeys(name for inner in with_inner_code(code) for name in inner.co_names))


@functools.lru_cache(maxsize=4096)
def globals_used_by(code: CodeType) -> tuple[str, ...]:
    """Returns the globals that it reads or sets, in nested functions too."""
    names: dict[str, None] = {}
    for inner in with_inner_code(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                names[instruction.argval] = None
    return tuple(names)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frames outwards. `traceback.walk_stack` also works out each line, which is slow in a long function."""
    while frame is not None:
        yield frame
        frame = frame.f_back

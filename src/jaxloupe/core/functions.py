"""Looking into Python's functions, code and frames."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any


def closure_of(fun: FunctionType) -> dict[str, Any]:
    """Without the variables that have no value yet."""
    found = {}
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def defaults_of(fun: FunctionType) -> dict[str, Any]:
    names = fun.__code__.co_varnames[: fun.__code__.co_argcount]
    return dict(zip(reversed(names), reversed(fun.__defaults__ or ()), strict=False)) | (fun.__kwdefaults__ or {})


def with_inner_code(code: CodeType) -> list[CodeType]:
    return [code, *(inner for own in code.co_consts if isinstance(own, CodeType) for inner in with_inner_code(own))]


def names_in(code: CodeType) -> list[str]:
    """Globals and attributes, in nested functions too."""
    return list(dict.fromkeys(name for own in with_inner_code(code) for name in own.co_names))


def globals_read_by(code: CodeType) -> list[str]:
    """In nested functions too. Unlike `names_in`, it leaves out attributes."""
    steps = (step for inner in with_inner_code(code) for step in dis.get_instructions(inner))
    return list(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards. `traceback.walk_stack` also works out each line, which is slow in a long function."""
    while frame is not None:
        yield frame
        frame = frame.f_back

"""`assert_pinned`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from jaxloupe.analysis.pins.reading import parsed_pin, read_pin
from jaxloupe.analysis.pins.report import PinnedProgram
from jaxloupe.core.nesting import room_to_nest
from jaxloupe.draw.files import write_atomically
from jaxloupe.errors import JaxloupeError, LoadError, WriteError
from jaxloupe.fronts.program import Program, _traced

_UPDATE = "JAXLOUPE_UPDATE_PINS"


def assert_pinned(program: Program, path: str | os.PathLike[str], *, update: bool = False) -> None:
    """Compares a program with its pin, a text file that you commit. It sees what `Program.fingerprint` sees.

    Args:
        program: What `trace` returned.
        path: The pin. A relative path starts at the working directory.
        update: Write the pin if it is missing, differs or cannot be read, making folders as needed. Setting the
            environment variable `JAXLOUPE_UPDATE_PINS=1` does this for every pin.

    Raises:
        AssertionError: The pin is missing, or the program differs. The message lists the edits and the FLOPs.
        JaxloupeError: The file is damaged, has merge markers or is of a newer format, or the program holds something
            that cannot be compared between runs.

    Examples:
        >>> jl.assert_pinned(jl.trace(lambda x: x * 2, 1.0), "pins/double.pin", update=True)
        >>> jl.assert_pinned(jl.trace(lambda y: y * 2, 5.0), "pins/double.pin")
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    stages, file = _traced(program, "assert_pinned"), Path(path)
    with room_to_nest():
        if update or os.environ.get(_UPDATE, "").strip().lower() in ("1", "true", "yes", "on"):
            _update(PinnedProgram(stages), file)
            return
        if not os.path.exists(file):
            raise AssertionError(
                f"There is no pin {file.absolute()}. To write it, run again with {_UPDATE}=1 or pass update=True."
            )
        stored, current = read_pin(file), PinnedProgram(stages)
        if not current.matches(stored):
            raise AssertionError(current.failure(stored, str(file)))


def _update(current: PinnedProgram, file: Path) -> None:
    with contextlib.suppress(LoadError):
        if current.matches(read_pin(file)):
            return
    content = current.text().encode()
    if not current.matches(parsed_pin(content, file)):
        raise JaxloupeError(f"Cannot write {file}: the format of pins has no exact spelling for this program.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"Cannot make the folder of {file}: {error.strerror or error}.") from error
    write_atomically(file, content)

"""Constants in a pin. One that is written out is compared by the digest of what reading it gives."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from jaxloupe.analysis.diff.members import with_row_digests
from jaxloupe.analysis.diff.terms import Constant
from jaxloupe.analysis.pins.words import short_digest
from jaxloupe.capture.constants import array_digest
from jaxloupe.stages.jaxpr.constants import values_text

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_SHORT = {long: short for short, long in _KINDS.items()}
_ROWS_IN_A_COMMENT = 10
_OWNERS_COMMENT = re.compile(r" *# by \w+:((?: \d{1,10}=\w+)+)")


def pinned_constant(constant: Constant) -> Constant:
    """It keeps its value only if that reads back bit for bit, and has not been written to since the trace."""
    pinned = constant._replace(digest=short_digest(constant.digest))
    with contextlib.suppress(ValueError):
        if written := values_text(constant.value):
            read = read_scalar(written, _short_dtype(pinned)) if pinned.is_scalar else read_array(written, pinned.text)
            if read.digest == pinned.digest:
                return read._replace(owners=constant.owners)
    if pinned.is_scalar:
        return Constant(pinned.digest, f"{_short_dtype(pinned)}[]", None, False)
    return with_row_digests(pinned)._replace(value=None)


def owners_comments(constant: Constant) -> Iterator[str]:
    """Yields the comments under a large array of a `Groups`, with which a failure can name the member."""
    if constant.owners is None or constant.row_digests is None:
        return
    entries = [f"{number}={digest}" for number, digest in constant.row_digests.items()]
    for start in range(0, len(entries), _ROWS_IN_A_COMMENT):
        yield f"# by {constant.owners.noun}: {' '.join(entries[start : start + _ROWS_IN_A_COMMENT])}"


def read_owners_comment(line: str) -> dict[int, str]:
    """Returns nothing for any other line."""
    found = _OWNERS_COMMENT.fullmatch(line)
    return {int(number): digest for number, digest in re.findall(r"(\d+)=(\w+)", found[1])} if found else {}


def constant_text(constant: Constant) -> str:
    if constant.is_scalar:
        return f"{constant.text}:{_short_dtype(constant)}"
    return values_text(constant.value) or constant.digest


def _short_dtype(scalar: Constant) -> str:
    return re.sub(r"^[a-z]+", lambda kind: _SHORT.get(kind[0], kind[0]), scalar.value.dtype.name)


def read_scalar(written: str, dtype: str) -> Constant:
    value = _array([written], dtype).reshape(())
    return Constant(short_digest(f"{value.dtype.name}{value.tobytes().hex()}"), str(value[()]), value, True)


def read_array(written: str, type_text: str) -> Constant:
    if written.startswith("#"):
        return Constant(written, type_text, None, False)
    found = re.match(r"(\w+)\[([\d,]*)\]", type_text)
    if not found:
        raise ValueError(f"{type_text} has no values to write out")
    shape = [int(length) for length in found[2].split(",") if length]
    value = _array(re.findall(r"[^\[\], ]+", written), found[1]).reshape(shape)
    return Constant(short_digest(type_text + array_digest(value)), type_text, value, False)


def _array(numbers: list[str], short_dtype: str) -> np.ndarray:
    name = re.sub(r"^[a-z]+", lambda kind: _KINDS.get(kind[0], kind[0]), short_dtype)
    try:
        if name == "bool":
            return np.array([{"True": True, "False": False}[number] for number in numbers], bool)
        convert = int if "int" in name else complex if "complex" in name else float
        with np.errstate(over="ignore"):
            return np.array([convert(number) for number in numbers], np.dtype(name))
    except (KeyError, TypeError, OverflowError):
        raise ValueError(f"these are not values of {short_dtype}") from None

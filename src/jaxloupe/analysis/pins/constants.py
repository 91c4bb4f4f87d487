"""Constants in a pin. One that is written out is compared by the digest of what reading it gives."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from jaxloupe.analysis.diff.captured import with_row_digests
from jaxloupe.analysis.diff.terms import Constant
from jaxloupe.analysis.pins.syntax import short_digest
from jaxloupe.capture.constants import array_digest
from jaxloupe.stages.jaxpr.constants import values_text

_LONG_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_SHORT_PREFIXES = {long: short for short, long in _LONG_PREFIXES.items()}
_DTYPE_PREFIX = re.compile("^[a-z]+")
_ARRAY_TYPE = re.compile(r"(?P<dtype>\w+)\[(?P<shape>[\d,]*)\]")
_NUMBER = re.compile(r"[^\[\], ]+")

_ROWS_IN_A_COMMENT = 10
_ROW_DIGESTS_COMMENT = re.compile(r" *# by \w+:(?: \d{1,10}=\w+)++")


def pinned_constant(constant: Constant) -> Constant:
    """Returns a constant as reading its pin would give it: with its values, or else with only their digest."""
    pinned = constant._replace(digest=short_digest(constant.digest))
    read_back = _read_back(pinned)
    # The digests differ if text cannot give the values bit for bit, or if they were written to after the trace.
    if read_back is not None and read_back.digest == pinned.digest:
        return read_back._replace(owners=constant.owners)
    if pinned.is_scalar:
        return Constant(pinned.digest, f"{_short_dtype(pinned)}[]", None, is_scalar=False)
    return with_row_digests(pinned)._replace(value=None)


def _read_back(constant: Constant) -> Constant | None:
    """Writes out the values of a constant and reads them again. Returns None if they have no text."""
    try:
        written = values_text(constant.value)
        if not written:
            return None
        if constant.is_scalar:
            return read_scalar(written, _short_dtype(constant))
        return read_array(written, constant.text)
    except ValueError:
        return None


def row_digest_comments(constant: Constant) -> Iterator[str]:
    """Yields the comments under a large array of a `Groups`, with which a failure can name the member."""
    if constant.owners is None or constant.row_digests is None:
        return
    entries = [f"{number}={digest}" for number, digest in constant.row_digests.items()]
    for start in range(0, len(entries), _ROWS_IN_A_COMMENT):
        yield f"# by {constant.owners.noun}: {' '.join(entries[start : start + _ROWS_IN_A_COMMENT])}"


def read_row_digests(comment: str) -> dict[int, str]:
    """Returns the digest of each member in such a comment, and nothing for any other comment."""
    if not _ROW_DIGESTS_COMMENT.fullmatch(comment):
        return {}
    return {int(number): digest for number, digest in re.findall(r" (\d+)=(\w+)", comment)}


def constant_text(constant: Constant) -> str:
    if constant.is_scalar:
        return f"{constant.text}:{_short_dtype(constant)}"
    return values_text(constant.value) or constant.digest


def _short_dtype(scalar: Constant) -> str:
    return _replace_prefix(scalar.value.dtype.name, _SHORT_PREFIXES)


def _replace_prefix(dtype_name: str, prefixes: dict[str, str]) -> str:
    return _DTYPE_PREFIX.sub(lambda match: prefixes.get(match[0], match[0]), dtype_name)


def read_scalar(written: str, dtype: str) -> Constant:
    """Reads the two parts of `2.0:f32`, or raises `ValueError`."""
    value = _read_numbers([written], dtype).reshape(())
    digest = short_digest(f"{value.dtype.name}{value.tobytes().hex()}")
    return Constant(digest, str(value[()]), value, is_scalar=True)


def read_array(written: str, type_text: str) -> Constant:
    """Reads nested lists of numbers or a digest, or raises `ValueError`."""
    if written.startswith("#"):
        return Constant(written, type_text, None, is_scalar=False)
    match = _ARRAY_TYPE.match(type_text)
    if not match:
        raise ValueError(f"{type_text} has no values to write out")
    shape = [int(length) for length in match["shape"].split(",") if length]
    value = _read_numbers(_NUMBER.findall(written), match["dtype"]).reshape(shape)
    return Constant(short_digest(type_text + array_digest(value)), type_text, value, is_scalar=False)


def _read_numbers(numbers: list[str], short_dtype: str) -> np.ndarray:
    name = _replace_prefix(short_dtype, _LONG_PREFIXES)
    try:
        values = [_read_number(number, name) for number in numbers]
        with np.errstate(over="ignore"):
            return np.array(values, np.dtype(name))
    except (KeyError, TypeError, OverflowError):
        raise ValueError(f"these are not values of {short_dtype}") from None


def _read_number(written: str, dtype_name: str) -> complex:
    if dtype_name == "bool":
        return {"True": True, "False": False}[written]
    if dtype_name.startswith(("int", "uint")):
        return int(written)
    if dtype_name.startswith(("float", "bfloat")):
        return float(written)
    if dtype_name.startswith("complex"):
        return complex(written)
    raise TypeError(dtype_name)  # NumPy would also take `S2000000000`, and allocate it.

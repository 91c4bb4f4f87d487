"""Sizes, read from a graph's types so that the Jaxpr and HLO are measured alike."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

_TYPE = re.compile(r"([\w<>]+)\[([^\]]*)\]")
_BITS = re.compile(r"(?:bf|f|i|s|u|c)(\d+)")
_OTHER_BITS = {"bool": 8, "pred": 8, "key<fry>": 64, "float0": 0, "token": 0}
_OTHER_KEY_BITS = 128


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]
    bits: int
    is_symbolic: bool = False
    """Whether an axis has no known length, and was taken to be 1."""

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        return -(-self.size * self.bits // 8)


NO_DATA = Shape("", (), 0)


@functools.lru_cache(maxsize=4096)
def shape_of(type_text: str) -> Shape:
    found = _TYPE.search(type_text)
    if found is None:
        return NO_DATA
    dtype, lengths = found[1], [length.removeprefix("<=") for length in found[2].split(",") if length]
    width = _BITS.match(dtype)
    bits = int(width[1]) if width else _OTHER_BITS.get(dtype, _OTHER_KEY_BITS if dtype.startswith("key") else 0)
    dims = tuple(int(length) if length.isdigit() else 1 for length in lengths)
    return Shape(dtype, dims, bits, not all(map(str.isdigit, lengths)))


def bytes_of(types: Iterable[str]) -> int:
    return sum(shape_of(text).bytes for text in types)


def bytes_text(count: int) -> str:
    value = float(f"{count:.3g}")
    for unit in ("bytes", "kB", "MB", "GB"):
        if value < 1000:
            return f"{value:g} {unit}"
        value /= 1000
    return f"{value:g} TB"

"""The type of a value in any stage, its size, and how it is printed."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable

from jaxloupe.core.text import printable

_BITS = re.compile(r"(?:bf|f|i|s|u|c)(\d+)")
_OTHER_BITS = {"bool": 8, "pred": 8, "key<fry>": 64}
_OTHER_KEY_BITS = 128


@dataclasses.dataclass(frozen=True)
class ArrayType:
    dtype: str
    """As its stage abbreviates it, such as `f32`, `i32` or `s32`."""
    shape: tuple[int | str, ...] = ()
    """A length is text if it is symbolic, such as `n`, or only bounded, such as `<=8`."""
    weak: bool = False
    sharding: tuple[object, ...] = ()
    """For each axis, the mesh axes that split it. Empty unless the type itself says that one does."""
    memory_space: str = "device"
    own_name: str = ""
    """For what is not a plain array, such as `Ref{f32[3]}`."""
    mesh_axes: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """Those of its mesh, if it is known how it lies along all of them. That of an automatic axis is left to XLA."""
    placement: tuple[object, ...] = dataclasses.field(default=(), compare=False)
    """Like `sharding`, where that is known from an argument or a constraint and not from the type."""
    varying: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """Under `shard_map`, the mesh axes along which devices hold different values."""

    @functools.cached_property
    def text(self) -> str:
        """`f32[3]`: what listings and fingerprints show."""
        return self.own_name or self._split(())

    @functools.cached_property
    def shown(self) -> str:
        """`f32[64@data,4]`, or `f32[8,4]{data}` under `shard_map`: what pictures show."""
        varying = f"{{{','.join(self.varying)}}}" if self.varying else ""
        return self.own_name or self._split(self.sharding or self.placement) + varying

    @property
    def sharded_text(self) -> str:
        """`text` as JAX writes it, with explicit mesh axes: `Ref{f32[64@data,4@(x,y)]}`."""
        own = printable(self._split(self.sharding))
        return (re.sub(r"\w+\[.*\]", lambda _: own, self.own_name) or own) if self.sharding else self.text

    def _split(self, entries: tuple[object, ...]) -> str:
        names = (f"({','.join(map(str, axes))})" if isinstance(axes, tuple) else axes for axes in entries)
        lengths = (f"{n}@{axes}" if axes else str(n) for n, axes in itertools.zip_longest(self.shape, names))
        return f"{self.dtype}[{','.join(lengths)}]"

    @functools.cached_property
    def split_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices are known to hold different parts."""
        entries = [entry if isinstance(entry, tuple) else (entry,) for entry in self.sharding or self.placement]
        return tuple(sorted({*(str(axis) for entry in entries for axis in entry if axis is not None), *self.varying}))

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def dims(self) -> tuple[int, ...]:
        """For counting. A bounded length is its bound, and a symbolic one is 1."""
        lengths = (str(length).removeprefix("<=") for length in self.shape)
        return tuple(int(length) if length.isdigit() else 1 for length in lengths)

    @functools.cached_property
    def is_symbolic(self) -> bool:
        return not all(str(length).removeprefix("<=").isdigit() for length in self.shape)

    @functools.cached_property
    def bits(self) -> int:
        width = _BITS.match(self.dtype)
        return int(width[1]) if width else _OTHER_BITS.get(self.dtype, _OTHER_KEY_BITS * self.dtype.startswith("key"))

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.dims)

    @functools.cached_property
    def bytes(self) -> int:
        return -(-self.size * self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("f", "bf")) and self.bits > 0


NO_DATA = ArrayType("")


def bytes_of(types: Iterable[ArrayType]) -> int:
    return sum(own.bytes for own in types)

"""What stacking or indexing does to the axes of an array, and so to anything that has an entry for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import NamedSharding, PartitionSpec


class AxisChange(NamedTuple):
    """An array of `rank` axes gains `leading` ones in front. Then `added` axes replace `removed` ones at `axis`."""

    rank: int
    axis: int
    removed: int = 0
    added: int = 0
    leading: int = 0

    def entries(self, written: Sequence[Any]) -> list[Any]:
        """Returns an entry for each axis after the change, given those from before, such as names or mesh axes.

        A new axis gets None, as do the last axes if `written` is too short for them.
        """
        omitted = self.rank - len(written)
        entries = [None] * self.leading + list(written) + [None] * omitted
        entries[self.axis : self.axis + self.removed] = [None] * self.added
        return entries

    def names(self, names: Sequence[Any] | PartitionSpec) -> tuple[Any, ...] | PartitionSpec:
        """Returns the names as Flax writes them, with one for every axis."""
        entries = self.entries(list(names))
        return PartitionSpec(*entries) if isinstance(names, PartitionSpec) else tuple(entries)

    def spec(self, spec: PartitionSpec) -> PartitionSpec:
        written = partitions(spec)
        entries = self.entries(written)
        # P("d") and P("d", None) are unequal, so keep to the form that the user wrote.
        while len(written) < self.rank and entries and entries[-1] is None:
            entries.pop()
        return spec.update(partitions=entries)

    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        return sharding.update(spec=self.spec(sharding.spec))

    @property
    def new_axes(self) -> list[int]:
        """The positions of the new axes, in the order in which to insert them."""
        return [*range(self.leading), *range(self.axis, self.axis + self.added)]


def partitions(spec: PartitionSpec) -> list[Any]:
    return list(getattr(spec, "partitions", spec))


def stacking(rank: int, axis: int, to_rank: int | None = None) -> AxisChange:
    """Returns the change of broadcasting to `to_rank` axes, and then stacking."""
    return AxisChange(rank, axis, added=1, leading=0 if to_rank is None else to_rank - rank)


def indexing(rank: int, axis: int, index_rank: int) -> AxisChange:
    return AxisChange(rank, axis, removed=1, added=index_rank)

"""Where an array lies, which decides the executable and not the trace."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from jaxloupe.frameworks.axes import partitions


class Residence(NamedTuple):
    sharding: Any = None
    """None if the array is not committed, so that JAX may put it anywhere."""
    layout: Any = None


def residence_of(leaf: Any) -> Residence | None:
    """None for a tracer, which lies nowhere."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, jax.ShapeDtypeStruct):
        is_abstract = isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh)
        return Residence() if is_abstract else Residence(leaf.sharding, leaf.format.layout)
    if isinstance(leaf, jax.Array) and leaf.committed:
        return Residence(leaf.sharding, getattr(getattr(leaf, "format", None), "layout", None))
    return Residence()


def move(old: Residence | None, new: Residence | None, rank: int) -> str | None:
    """As `before -> after`. None if one executable serves both."""
    if old is None or new is None or old == new:
        return None
    before, after = old.sharding, new.sharding
    if before is None or after is None or not before.is_equivalent_to(after, rank):
        texts = ((tell(before), tell(after)) for tell in _ways_to_tell(before, after))
        return next((f"{left} -> {right}" for left, right in texts if left != right), None)
    if old.layout is None or new.layout is None or old.layout == new.layout:
        return None
    orders = old.layout.major_to_minor, new.layout.major_to_minor
    return "layout {} -> layout {}".format(*orders if orders[0] != orders[1] else (old.layout, new.layout))


def _ways_to_tell(before: Any, after: Any) -> list[Any]:
    """The shortest first."""
    is_one_mesh = all(isinstance(s, jax.NamedSharding) for s in (before, after)) and before.mesh == after.mesh
    return [_spec] * is_one_mesh + [_place, _memory, _devices, repr]


def _spec(sharding: jax.NamedSharding) -> str:
    return f"P{tuple(partitions(sharding.spec))}"


def _place(sharding: Any) -> str:
    if sharding is None:
        return "uncommitted"
    if isinstance(sharding, jax.NamedSharding):
        return f"committed to the mesh {dict(sharding.mesh.shape)} as {_spec(sharding)}"
    first, *others = sharding.device_set
    return f"committed to {len(others) + 1} devices" if others else f"committed to {first.platform}:{first.id}"


def _memory(sharding: Any) -> str:
    return f"in {getattr(sharding, 'memory_kind', None)} memory"


def _devices(sharding: Any) -> str:
    return f"on the devices {sharding.mesh.device_ids.tolist()}" if isinstance(sharding, jax.NamedSharding) else ""

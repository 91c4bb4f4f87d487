"""Running the body of a `shard_map`. Each value holds the blocks of all devices, with the mesh's axes in front."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxloupe._compat import equations, jaxprs, shardings
from jaxloupe.analysis.nans.elements import Index, index_of
from jaxloupe.analysis.nans.runner import Runner
from jaxloupe.run.loops import Loop, SteppedLoop, on_host


class ShardRunner(Runner):
    """An equation runs in a `shard_map` of its own, so a collective is one more operation on such values."""

    def __init__(self, eqn: JaxprEqn, splits_bodies: bool) -> None:
        super().__init__(splits_bodies)
        mesh, self._checks_types = eqn.params["mesh"], eqn.params["check_vma"]
        self.axes = equations.manual_axes(eqn)
        self._sizes = {axis: mesh.shape[axis] for axis in self.axes}
        self._shape = tuple(self._sizes.values())
        devices = mesh.devices if isinstance(mesh, Mesh) else np.reshape(jax.devices()[: mesh.size], mesh.axis_sizes)  # type: ignore[arg-type]
        kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
        self._mesh = Mesh(devices, mesh.axis_names, tuple(AxisType.Auto if a in self.axes else t for a, t in kinds))

    def blocks(self, whole: Any, spec: PartitionSpec, aval: Any) -> Any:
        def block(whole: np.ndarray, device: Index) -> np.ndarray:
            corner = self.whole_index((*device, *[0] * aval.ndim), spec, aval)
            return whole[tuple(slice(i, i + length) for i, length in zip(corner, aval.shape, strict=True))]

        return on_host(lambda own: self._joined([block(own, device) for device in np.ndindex(self._shape)]), whole)

    def whole_index(self, at: Index, spec: PartitionSpec, aval: Any) -> Index:
        """`aval` is the type of a block."""
        device, index = dict(zip(self.axes, at, strict=False)), []
        for i, length, axes in zip(at[len(self.axes) :], aval.shape, self._cuts(spec, aval), strict=True):
            index.append(i + length * functools.reduce(lambda n, axis: n * self._sizes[axis] + device[axis], axes, 0))
        return tuple(index)

    def block_index(self, at: Index, spec: PartitionSpec, aval: Any) -> Index:
        device, index = dict.fromkeys(self.axes, 0), []
        for i, length, axes in zip(at, aval.shape, self._cuts(spec, aval), strict=True):
            device.update(zip(axes, index_of(i // length, [self._sizes[axis] for axis in axes]), strict=True))
            index.append(i % length)
        return (*device.values(), *index)

    def _cuts(self, spec: PartitionSpec, aval: Any) -> list[list[str]]:
        entries = [*spec, *[None] * aval.ndim][: aval.ndim]
        return [[a for a in (own if isinstance(own, tuple) else [own]) if a in self.axes] for own in entries]

    def _joined(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(blocks).reshape((*self._shape, *np.shape(blocks[0])))

    def constant(self, value: Any, aval: Any) -> Any:
        value = np.asarray(value, aval.dtype) if isinstance(aval.dtype, np.dtype) else value
        return on_host(lambda own: np.broadcast_to(own, (*self._shape, *own.shape)), value)

    def on_host(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any] | None:
        if not all(isinstance(operand, np.ndarray) for operand in operands):
            return None
        each = []
        for device in np.ndindex(self._shape):
            if (found := super().on_host(eqn, [operand[device] for operand in operands])) is None:
                return None
            each.append(found)
        return list(map(self._joined, zip(*each, strict=True)))

    def on_device(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        run = functools.partial(equations.run, eqn)
        return self._on_each(equations.likeness(eqn), run, eqn.invars, eqn.outvars, operands)

    def compiled_loop(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
        def call(body: jaxprs.SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
            run = functools.partial(equations.run_body, body)
            return self._on_each(body.jaxpr, run, body.jaxpr.invars, body.jaxpr.outvars, inputs)

        return SteppedLoop(eqn, operands, call, len(self.axes))

    def _on_each(
        self,
        key: Hashable,
        fun: Callable[[list[Any]], list[Any]],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        values: Sequence[Any],
    ) -> list[Any]:
        def on_one(*blocks: Any) -> list[Any]:
            pairs = zip(blocks, inputs, strict=True)
            results = fun([equations.typed_as(block.reshape(atom.aval.shape), atom.aval) for block, atom in pairs])
            return [jnp.expand_dims(result, range(len(self.axes))) for result in results]

        def distinct(value: Any, atom: Any) -> Any:
            cut = tuple(slice(None if axis else 1) for axis in self._varying(atom))
            return on_host(lambda own: own[cut], value)

        def for_all(own: np.ndarray) -> np.ndarray:
            return np.broadcast_to(own, (*self._shape, *own.shape[len(self.axes) :]))

        with jax.set_mesh(self._mesh):
            if key not in self.compiled:
                mapped = jax.shard_map(
                    on_one,
                    in_specs=tuple(PartitionSpec(*self._varying(atom)) for atom in inputs),
                    out_specs=[PartitionSpec(*self._varying(atom)) for atom in outputs],
                    axis_names=frozenset(self.axes),
                    check_vma=self._checks_types,
                )
                self.compiled[key] = jax.jit(mapped)
            return [on_host(for_all, result) for result in self.compiled[key](*map(distinct, values, inputs))]

    def _varying(self, atom: Any) -> list[str | None]:
        varying = shardings.varying_axes(atom.aval) if self._checks_types else self.axes
        return [axis if axis in varying else None for axis in self.axes]

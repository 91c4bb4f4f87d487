"""Running the body of a `shard_map` equation by equation."""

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
from jaxloupe.run.loops import Loop, SteppedLoop, move_on_host


class ShardRunner(Runner):
    """A runner whose every value holds the blocks of all devices, with the mesh's axes in front.

    Each equation runs in a `shard_map` of its own, so a collective is just one more operation on such values.
    """

    def __init__(self, eqn: JaxprEqn, splits_bodies: bool) -> None:
        super().__init__(splits_bodies)
        mesh, self._check_vma = eqn.params["mesh"], eqn.params["check_vma"]
        self.axes = equations.manual_axes(eqn)
        self._axis_sizes = {axis: mesh.shape[axis] for axis in self.axes}
        self._mesh_shape = tuple(self._axis_sizes.values())
        devices = mesh.devices if isinstance(mesh, Mesh) else np.array(jax.devices()[: mesh.size])
        axis_types = [
            AxisType.Auto if axis in self.axes else axis_type
            for axis, axis_type in zip(mesh.axis_names, mesh.axis_types, strict=True)
        ]
        self._mesh = Mesh(devices.reshape(mesh.axis_sizes), mesh.axis_names, tuple(axis_types))

    def blocks(self, array: Any, spec: PartitionSpec, block_type: Any) -> Any:
        """Cuts an operand of the `shard_map` into the devices' blocks."""

        def cut(values: np.ndarray) -> np.ndarray:
            blocks = []
            for device in np.ndindex(self._mesh_shape):
                corner = self.global_index((*device, *[0] * block_type.ndim), spec, block_type)
                extent = zip(corner, block_type.shape, strict=True)
                blocks.append(values[tuple(slice(start, start + length) for start, length in extent)])
            return self._stack_blocks(blocks)

        return move_on_host(cut, array)

    def global_index(self, at: Index, spec: PartitionSpec, block_type: Any) -> Index:
        """Turns a device's place and an index in its block into an index of the whole array."""
        device, local_index = dict(zip(self.axes, at, strict=False)), at[len(self.axes) :]
        index = []
        for i, length, axes in zip(local_index, block_type.shape, self._splitting_axes(spec, block_type), strict=True):
            block = 0
            for axis in axes:
                block = block * self._axis_sizes[axis] + device[axis]
            index.append(block * length + i)
        return tuple(index)

    def block_index(self, at: Index, spec: PartitionSpec, block_type: Any) -> Index:
        """Inverts `global_index`. Among devices that hold the same block, it takes the first."""
        device, local_index = dict.fromkeys(self.axes, 0), []
        for i, length, axes in zip(at, block_type.shape, self._splitting_axes(spec, block_type), strict=True):
            coordinates = index_of(i // length, [self._axis_sizes[axis] for axis in axes])
            device.update(zip(axes, coordinates, strict=True))
            local_index.append(i % length)
        return (*device.values(), *local_index)

    def _splitting_axes(self, spec: PartitionSpec, block_type: Any) -> list[list[str]]:
        """Returns, for each axis of an array, the manual mesh axes that split it."""
        splitting = []
        for dimension in range(block_type.ndim):
            entry = spec[dimension] if dimension < len(spec) else None
            names = entry if isinstance(entry, tuple) else (entry,)
            splitting.append([name for name in names if name in self.axes])
        return splitting

    def _stack_blocks(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(blocks).reshape((*self._mesh_shape, *np.shape(blocks[0])))

    def constant(self, value: Any, aval: Any) -> Any:
        if isinstance(aval.dtype, np.dtype):
            value = np.asarray(value, aval.dtype)
        return move_on_host(lambda block: np.broadcast_to(block, (*self._mesh_shape, *block.shape)), value)

    def _run_on_host(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any] | None:
        if not all(isinstance(operand, np.ndarray) for operand in operands):
            return None
        results_by_device = []
        for device in np.ndindex(self._mesh_shape):
            results = super()._run_on_host(eqn, [operand[device] for operand in operands])
            if results is None:
                return None
            results_by_device.append(results)
        return [self._stack_blocks(blocks) for blocks in zip(*results_by_device, strict=True)]

    def _run_on_device(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        run = functools.partial(equations.run, eqn)
        return self.run_function(equations.compilation_key(eqn), run, eqn.invars, eqn.outvars, operands)

    def _compiled_loop(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Loop:
        def run_compiled_body(body: jaxprs.SubJaxpr, inputs: Sequence[Any]) -> list[Any]:
            run = functools.partial(equations.run_body, body)
            return self.run_function(body.jaxpr, run, body.jaxpr.invars, body.jaxpr.outvars, inputs)

        return SteppedLoop(eqn, operands, run_compiled_body, len(self.axes))

    def run_function(
        self,
        key: Hashable,
        fun: Callable[[list[Any]], list[Any]],
        input_atoms: Sequence[Any],
        output_atoms: Sequence[Any],
        values: Sequence[Any],
    ) -> list[Any]:
        """Runs `fun` on each device's blocks."""

        def on_one_device(*blocks: Any) -> list[Any]:
            inputs = [
                equations.typed_as(block.reshape(atom.aval.shape), atom.aval)
                for block, atom in zip(blocks, input_atoms, strict=True)
            ]
            return [jnp.expand_dims(result, range(len(self.axes))) for result in fun(inputs)]

        def without_replicas(value: Any, atom: Any) -> Any:
            index = tuple(slice(None) if axis else slice(1) for axis in self._spec_of(atom))
            return move_on_host(lambda blocks: blocks[index], value)

        def with_replicas(blocks: np.ndarray) -> np.ndarray:
            return np.broadcast_to(blocks, (*self._mesh_shape, *blocks.shape[len(self.axes) :]))

        with jax.set_mesh(self._mesh):
            if key not in self._compiled:
                mapped = jax.shard_map(
                    on_one_device,
                    in_specs=tuple(self._spec_of(atom) for atom in input_atoms),
                    out_specs=[self._spec_of(atom) for atom in output_atoms],
                    axis_names=frozenset(self.axes),
                    check_vma=self._check_vma,
                )
                self._compiled[key] = jax.jit(mapped)
            results = self._compiled[key](*map(without_replicas, values, input_atoms))
            return [move_on_host(with_replicas, result) for result in results]

    def _spec_of(self, atom: Any) -> PartitionSpec:
        """Returns a spec for the leading axes of a value, which splits those along which its type says it varies."""
        varying = shardings.varying_axes(atom.aval) if self._check_vma else self.axes
        return PartitionSpec(*(axis if axis in varying else None for axis in self.axes))

"""Running a scan or a while loop one trip at a time.

A trip is one run of the body. Trips are counted here in the order of execution, from 0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Bool, Int

from jaxloupe._compat import arrays, equations, jaxprs, rebuilding
from jaxloupe.run.placement import on_current_mesh, under_mesh_of


class Loop:
    """A scan or a while loop with its operands, whose trips are compiled.

    The operands are the constants, then the initial carry, then the arrays that a scan slices. Under `vmap`, a while
    loop has a lane for each example, and a lane that has finished keeps its carry.

    Args:
        compiled: A cache of jitted functions, shared by all the loops of a program.
    """

    mesh_rank = 0
    """How many mesh axes each value has in front of the axes of its type, as inside a `shard_map` run on the host."""
    _numpy: Any = jnp
    _run_body: Callable[..., list[Any]] = staticmethod(equations.run_body)

    def __init__(self, eqn: JaxprEqn, operands: Sequence[Any], compiled: dict[Hashable, Any]) -> None:
        self.eqn, self._compiled = eqn, compiled
        self.operands = list(operands)
        *conditions, self.body = jaxprs.bodies_of(eqn)
        self._condition = conditions[0] if conditions else None
        self.num_consts, self.num_carry = jaxprs.loop_operand_counts(eqn)
        self.initial_carry = self.operands[self.num_consts : self.num_consts + self.num_carry]

    @property
    def carried_inputs(self) -> range:
        """The positions of the carry among the body's inputs."""
        # `num_consts` includes those of a while loop's condition, which the body does not get.
        first = self.num_consts - self.eqn.params.get("cond_nconsts", 0)
        return range(first, first + self.num_carry)

    def position(self, trip: Any) -> Any:
        """Returns the index of the slice that a scan takes in this trip. The function is its own inverse."""
        return self.eqn.params["length"] - 1 - trip if self.eqn.params.get("reverse") else trip

    def repeat(self, first: Any, end: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """Works like `lax.fori_loop`."""
        return lax.fori_loop(first, end, step, state)

    def jitted(self, job: Hashable, fun: Callable[..., Any]) -> Callable[..., Any]:
        """Jits `fun` once for each loop and job, though an inner loop is met again in each trip of the outer one."""
        jitted = self._compiled.setdefault((id(self.eqn), job), jax.jit(fun))

        def under_the_loops_mesh(*args: Any) -> Any:
            with rebuilding.context_of(self.eqn):
                return jitted(*args)

        return under_the_loops_mesh

    def body_inputs(self, operands: Sequence[Any], carry: Sequence[Any], trip: Any) -> list[Any]:
        """Returns the body's constants, the carry, and this trip's slices.

        The methods take `operands` so that, under `jitted`, they are arguments and not constants of the program.
        """
        consts = operands[self.eqn.params.get("cond_nconsts", 0) : self.num_consts]
        scanned = operands[self.num_consts + self.num_carry :]
        return [*consts, *carry, *(self._slice(array, self.position(trip)) for array in scanned)]

    def _slice(self, array: Any, position: Any) -> Any:
        with under_mesh_of(array):
            return lax.dynamic_index_in_dim(array, on_current_mesh(position), keepdims=False)

    def step(self, operands: Sequence[Any], carry: Sequence[Any], trip: Any) -> list[Any]:
        """Returns the carry after this trip."""
        results = self._run_body(self.body, self.body_inputs(operands, carry, trip))
        return self.in_running_lanes(operands, carry, results[: self.num_carry], carry)

    def in_running_lanes(
        self, operands: Sequence[Any], carry: Sequence[Any], new: Sequence[Any], old: Sequence[Any]
    ) -> list[Any]:
        """Returns `new` in the lanes whose condition holds for `carry`, and `old` in the others."""
        if self._condition is None or not is_batched(self._condition):
            return list(new)
        return select_lanes(self._is_running(operands, carry), list(new), list(old))

    def _is_running(self, operands: Sequence[Any], carry: Sequence[Any]) -> Bool[Array, "..."]:
        assert self._condition is not None
        consts = operands[: self.eqn.params["cond_nconsts"]]
        return self._numpy.asarray(self._run_body(self._condition, [*consts, *carry])[0])

    def trip_count(self, index: tuple[int, ...]) -> int:
        """Returns how many trips the lane makes that holds this element of the carry."""
        if self._condition is None:
            return self.eqn.params["length"]
        return int(self._trip_counts[index[: self._trip_counts.ndim]])

    @functools.cached_property
    def _trip_counts(self) -> Int[np.ndarray, "..."]:
        def count(operands: list[Any], initial_carry: list[Any]) -> Int[Array, "..."]:
            def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
                carry, counts = state
                return self.step(operands, carry, 0), counts + self._is_running(operands, carry)

            zeros = jnp.zeros_like(self._is_running(operands, initial_carry), int)
            state = (initial_carry, zeros)
            return lax.while_loop(lambda state: self._is_running(operands, state[0]).any(), step, state)[1]

        return np.asarray(self.jitted("count", count)(self.operands, self.initial_carry))


class SteppedLoop(Loop):
    """A loop whose trips Python makes, so that it is never compiled as a whole."""

    _numpy = np

    def __init__(
        self, eqn: JaxprEqn, operands: Sequence[Any], run_body: Callable[..., list[Any]], mesh_rank: int
    ) -> None:
        super().__init__(eqn, operands, {})
        self._run_body, self.mesh_rank = run_body, mesh_rank

    def repeat(self, first: int, end: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        for trip in range(first, end):
            state = step(trip, state)
        return state

    def jitted(self, job: Hashable, fun: Callable[..., Any]) -> Callable[..., Any]:
        return fun

    def _slice(self, array: Any, position: int) -> Any:
        if isinstance(array, jax.Array) and not self.mesh_rank and not arrays.is_on_one_local_cpu(array):
            return super()._slice(array, position)
        index = (*[slice(None)] * self.mesh_rank, position, ...)
        return move_on_host(lambda values: values[index], array)

    def in_running_lanes(
        self, operands: Sequence[Any], carry: Sequence[Any], new: Sequence[Any], old: Sequence[Any]
    ) -> list[Any]:
        if self._condition is None:
            return list(new)
        is_running = self._is_running(operands, carry)
        if is_running.all():
            return list(new)

        def select(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(np.expand_dims(is_running, tuple(range(is_running.ndim, new.ndim))), new, old)

        return [move_on_host(select, *pair) for pair in zip(new, old, strict=True)]

    @functools.cached_property
    def _trip_counts(self) -> Int[np.ndarray, "..."]:
        carry = self.initial_carry
        is_running = self._is_running(self.operands, carry)
        counts = np.zeros(is_running.shape, int)
        while is_running.any():
            counts += is_running
            carry = self.step(self.operands, carry, 0)
            is_running = self._is_running(self.operands, carry)
        return counts

    def results(self) -> list[Any]:
        """Runs a scan of at least one trip to its end. Returns the final carry, then the stacked outputs."""
        carry, outputs_by_position = self.initial_carry, {}
        for trip in range(self.eqn.params["length"]):
            results = self._run_body(self.body, self.body_inputs(self.operands, carry, trip))
            carry = results[: self.num_carry]
            outputs_by_position[self.position(trip)] = results[self.num_carry :]
        rows = [outputs_by_position[position] for position in sorted(outputs_by_position)]
        stack: Any = np.stack if self.mesh_rank or jax.default_backend() == "cpu" else jnp.stack
        stacked = []
        for column in zip(*rows, strict=True):
            with under_mesh_of(column[0]):
                stacked.append(stack(column, self.mesh_rank))
        return [*carry, *stacked]


def is_batched(condition: jaxprs.SubJaxpr) -> bool:
    """Returns whether `vmap` has given a while loop's condition a value for each example."""
    return bool(condition.jaxpr.outvars[0].aval.shape)  # type: ignore[attr-defined]


def select_lanes(is_running: Bool[Array, "..."], new: Any, old: Any) -> Any:
    """Selects between two pytrees along the leading axes of their leaves."""

    def select(new: Any, old: Any) -> Any:
        sharding = jax.typeof(old).sharding
        options = {"out_sharding": sharding} if any(sharding.spec) else {}
        lanes = lax.broadcast_in_dim(is_running, jnp.shape(old), range(is_running.ndim), **options)
        return lax.select(lanes, new, old)

    return jax.tree.map(select, new, old)


def move_on_host(move: Callable[..., Any], *values: Any) -> Any:
    """Applies a NumPy function that rearranges the leading axes of arrays, which may hold random keys."""
    if not jnp.issubdtype(jnp.result_type(values[0]), jax.dtypes.prng_key):
        return move(*map(np.asarray, values))
    moved = move(*(np.asarray(jax.random.key_data(value)) for value in values))
    return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(values[0]))

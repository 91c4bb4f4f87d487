"""Running a scan or a while loop one trip at a time."""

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

from jaxloupe._compat import arrays, equations, jaxprs


class Loop:
    """A scan or a while loop. Under `vmap` a while loop has lanes, and one that has finished keeps its carry."""

    lead = 0
    """How many axes each value has in front of those of its type."""
    numpy: Any = jnp
    _run_body: Callable[..., list[Any]] = staticmethod(equations.run_body)

    def __init__(self, eqn: JaxprEqn, operands: Sequence[Any], compiled: dict[Hashable, Any]) -> None:
        self._compiled = compiled
        self.eqn, self.operands = eqn, list(map(self._as_operand, operands))
        *tests, self.body = jaxprs.bodies_of(eqn)
        self._test = tests[0] if tests else None
        self.fixed, self.carried = jaxprs.loop_operand_counts(eqn)
        self.start = self.operands[self.fixed : self.fixed + self.carried]

    def _as_operand(self, value: Any) -> Any:
        return jnp.asarray(value)

    def repeat(self, first: Any, end: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
        return lax.fori_loop(first, end, step, state)

    def jitted(self, job: Hashable, fun: Callable[..., Any]) -> Callable[..., Any]:
        """An inner loop is met again in each trip of the outer, and compiles only once."""
        return self._compiled.setdefault((id(self.eqn), job), jax.jit(fun))

    def position(self, trip: Any) -> Any:
        """Of the slice that a scan takes in this trip, and the other way round."""
        return self.eqn.params["length"] - 1 - trip if self.eqn.params.get("reverse") else trip

    def given(self, operands: Sequence[Any], carry: Sequence[Any], trip: Any) -> list[Any]:
        """The operands as one trip sees them."""
        scanned = operands[self.fixed + self.carried :]
        slices = [lax.dynamic_index_in_dim(whole, self.position(trip), keepdims=False) for whole in scanned]
        return [*operands[: self.fixed], *carry, *slices]

    def _ran(self, body: jaxprs.SubJaxpr, operands: Sequence[Any], carry: Sequence[Any], trip: Any) -> list[Any]:
        given = self.given(operands, carry, trip)
        return self._run_body(body, [given[position] for position in body.feeds or ()])

    def step(self, operands: Sequence[Any], carry: Sequence[Any], trip: Any) -> list[Any]:
        new = self._ran(self.body, operands, carry, trip)[: self.carried]
        if self._test is None or not self._test.jaxpr.outvars[0].aval.shape:  # type: ignore[attr-defined]
            return new
        going = self._is_going(operands, carry)
        lanes = [lax.broadcast_in_dim(going, old.shape, range(going.ndim)) for old in carry]
        return list(map(lax.select, lanes, new, carry))

    def _is_going(self, operands: Sequence[Any], carry: Sequence[Any]) -> Bool[Array, "..."]:
        assert self._test is not None
        return self.numpy.asarray(self._ran(self._test, operands, carry, 0)[0])

    def trips(self, index: tuple[int, ...]) -> int:
        """How many the lane of this element makes."""
        if self._test is None:
            return self.eqn.params["length"]
        return int(self._counts[index[: self._counts.ndim]])

    @functools.cached_property
    def _counts(self) -> Int[Array, "..."]:
        def count(operands: list[Any], carry: list[Any]) -> Int[Array, "..."]:
            def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
                return self.step(operands, state[0], 0), state[1] + self._is_going(operands, state[0])

            zeros = jnp.zeros_like(self._is_going(operands, carry), int)
            return lax.while_loop(lambda state: self._is_going(operands, state[0]).any(), step, (carry, zeros))[1]

        return self.jitted("count", count)(self.operands, self.start)


class SteppedLoop(Loop):
    """One whose trips Python makes, so the loop is never compiled. `call` runs a body."""

    numpy = np

    def __init__(self, eqn: JaxprEqn, operands: Sequence[Any], call: Callable[..., list[Any]], lead: int) -> None:
        super().__init__(eqn, operands, {})
        self._run_body, self.lead = call, lead

    def _as_operand(self, value: Any) -> Any:
        return value

    def repeat(self, first: int, end: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        return functools.reduce(lambda state, trip: step(trip, state), range(first, end), state)

    def jitted(self, job: Hashable, fun: Callable[..., Any]) -> Callable[..., Any]:
        return fun

    def given(self, operands: Sequence[Any], carry: Sequence[Any], trip: int) -> list[Any]:
        def sliced(whole: Any) -> Any:
            if isinstance(whole, jax.Array) and not (arrays.is_on_one_local_cpu(whole) or self.lead):
                return lax.dynamic_index_in_dim(whole, self.position(trip), keepdims=False)
            return on_host(lambda own: own[(*[slice(None)] * self.lead, self.position(trip), ...)], whole)

        return [*operands[: self.fixed], *carry, *map(sliced, operands[self.fixed + self.carried :])]

    def step(self, operands: Sequence[Any], carry: Sequence[Any], trip: int) -> list[Any]:
        new = self._ran(self.body, operands, carry, trip)[: self.carried]
        if self._test is None or (going := self._is_going(operands, carry)).all():
            return new

        def chosen(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(np.expand_dims(going, tuple(range(going.ndim, new.ndim))), new, old)

        return [on_host(chosen, *pair) for pair in zip(new, carry, strict=True)]

    @functools.cached_property
    def _counts(self) -> Any:
        carry, going = self.start, self._is_going(self.operands, self.start)
        counts = np.zeros(going.shape, int)
        while going.any():
            carry, counts = self.step(self.operands, carry, 0), counts + going
            going = self._is_going(self.operands, carry)
        return counts

    def results(self) -> list[Any]:
        """Of a scan that makes at least one trip."""
        carry, rows = self.start, {}
        for trip in range(self.eqn.params["length"]):
            found = self._ran(self.body, self.operands, carry, trip)
            carry, rows[self.position(trip)] = found[: self.carried], found[self.carried :]
        columns = zip(*(rows[position] for position in sorted(rows)), strict=True)
        stack: Any = np.stack if self.lead or jax.default_backend() == "cpu" else jnp.stack
        return [*carry, *(stack(column, self.lead) for column in columns)]


def on_host(move: Callable[..., Any], *values: Any) -> Any:
    """Lets NumPy rearrange the leading axes of arrays, which may hold random keys."""
    if not jnp.issubdtype(jnp.result_type(values[0]), jax.dtypes.prng_key):
        return move(*map(np.asarray, values))
    moved = move(*(np.asarray(jax.random.key_data(value)) for value in values))
    return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(values[0]))

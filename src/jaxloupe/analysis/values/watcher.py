"""Running a marked program, and carrying what is seen at its markers out through loops, branches and devices."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import equations, jaxprs, rebuilding, shardings
from jaxloupe.analysis.values import statistics
from jaxloupe.analysis.values.taps import Taps
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, callers_of
from jaxloupe.core.grouping import grouped
from jaxloupe.run.interpreter import Interpreter


class Readings(NamedTuple):
    """By the place of the marker. Each scan and each mesh axis around it adds a leading axis."""

    vectors: dict[Any, Any]
    arrays: dict[int, Any]
    ran: dict[int, Any]
    """For an array in a branch, whether that was taken."""


class Plan:
    def __init__(self, taps: Taps, measured: Collection[int], kept: Collection[int]) -> None:
        self.taps, self.measured, self.kept = taps, set(measured), set(kept)
        self._has_shardings = False
        self.inside: dict[Cell, list[Cell]] = {}
        for cell in taps.markers:
            for caller in callers_of(cell) if cell.index in self.measured or cell.index in self.kept else ():
                self.inside.setdefault(caller, []).append(cell)

    def run(self, jaxpr: jaxprs.AnyJaxpr, inputs: Sequence[Any]) -> tuple[list[Any], Readings]:
        """The vectors come `packed`."""
        self._has_shardings = jax.device_count() > 1 and rebuilding.has_shardings(jaxpr)
        results, seen = _Watcher(jaxprs.as_body(jaxpr), self.taps.cells.top, self, _Devices()).watch(*inputs)
        return results, seen._replace(vectors=packed(seen.vectors))

    def is_spread(self, array: Any) -> bool:
        """Whether XLA may split it. A type without a mesh does not rule that out, if the program has shardings."""
        mesh = jax.typeof(array).sharding.mesh
        return self._has_shardings if mesh.empty else bool(set(mesh.axis_names) - set(mesh.manual_axes))


def packed(vectors: dict[int, Any]) -> dict[tuple[int, ...], Any]:
    """One array for each type, by the places of its rows, since every result of a program takes time."""
    stacks = {}
    for own in map(dict, grouped(vectors.items(), lambda item: jax.typeof(item[1])).values()):
        # In the order in which they were measured, XLA joins whole batches, which compiles faster.
        distinct, places = {id(vector): vector for vector in own.values()}, tuple(sorted(own))
        rows = {key: row for row, key in enumerate(distinct)}
        stacks[places] = jnp.stack(list(distinct.values()), -2)[..., np.array([rows[id(own[p])] for p in places]), :]
    return stacks


def unpacked(stacks: dict[Any, Any]) -> dict[int, Any]:
    return {place: own[..., row, :] for places, own in stacks.items() for row, place in enumerate(places)}


@dataclasses.dataclass(frozen=True)
class _Devices:
    axes: tuple[Any, ...] = ()
    """The manual axes of the `shard_map`s around."""
    varying: dict[int, frozenset[Any]] = dataclasses.field(default_factory=dict)
    """Filled in for each marker: along which of them its array varies."""


class _Watcher(Interpreter):
    def __init__(self, body: jaxprs.SubJaxpr, cells: Sequence[Cell], plan: Plan, devices: _Devices) -> None:
        super().__init__(body)
        self._cells, self._plan, self._devices = {cell.node.key: cell for cell in cells}, plan, devices
        self._seen = Readings({}, {}, {})
        self._waiting: dict[object, dict[int, tuple[Any, list[tuple[int, int | None]]]]] = {}
        """Arrays by type and then by id, since a layer often returns what its last part does, with their markers."""
        self._rearranged: dict[int, Any] = {}
        """By id, the array that one was transposed or reshaped from. It has the same statistics, and needs no copy."""

    def watch(self, *inputs: Any) -> tuple[list[Any], Readings]:
        results = self.run(inputs)
        for kind in list(self._waiting):
            self._measure(kind)
        return results, self._seen

    def run_equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        cell, op = self._cells.get(id(eqn)), eqn.primitive.name
        if op == traits.PROBE and cell:
            self._look(cell, eqn, operands[0])
            return operands
        if cell not in self._plan.inside:
            results = super().run_equation(eqn, operands)
            if op in ("reshape", "squeeze", "transpose"):
                self._rearranged[id(results[0])] = self._rearranged.get(id(operands[0]), operands[0])
            return results
        assert cell is not None
        opened = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        with rebuilding.context_of(eqn):
            results, seen = opened.get(op, self._call)(eqn, cell, operands)
        for known, new in zip(self._seen, seen, strict=True):
            known.update(new)
        return results

    def _look(self, cell: Cell, eqn: JaxprEqn, value: Any) -> None:
        place, taps = cell.index, self._plan.taps
        trips = taps.loops_of(cell)[-1].trips if cell in taps.hoisted else None
        self._devices.varying[place] = shardings.varying_axes(eqn.invars[0].aval)
        if place in self._plan.measured:
            array = self._rearranged.get(id(value), value)
            is_spread = self._plan.is_spread(array)
            waiting = self._waiting.get(kind := statistics.kind_of(array), {})
            if id(array) not in waiting and len(waiting) >= statistics.batch_size(jnp.asarray(array), is_spread):
                self._measure(kind)
            self._waiting.setdefault(kind, {}).setdefault(id(array), (array, []))[1].append((place, trips))
        if place in self._plan.kept:
            axes = list(range(jnp.ndim(value)))
            order = [*(axes.pop(axis) for axis in eqn.params["batch_axes"]), *axes]
            self._seen.arrays[place] = _repeated(self._varying(lax.transpose(value, order)), trips)

    def _measure(self, kind: object) -> None:
        values, markers = zip(*self._waiting.pop(kind).values(), strict=True)
        vectors = statistics.statistics_of_each(values, self._plan.is_spread(values[0]))
        for vector, own in zip(vectors, markers, strict=True):
            self._seen.vectors.update((place, _repeated(self._varying(vector), trips)) for place, trips in own)

    def _varying(self, array: Any) -> Any:
        """So that every trip and every branch gives the same type."""
        return shardings.varying(array, self._devices.axes)

    def _body(self, eqn: JaxprEqn, cell: Cell, number: int, devices: _Devices | None = None) -> Callable[..., Any]:
        body = jaxprs.bodies_of(eqn)[number]
        return lambda *inputs: _Watcher(body, cell.bodies[number], self._plan, devices or self._devices).watch(*inputs)

    def _blanks(self, cell: Cell) -> dict[int, Any]:
        """For what is measured inside one run of a body."""
        outer = len(self._plan.taps.loops_of(cell)) + (cell.node.op in traits.LOOPS)
        inner = {own.index: self._plan.taps.loops_of(own)[outer:] for own in self._plan.inside[cell]}
        return {
            place: self._varying(statistics.blank(tuple(loop.trips for loop in loops if loop.trips is not None)))
            for place, loops in inner.items()
            if place in self._plan.measured
        }

    def _call(self, eqn: JaxprEqn, cell: Cell, operands: list[Any]) -> tuple[Sequence[Any], Readings]:
        op, params, body = eqn.primitive.name, eqn.params, self._body(eqn, cell, 0)
        if op == "jit":

            def placed(*inputs: Any) -> Any:
                results, seen = body(*_constrained(inputs, params["in_shardings"]))
                return _constrained(results, params["out_shardings"]), seen

            return jax.jit(placed)(*operands)
        if op in traits.REMATS and not params["differentiated"]:
            return jax.checkpoint(body, policy=params["policy"], prevent_cse=params["prevent_cse"] is not False)(
                *operands
            )
        if op in traits.REMATS and params["prevent_cse"]:  # Or XLA would keep the forward pass's values after all.
            return body(*_behind_barriers(operands))
        if op.startswith("custom_"):
            # Its rules stay for whoever differentiates the probed function. XLA merges the two copies.
            return super().run_equation(eqn, operands), body(*lax.stop_gradient(operands))[1]
        return body(*operands)

    def _scan(self, eqn: JaxprEqn, cell: Cell, operands: list[Any]) -> tuple[Sequence[Any], Readings]:
        (fixed, carried), params, body = jaxprs.loop_operand_counts(eqn), eqn.params, self._body(eqn, cell, 0)
        is_summed, length = cell in self._plan.taps.summed, params["length"]

        def trip(state: Any, slices: Any) -> Any:
            carry, totals, number = state
            results, seen = body(*operands[:fixed], *carry, *slices)
            if is_summed:
                totals = _after_trip(totals, seen.vectors, length - 1 - number if cell.origin.backward else number)
                seen, number = seen._replace(vectors={}), number + 1
            return (results[:carried], totals, number), (results[carried:], seen)

        start = operands[fixed : fixed + carried], *((self._blanks(cell), 0) if is_summed else ({}, None))
        options = {"length": length, "reverse": params["reverse"], "unroll": params["unroll"]}
        (carry, totals, _), (stacked, seen) = lax.scan(trip, start, operands[fixed + carried :], **options)
        return [*carry, *stacked], seen._replace(vectors=seen.vectors | totals)

    def _while(self, eqn: JaxprEqn, cell: Cell, operands: list[Any]) -> tuple[Sequence[Any], Readings]:
        (test, _), fixed, body = jaxprs.bodies_of(eqn), jaxprs.loop_operand_counts(eqn)[0], self._body(eqn, cell, 1)
        tested = eqn.params["cond_nconsts"]

        def is_going(carry: Sequence[Any]) -> Any:
            return jnp.asarray(equations.run_body(test, [*operands[:tested], *carry])[0])

        def trip(state: Any) -> Any:
            carry, totals, number = state
            results, seen = body(*operands[tested:fixed], *carry)
            if test.jaxpr.outvars[0].aval.shape:  # type: ignore[attr-defined]
                going = is_going(carry)  # Under `vmap`, a lane that has finished keeps its carry.
                lanes = [lax.broadcast_in_dim(going, jnp.shape(old), range(going.ndim)) for old in carry]
                results = list(map(lax.select, lanes, results, carry))
            return results, _after_trip(totals, seen.vectors, number), number + 1

        start = operands[fixed:], self._blanks(cell), 0
        carry, totals, _ = lax.while_loop(lambda state: is_going(state[0]).any(), trip, start)
        return carry, Readings(totals, {}, {})

    def _cond(self, eqn: JaxprEqn, cell: Cell, operands: list[Any]) -> tuple[Sequence[Any], Readings]:
        bodies = [self._body(eqn, cell, number) for number in range(len(cell.bodies))]
        keeps = any(own.index in self._plan.kept for own in self._plan.inside[cell])
        shapes = [jax.eval_shape(functools.partial(body, *operands[1:]))[1] for body in bodies if keeps]

        def branch(number: int) -> Any:
            results, seen = bodies[number](*operands[1:])
            arrays, ran = {}, {}
            for own_number, own in enumerate(shapes):
                for place, like in own.arrays.items():
                    is_here = own_number == number
                    arrays[place] = seen.arrays[place] if is_here else self._varying(jnp.zeros_like(like))
                    ran[place] = self._varying(
                        jnp.broadcast_to(seen.ran.get(place, is_here), np.shape(own.ran.get(place)))
                    )
            vectors = {place: self._varying(statistics.finished(own)) for place, own in seen.vectors.items()}
            return results, Readings(self._blanks(cell) | vectors, arrays, ran)

        return lax.switch(operands[0], [functools.partial(branch, number) for number in range(len(bodies))])

    def _shard_map(self, eqn: JaxprEqn, cell: Cell, operands: list[Any]) -> tuple[Sequence[Any], Readings]:
        """Devices exchange their vectors only here at the end, since they may differ in their trips and branches."""
        axes, varying = equations.manual_axes(eqn), self._devices.varying
        body = self._body(eqn, cell, 0, _Devices((*self._devices.axes, *axes), varying))

        def copied_along(place: int) -> list[Any]:
            return [axis for axis in axes if axis not in varying[place] and eqn.params["check_vma"]]

        def local(*inputs: Any) -> Any:
            results, (vectors, arrays, ran) = body(*inputs)
            for place, vector in vectors.items():
                is_first = sum(map(lax.axis_index, copied_along(place))) == 0
                own = shardings.varying(jnp.where(is_first, statistics.finished(vector), statistics.blank()), axes)
                vectors[place] = statistics.merged(own, axes, statistics.COLLECTIVES)
            lead = (None,) * len(axes)
            return results, Readings(
                vectors, *({place: own[lead] for place, own in found.items()} for found in (arrays, ran))
            )

        results, seen = rebuilding.shard_mapped(eqn, local, Readings(jax.P(), jax.P(*axes), jax.P(*axes)))(*operands)  # type: ignore[arg-type]
        for found in (seen.arrays, seen.ran):
            for place, array in found.items():
                found[place] = _first_copy(array, [axes.index(axis) for axis in copied_along(place)])
        return results, seen


def _repeated(array: Any, trips: int | None) -> Any:
    return array if trips is None else lax.broadcast(array, (trips,))


def _after_trip(totals: dict[int, Any], vectors: dict[int, Any], trip: Any) -> dict[int, Any]:
    return {place: statistics.after_trip(total, vectors[place], trip) for place, total in totals.items()}


def _behind_barriers(values: Sequence[Any]) -> list[Any]:
    """One barrier would make all vary over the devices as any of them does."""
    found, types = list(values), list(map(jax.typeof, values))
    arrays = (place for place, aval in enumerate(types) if isinstance(aval, jax.core.ShapedArray))
    for places in grouped(arrays, lambda place: shardings.varying_axes(types[place])).values():
        for place, value in zip(places, lax.optimization_barrier([values[place] for place in places]), strict=True):
            found[place] = value
    return found


def _constrained(values: Sequence[Any], asked: Sequence[Any]) -> list[Any]:
    def is_set(sharding: Any) -> bool:
        return isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes

    pairs = zip(values, asked, strict=True)
    return [lax.with_sharding_constraint(value, sharding) if is_set(sharding) else value for value, sharding in pairs]


def _first_copy(array: Any, axes: Sequence[int]) -> Any:
    """Along these leading axes, every device has the same."""
    if not axes:
        return array
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        whole = [None if axis in axes else entry for axis, entry in enumerate(sharding.spec)]
        array = jax.sharding.reshard(array, sharding.update(spec=jax.P(*whole)))
    return array[tuple(0 if axis in axes else slice(None) for axis in range(max(axes) + 1))]

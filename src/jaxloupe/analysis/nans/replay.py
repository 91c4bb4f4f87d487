"""Running a loop again up to any trip, with the memory of a few carries."""

from __future__ import annotations

from typing import Any, NamedTuple

from jaxloupe.run.loops import Loop


class _Checkpoint(NamedTuple):
    trip: int
    carry: list[Any]


class Replay:
    """Gives the carry of any trip of a loop.

    A chase asks for ever earlier trips, so the checkpoints grow denser towards the trip that was last asked for.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._checkpoints = [_Checkpoint(0, list(loop.initial_carry))]

        def run_trips(operands: list[Any], carry: list[Any], first: Any, end: Any) -> list[Any]:
            return loop.repeat(first, end, lambda trip, carry: loop.step(operands, carry, trip), carry)

        self._run_trips = loop.jitted("replay", run_trips)

    def carry_before(self, trip: int) -> list[Any]:
        while self._checkpoints[-1].trip > trip:
            self._checkpoints.pop()
        while self._checkpoints[-1].trip < trip:
            last = self._checkpoints[-1]
            halfway = (last.trip + trip + 1) // 2
            carry = self._run_trips(self._loop.operands, last.carry, last.trip, halfway)
            self._checkpoints.append(_Checkpoint(halfway, carry))
        return self._checkpoints[-1].carry

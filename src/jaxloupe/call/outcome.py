"""What a call returned and what it changed, and committing both with real arrays in place of the tracers."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax

from jaxloupe._compat import tracers
from jaxloupe.call.copies import Copies
from jaxloupe.call.holders import holders_of
from jaxloupe.call.leaves import RESULT
from jaxloupe.call.reach import ATOMS, Part, leaves_in, pytree_parts
from jaxloupe.call.snapshot import Mutation, Snapshot
from jaxloupe.frameworks import hijax, is_leaf, nnx, with_children


def carried_changes(snapshot: Snapshot) -> list[Mutation]:
    """Returns the changes to the user's own objects, inside the trace that made them.

    There are none if one holds a tracer that has leaked from an inner transformation, since that has no value.
    The plain call would leave those objects unusable too, so they are best kept as they were.
    """
    changes = snapshot.changes()
    stored = snapshot.tracers_in(part for change in changes for part in change.parts())
    return changes if all(tracers.is_of_current_trace(part.value) for part in stored) else []


class Outcome:
    """The result and the changes of one traced call. It must be made inside the trace, right after the call.

    Attributes:
        outputs: The tracers that the trace must return, the result's first.
        changes: What the call has done to the arguments, and to all else that it reaches.
    """

    def __init__(self, result: Any, copies: Copies, snapshot: Snapshot) -> None:
        self._result, self._copies, self._snapshot = result, copies, snapshot
        self._final_changes = [*copies.changes(nnx.is_variable), *carried_changes(snapshot)]
        self.changes = [*copies.changes(_is_no_variable), *self._final_changes]
        self._hijax_variables: list[tuple[Any, Any]] = []

        listed = list(leaves_in(Part(RESULT, result), pytree_parts))
        changed = [part for change in self.changes for part in change.parts()]
        outputs: dict[int, Part] = {}
        for roots in (listed, [Part(RESULT, result)], changed):
            for part in self._tracers_in(roots):
                outputs.setdefault(id(part.value), part)
        self.outputs = list(outputs.values())

    def _tracers_in(self, roots: Sequence[Part]) -> list[Part]:
        found = []
        for part in self._snapshot.tracers_in(roots):
            if isinstance(part.value, jax.Ref):
                continue  # No trace can return one. An argument's is the user's own again after the commit.
            if not nnx.is_hijax(part.value):
                found.append(part)
            elif id(part.value) not in self._copies.originals:
                plain = hijax.with_hijax(part.value, False, part.value.get_raw_value())
                self._hijax_variables.append((part.value, plain))
                found += self._snapshot.tracers_in([Part(part.path, plain)])
        return found

    def commit(self, values: Sequence[Any]) -> Any:
        """Takes a value for each of `outputs`, leaves the user's objects as the call would, and returns its result.

        Raises:
            TypeError: An array is in an object that cannot be changed or rebuilt, such as a generator.
        """
        replacements = {id(part.value): value for part, value in zip(self.outputs, values, strict=True)}
        # An array that was only handed on is the user's own, as it is in the plain call.
        substitute = Substitution(replacements | self._copies.originals, self._snapshot.seen)
        for tracer, plain in self._hijax_variables:
            substitute.replacements[id(tracer)] = hijax.with_hijax(plain, True, substitute(plain.get_raw_value()))
        result = substitute(self._result)
        # Copied containers are read again, since a callback may have written to them while the program ran.
        changes = [*self._copies.changes(_is_no_variable), *self._final_changes]
        changes = [with_values(change, substitute) for change in changes]

        outputs = {id(part.value) for part in self.outputs}
        roots = [Part(RESULT, result), *(part for change in changes for part in change.parts())]
        for part in self._snapshot.tracers_in(roots):
            if id(part.value) in outputs and substitute.replacements[id(part.value)] is not part.value:
                raise TypeError(
                    f"An array in {part.name} cannot be carried out of the trace, since the object around it cannot"
                    " be rebuilt. Keep it in a pytree, a dataclass or an attribute."
                )
        write(changes)
        return result


def _is_no_variable(copy: object) -> bool:
    return not nnx.is_variable(copy)


def with_values(change: Mutation, convert: Callable[[Any], Any]) -> Mutation:
    """Returns the change with `convert` applied to each value that it stores."""
    converted = {key: convert(change.after[key]) for key in change.keys if key in change.after}
    return change._replace(after=change.after | converted)


def write(changes: Sequence[Mutation]) -> None:
    for change in changes:
        nnx.check_mutable(change.watched.holder.owner)
    for change in changes:
        change.watched.holder.merge(change.watched.contents, change.after)


class Substitution:
    """Replaces objects, by their ids, wherever they are in what a call has made.

    Mutable objects are changed in place, which keeps their order, sharing and cycles. Immutable ones are rebuilt.
    """

    def __init__(self, replacements: Mapping[int, Any], untouched: Container[int] = ()) -> None:
        self.replacements = dict(replacements)
        self._untouched = untouched
        self._visited: list[Any] = []

    def __call__(self, value: Any) -> Any:
        if id(value) in self.replacements:
            return self.replacements[id(value)]
        if type(value) in ATOMS or id(value) in self._untouched:
            return value
        self._visited.append(value)  # It stays alive, so that no other object gets its id.
        self.replacements[id(value)] = value
        self.replacements[id(value)] = self._substituted(value)
        return self.replacements[id(value)]

    def _substituted(self, value: Any) -> Any:
        if type(value) is functools.partial:
            parts = (value.func, value.args, value.keywords)
            fun, args, keywords = new = self(parts)
            return value if new is parts else functools.partial(fun, *args, **keywords)
        if type(value) is types.MethodType:
            owner = self(value.__self__)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)

        holders = holders_of(value, of_libraries=True)
        nnx.move_to_current_trace(value)
        for holder in holders:
            contents = holder.read()
            new = {key: self(item) for key, item in contents.items()}
            if holder.changed_keys(contents, new):
                holder.write(new)
        return value if holders or is_leaf(value) else with_children(value, self)

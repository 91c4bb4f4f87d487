"""Really making a call, as a trial that leaves the user's objects as they were."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloupe._compat import arrays
from jaxloupe.call.holders import ArrayContents, Contents, Holder
from jaxloupe.call.leaves import RESULT, FlatTrees
from jaxloupe.call.reach import ATOMS, Part
from jaxloupe.call.resolving import Call, Static
from jaxloupe.call.snapshot import Snapshot
from jaxloupe.frameworks import is_leaf, nnx


def roots_of(call: Call) -> list[Part]:
    """Returns the objects from which a call reaches all else."""
    return [*(Part((argument.name,), argument.value) for argument in call.arguments), Part(("self",), call.fun)]


def check_concrete(job: str, call: Call) -> None:
    """Refuses a call that cannot be run for real. `job` is the name of the function that was asked to."""
    for argument in call.arguments:
        for keys, leaf in jax.tree.leaves_with_path(argument.value, is_leaf):
            name = argument.name + jax.tree_util.keystr(keys)
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(f"{job} needs values, and {name} is a tracer. Call it outside jit and grad.")
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"{job} needs values, and {name} is only a shape, a ShapeDtypeStruct.")
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ValueError(f"{job} needs the values of {name}, which an earlier call took as a donation.")
    if arrays.is_tracing():
        raise TypeError(f"{job} runs the function, so it cannot be called under jit, grad or vmap.")


class Trial:
    """A context in which a call can be run for real. Leaving it undoes what the call has changed.

    A donated array cannot be brought back, so with `may_donate` the call sees a copy of each JAX array that it reaches.

    Attributes:
        call: The call to make inside the context.
        snapshot: It tells what the call has changed.
    """

    def __init__(self, call: Call, *, may_donate: bool = True) -> None:
        self.call, self._may_donate = call, may_donate
        self._originals: dict[int, tuple[Any, Any]] = {}

    def __enter__(self) -> Trial:
        with contextlib.ExitStack() as stack:
            if self._may_donate:
                self._copy_arrays(stack)
            self.snapshot = stack.enter_context(Snapshot(roots_of(self.call), really_runs=True))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _copy_arrays(self, stack: contextlib.ExitStack) -> None:
        """Puts copies into the user's objects until `stack` closes, since the function may find those by any name."""
        reached = Snapshot(roots_of(self.call), really_runs=True)
        copies = {key: jnp.copy(value) for key, value in reached.seen.items() if _can_be_donated(value)}
        self._originals = {id(copy): (copy, reached.seen[key]) for key, copy in copies.items()}
        mutable = {id(watched.holder.owner) for watched in reached.watched}

        def with_copies(tree: Any) -> Any:
            """Rebuilds tuples and other immutable pytrees. The mutable objects in them get their own turn."""
            if type(tree) in ATOMS:
                return tree
            leaves, treedef = jax.tree.flatten(tree, lambda node: id(node) in mutable or is_leaf(node))
            if not any(id(leaf) in copies for leaf in leaves):
                return tree
            return jax.tree.unflatten(treedef, [copies.get(id(leaf), leaf) for leaf in leaves])

        for _, holder, contents, _ in reached.watched:
            if isinstance(holder, ArrayContents):
                continue
            copied = {key: with_copies(value) for key, value in contents.items()}
            keys = holder.changed_keys(contents, copied)
            if keys:
                stack.callback(_update, holder, {key: contents[key] for key in keys})
                holder.write(copied)
        self.call = self.call.with_values([with_copies(argument.value) for argument in self.call.arguments])

    def original_of(self, value: Any) -> Any:
        """Returns the user's array for a copy, which the call may have donated. Anything else is returned as it is."""
        return self._originals[id(value)][1] if id(value) in self._originals else value

    def run(self) -> Any:
        """Makes the call, without the marks of `static`."""
        args, kwargs = self.call.split([_unmarked(argument.value) for argument in self.call.arguments])
        return self.call.fun(*args, **kwargs)

    def arrays_left(self, result: Any) -> Iterator[Part]:
        """Yields the arrays and floats in the result in JAX's order, and then the arrays that the call has stored."""
        leaves = [Part(leaf.path, leaf.value) for leaf in FlatTrees([(RESULT, result)], split_nnx=True).leaves]
        for root in itertools.chain(leaves, self._stored()):
            if type(root.value) in (float, complex):
                yield Part(root.path, np.asarray(root.value))
            yield from (part for part in self.snapshot.new_objects([root]) if _is_array(part.value))

    def _stored(self) -> Iterator[Part]:
        """Yields what the call has stored, by argument and then by path."""
        stored = [part for change in self.snapshot.changes() for part in change.parts()]
        positions = {argument.name: position for position, argument in enumerate(self.call.arguments)}
        yield from sorted(stored, key=lambda part: (positions.get(part.path[0], len(positions)), part.path))

    def is_rewritten(self, array: Any) -> bool:
        """Returns whether the call has stored it in the place of an equal one, as `nnx.jit` does with all state."""
        for change in self.snapshot.changes():
            for key in change.keys:
                if change.contents.get(key) is array:
                    return _is_equal(self.original_of(change.watched.contents.get(key)), array)
        return False


def _update(holder: Holder, contents: Contents) -> None:
    holder.write(holder.read() | contents)


def _can_be_donated(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_deleted()


def _unmarked(tree: Any) -> Any:
    leaves, treedef = jax.tree.flatten(tree, lambda node: isinstance(node, nnx.node_types()) or is_leaf(node))
    if not any(isinstance(leaf, Static) for leaf in leaves):
        return tree
    return jax.tree.unflatten(treedef, [leaf.value if isinstance(leaf, Static) else leaf for leaf in leaves])


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def _is_equal(old: Any, new: Any) -> bool:
    if not (isinstance(old, jax.Array) and isinstance(new, jax.Array)):
        return False
    return np.asarray(arrays.without_keys(old)).tobytes() == np.asarray(arrays.without_keys(new)).tobytes()

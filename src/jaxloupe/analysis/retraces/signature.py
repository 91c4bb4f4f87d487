"""What a jit's cache sees of a call, without its arrays."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from typing import Any, NamedTuple

import jax

from jaxloupe._compat.jit_wrappers import Wrapper, WrittenCall
from jaxloupe.analysis.retraces.placement import Placement, placement_of
from jaxloupe.call.resolving import Argument, Static, resolve_call, static
from jaxloupe.frameworks import nnx
from jaxloupe.pytree.leaves import is_array, is_number, type_of

_LIBRARIES: dict[Wrapper, str] = {"eqx.filter_jit": "equinox", "eqx.filter_pmap": "equinox", "nnx.jit": "nnx"}


class _TracedLeaf(NamedTuple):
    """Stands for an array."""

    shape: tuple[int, ...]
    dtype: Any
    weak: bool
    sharding: Any


class Signature:
    """The structure, types, placements and static values of a call's arguments. It keeps no array alive."""

    def __init__(self, arguments: list[Argument], library: str) -> None:
        self.is_keyword = {argument.name: argument.keyword is not None for argument in arguments}
        self._static: dict[str, Any] = {}
        traced: dict[str, Any] = {}
        for argument in arguments:
            if isinstance(argument.value, Static):
                self._static[argument.name] = _snapshot(argument.value.value)
            else:
                traced[argument.name] = argument.value

        self._graphdef = None
        if library == "nnx":
            self._graphdef, traced = nnx.split_arguments(traced)
        self._treedef: Any
        leaves, self._treedef = jax.tree.flatten(traced)
        self._leaves = [_cache_key(leaf, traces_numbers=library != "equinox") for leaf in leaves]
        self.placements = [placement_of(leaf) for leaf in leaves]

    @property
    def is_placed(self) -> bool:
        """Whether it is known where all arrays lay, as it is not for a call with tracers."""
        return None not in self.placements

    def forget_placements(self) -> None:
        self.placements = [None] * len(self.placements)

    def shares_trace(self, other: Signature) -> bool:
        """Returns whether one trace serves both calls."""
        return (
            self.is_keyword == other.is_keyword
            and len(self._leaves) == len(other._leaves)
            and all(map(is_same_key, self._leaves, other._leaves))
            and is_same_key(self._static, other._static)
            and is_same_key(self._treedef, other._treedef)
            and is_same_key(self._graphdef, other._graphdef)
        )

    def distance(self, other: Signature) -> int:
        """Estimates the number of differences, which is much cheaper than finding them."""
        pairs = list(itertools.zip_longest(self._leaves, other._leaves))
        pairs += [(self._static.get(name), other._static.get(name)) for name in self._static | other._static]
        pairs += [(self._treedef, other._treedef), (self._graphdef, other._graphdef)]
        pairs += [(self.is_keyword, other.is_keyword)]
        return sum(not is_same_key(left, right) for left, right in pairs)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments by name, with a `ShapeDtypeStruct` for each leaf that is traced."""
        return self._rebuilt([_abstract(leaf) for leaf in self._leaves])

    def placed_arrays(self) -> dict[str, tuple[jax.ShapeDtypeStruct, Placement | None]]:
        """Returns the type and the placement of each traced leaf, by its path."""
        leaves = [_abstract(leaf) for leaf in self._leaves]
        # Merging NNX's objects changes the order of the leaves, so they are found again by identity.
        placements = dict(zip(map(id, leaves), self.placements, strict=True))
        arrays = {}
        for name, tree in self._rebuilt(leaves).items():
            for keys, leaf in jax.tree.leaves_with_path(tree):
                if isinstance(leaf, jax.ShapeDtypeStruct) and id(leaf) in placements:
                    arrays[name + jax.tree_util.keystr(keys)] = leaf, placements[id(leaf)]
        return arrays

    def _rebuilt(self, leaves: list[Any]) -> dict[str, Any]:
        traced = self._treedef.unflatten(leaves)
        if self._graphdef is not None:
            traced = nnx.merge_arguments(self._graphdef, traced)
        values = {**traced, **self._static}
        return {name: values[name] for name in self.is_keyword}


def signature_of(written: WrittenCall, wrapper: Wrapper) -> Signature:
    """Returns the signature of a call, with the arguments under the names that the user's function has for them."""
    args = [static(value) if position in written.static else value for position, value in enumerate(written.args)]
    kwargs = {key: static(value) if key in written.static else value for key, value in written.kwargs.items()}
    call = resolve_call(written.fun, args, kwargs)
    library = _LIBRARIES.get(wrapper, "jax")
    if library == "equinox":  # All partials of one function share a jit, to which they are a static argument.
        arguments = [*call.arguments, Argument(static(call.fun), name="the function")]
    else:
        arguments = [argument for argument in call.arguments if not argument.bound]
    arguments += [Argument(static(value), name=name) for name, value in written.extra_static.items()]
    arguments += [Argument(value, name=name) for name, value in written.extra_traced.items()]
    return Signature(arguments, library)


def is_same_key(left: Any, right: Any) -> bool:
    """Compares two values as a cache does, so that two partials of one function differ. It never raises."""
    try:
        return left is right or (type(left) is type(right) and bool(left == right))
    except Exception:
        return False


def _cache_key(leaf: Any, traces_numbers: bool) -> Any:
    if isinstance(leaf, jax.Array | jax.Ref):
        aval = jax.typeof(leaf)
        return _TracedLeaf(aval.shape, aval.dtype, getattr(aval, "weak_type", False), _sharding_in(aval))
    if isinstance(leaf, jax.ShapeDtypeStruct):
        # Asking for its own type would warn of a 64-bit dtype once x64 is off.
        aval = jax.typeof(leaf.update(dtype=bool, weak_type=False))
        return _TracedLeaf(*type_of(leaf), _sharding_in(aval))
    if is_array(leaf) or (traces_numbers and is_number(leaf)):
        return _TracedLeaf(*type_of(leaf), None)
    return leaf


def _sharding_in(aval: Any) -> Any:
    sharding = getattr(aval, "sharding", None)
    return None if sharding is None or sharding.mesh.empty else sharding


def _snapshot(value: Any) -> Any:
    """Copies a dataclass that compares by its fields, since it may be changed in place before the next call."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    snapshot = copy.copy(value)
    return snapshot if is_same_key(snapshot, value) else value


def _abstract(leaf: Any) -> Any:
    if type(leaf) is not _TracedLeaf:
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak, sharding=leaf.sharding)

"""Recognising the objects of Equinox and Flax. Flax is looked up, never imported."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
from equinox._module._prebuilt import BoundMethod


def nnx() -> Any:
    """`flax.nnx`, or None if nobody has imported it."""
    return sys.modules.get("flax.nnx")


def linen() -> Any:
    return sys.modules.get("flax.linen")


def nnx_types() -> tuple[type, ...]:
    """The classes whose instances NNX tracks by identity."""
    return (nnx().Pytree, nnx().Variable) if hasattr(nnx(), "Pytree") else ()


def module_types() -> tuple[type, ...]:
    return (eqx.Module, nnx().Module) if hasattr(nnx(), "Module") else (eqx.Module,)


def is_equinox_wrapper(cls: type) -> bool:
    """`filter_grad`, `filter_vmap` and their kin return modules, but those are not layers."""
    return cls.__module__.startswith("equinox.") and not cls.__module__.startswith("equinox.nn.")


def nnx_split(nodes: object) -> tuple[Any, Any]:
    # Graph mode is what keeps shared layers shared, and the user may have turned it off.
    return nnx().split(nodes, graph=True)


def nnx_walk(module: object) -> Iterator[tuple[tuple[Any, ...], Any]]:
    return nnx().iter_graph(module, graph=True)


def is_state_sharding(value: object) -> bool:
    return bool(nnx_types()) and isinstance(value, nnx().StateSharding)


def as_partial(fun: object) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None:
    """The function and bound arguments of a partial application or a bound method."""
    if isinstance(fun, functools.partial | eqx.Partial):
        return fun.func, fun.args, fun.keywords
    if isinstance(fun, types.MethodType | BoundMethod):
        return fun.__func__, (fun.__self__,), {}
    return None


def is_method_of(value: object, fun: object) -> bool:
    """Whether `value` is a layer and `fun`, perhaps under a jit, is defined in its class."""
    if not isinstance(value, module_types()) or is_equinox_wrapper(type(value)):
        return False
    owner = getattr(fun, "__qualname__", "").rpartition(".")[0]
    return any(cls.__qualname__ == owner for cls in type(value).__mro__)


def without_wrapper_fields(path: tuple[str, ...]) -> tuple[str, ...]:
    """`filter_vmap(model)` keeps the model in a private field, which the user never wrote."""
    root, *rest = path
    return (root, *itertools.dropwhile("._fun".__eq__, rest))


def static_attributes(node: object) -> dict[str, Any]:
    """What a pytree node holds by name, where that can be told. Its children are among these."""
    if nnx_types() and isinstance(node, nnx().Variable):
        return dict(node.get_metadata())
    found = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):
        found |= {f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)}
    return {name: value for name, value in found.items() if not name.startswith("_pytree__")}


NNX_SHARDING_KEY = "out_sharding"

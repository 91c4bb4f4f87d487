"""Recognising the objects of Equinox and Flax. Flax is looked up, never imported."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
from equinox._module._prebuilt import BoundMethod
from jax._src import core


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


def nnx_split_arguments(arguments: Any) -> tuple[Any, Any]:
    """A pytree's NNX objects as one graph definition, and the rest of it beside their state."""
    leaves, treedef = jax.tree.flatten(arguments, lambda node: isinstance(node, nnx_types()))
    nodes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, nnx_types())}
    graphdef, state = nnx_split(nodes)
    return (treedef, graphdef), ({i: leaf for i, leaf in enumerate(leaves) if i not in nodes}, state)


def nnx_merge_arguments(definition: Any, parts: Any) -> Any:
    (treedef, graphdef), (others, state) = definition, parts
    leaves = others | nnx().merge(graphdef, state)
    return treedef.unflatten([leaves[i] for i in range(len(leaves))])


def nnx_walk(module: object) -> Iterator[tuple[tuple[Any, ...], Any]]:
    return nnx().iter_graph(module, graph=True)


def is_nnx_state(value: object) -> bool:
    return isinstance(value, getattr(nnx(), "State", ()))


def is_state_sharding(value: object) -> bool:
    return bool(nnx_types()) and isinstance(value, nnx().StateSharding)


def as_partial(fun: object) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None:
    """The function and bound arguments of a partial application or a bound method."""
    if isinstance(fun, functools.partial | eqx.Partial):
        return fun.func, fun.args, fun.keywords
    if isinstance(fun, types.MethodType | BoundMethod):
        return fun.__func__, (fun.__self__,), {}
    if inspect.isfunction(fun) and fun.__code__.co_name == "cache_args_wrapper" and nnx_types():
        closure = inspect.getclosurevars(fun).nonlocals  # nnx.cached_partial
        return closure["f"], tuple(closure["cached_args"]), {}
    if type(fun).__name__ == "SimpleJitPartialWrapped" and nnx_types():
        return _jit_partial(fun)
    return None


def under_nnx_grad(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`nnx.grad` hides the signature of the function that it wraps."""
    while inspect.isfunction(fun) and fun.__name__ == "grad_wrapper" and "f" in fun.__code__.co_freevars:
        fun = inspect.getclosurevars(fun).nonlocals["f"]
    return fun


def closed_over(fun: types.FunctionType) -> tuple[Any, ...]:
    """Without the call stack that the callback of `eqx.error_if` keeps for its message."""
    is_equinox = fun.__globals__.get("__name__") == "equinox._errors"
    cells = zip(fun.__code__.co_freevars, fun.__closure__ or (), strict=True)
    return tuple(cell.cell_contents for name, cell in cells if not (is_equinox and name == "stack"))


def _jit_partial(fun: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """`nnx.jit_partial` keeps the bound models flattened, and a jit that takes them as one first argument."""
    closure = inspect.getclosurevars(fun.fun).nonlocals
    models = closure["partial_treedef"].unflatten(fun.partial_args)
    if closure["graph"]:
        models = nnx().extract.from_tree2(models, recreate_variables=False)
    info = fun.jitted_fn._jit_info

    def positions(given: tuple[int, ...]) -> list[int]:
        return [p for i in given for p in (range(len(models)) if i == 0 else [i - 1 + len(models)])]

    in_shardings = fun.in_shardings
    if isinstance(in_shardings, tuple | list):
        in_shardings = (*[None] * len(models), *in_shardings[1:])
    jitted = nnx().jit(
        closure["fun"],
        in_shardings=in_shardings,
        out_shardings=fun.out_shardings,
        static_argnums=positions(info.static_argnums),
        static_argnames=info.static_argnames,
        donate_argnums=positions(info.donate_argnums),
        keep_unused=info.keep_unused,
    )
    return jitted, tuple(models), {}


def with_traced_attributes_as_data(tree: Any) -> Any:
    """Flax takes a tracer that `__init__` assigns to an attribute for static, and so hides it from JAX."""
    if not nnx_types() or core.trace_state_clean():
        return tree

    def mended(node: Any) -> Any:
        children, treedef = jax.tree.flatten(node, lambda n: n is not node and isinstance(n, nnx().Pytree))
        new = [mended(child) if child is not node and isinstance(child, nnx().Pytree) else child for child in children]
        is_data = getattr(node, "_pytree__nodes", {})
        attributes = vars(node).items() if is_data else ()
        hidden = {k: v for k, v in attributes if isinstance(v, jax.core.Tracer) and not is_data.get(k, True)}
        if not hidden and all(map(operator.is_, new, children)):
            return node
        copy = jax.tree.unflatten(treedef, new)
        for name, value in hidden.items():
            setattr(copy, name, nnx().data(value))
        return copy

    return mended(tree)


def is_method_of(value: object, fun: object) -> bool:
    """Whether `value` is a layer and `fun`, perhaps under a jit, is defined in its class."""
    if not isinstance(value, module_types()) or is_equinox_wrapper(type(value)):
        return False
    owner = getattr(fun, "__qualname__", "").rpartition(".")[0]
    return any(cls.__qualname__ == owner for cls in type(value).__mro__)


def without_wrapper_fields(path: tuple[str, ...]) -> tuple[str, ...]:
    """`filter_vmap(model)` keeps the model in a private field, which the user never wrote."""
    root, *rest = path
    return (root, *itertools.dropwhile(("._fun", ".__self__").__contains__, rest))


def static_attributes(node: object) -> dict[str, Any]:
    """What a pytree node holds by name, where that can be told. Its children are among these."""
    if nnx_types() and isinstance(node, nnx().Variable):
        return dict(node.get_metadata())
    found = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):
        found |= {f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)}
    return {name: value for name, value in found.items() if not name.startswith("_pytree__")}


NNX_SHARDING_KEY = "out_sharding"

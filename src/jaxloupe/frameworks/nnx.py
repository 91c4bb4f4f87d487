"""NNX: objects that are known by identity, its wrappers, and the metadata of its Variables."""

from __future__ import annotations

import contextlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding

from jaxloupe._compat import arrays
from jaxloupe.core.functions import closure_of, frames_from
from jaxloupe.core.order import post_order
from jaxloupe.frameworks.axes import AxisChange

TRACE_STATE = "_pytree__state"
"""The attribute in which a module notes the trace that made it. It is no part of the module's state."""

_NAMES_OF_AXES = ("out_sharding", "optimizer_sharding")
_SEARCHES = frozenset("Optimizer iter_graph map pop recursive_map split state update variables".split())


def api() -> Any:
    """Returns `flax.nnx`, or None if nobody has imported it."""
    return sys.modules.get("flax.nnx")


def node_types() -> tuple[type, ...]:
    """Returns the classes whose instances NNX tracks by identity."""
    return (api().Pytree, api().Variable) if hasattr(api(), "Pytree") else ()


def module_types() -> tuple[type, ...]:
    return (api().Module,) if hasattr(api(), "Module") else ()


def variable_types() -> tuple[type, ...]:
    return node_types()[1:]


def is_variable(value: object) -> bool:
    return isinstance(value, variable_types())


def is_hijax(value: object) -> bool:
    """Returns whether it is a Variable with `hijax=True`, or a tracer of one. Those are no pytrees."""
    return isinstance(value, getattr(sys.modules.get("flax.nnx.variablelib"), "HijaxVariable", ()))


def _is_plain_node(value: object) -> bool:
    """Unlike `isinstance`, it leaves out hijax Variables, which belong to no trace."""
    return issubclass(type(value), node_types())


def check_mutable(node: Any) -> None:
    """Raises NNX's own error if `node` is one of its objects, and was made outside the current transformation."""
    if not _is_plain_node(node):
        return
    if is_variable(node):
        node._check_can_update()
    else:
        node._check_valid_context(lambda: f"Cannot mutate {type(node).__name__} from a different trace level")


def set_raw_value(variable: Any, value: Any) -> None:
    """Sets it whichever trace the Variable belongs to."""
    variable.set_raw_value(value, _unsafe_bypass_check=True)


def _trace_state_name(node: object) -> str:
    return "_trace_state" if is_variable(node) else TRACE_STATE


def move_to_current_trace(node: object) -> None:
    """NNX objects can be changed only in the trace that made them. This lets one be changed in the current trace."""
    if _is_plain_node(node):
        name = _trace_state_name(node)
        object.__setattr__(node, name, type(getattr(node, name))())


@contextlib.contextmanager
def borrowed_by_current_trace(objects: Iterable[object]) -> Iterator[None]:
    """Inside it, the current trace can change the NNX objects among these. The caller must undo those changes."""
    nodes = [node for node in objects if _is_plain_node(node) and hasattr(node, _trace_state_name(node))]
    states = [getattr(node, _trace_state_name(node)) for node in nodes]
    try:
        for node in nodes:
            move_to_current_trace(node)
        yield
    finally:
        for node, state in zip(nodes, states, strict=True):
            object.__setattr__(node, _trace_state_name(node), state)


def is_trace_level_error(error: BaseException) -> bool:
    """Returns whether it is NNX's refusal to change an object from outside the trace."""
    return isinstance(error, getattr(sys.modules.get("flax.errors"), "TraceContextError", ()))


def is_state_type(cls: type) -> bool:
    return issubclass(cls, getattr(api(), "State", ()))


def is_state_sharding(value: object) -> bool:
    return isinstance(value, getattr(api(), "StateSharding", ()))


def is_bookkeeping(attribute: str) -> bool:
    return attribute.startswith("_pytree__")


def split(nodes: object) -> tuple[Any, Any]:
    # Graph mode is what keeps shared layers shared, and the user may have turned it off.
    return api().split(nodes, graph=True)


def split_arguments(arguments: Any) -> tuple[Any, Any]:
    """Returns a pytree's NNX objects as one graph definition, and the rest of it beside their state."""
    leaves, treedef = jax.tree.flatten(arguments, lambda node: isinstance(node, node_types()))
    nodes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, node_types())}
    graphdef, state = split(nodes)
    return (treedef, graphdef), ({i: leaf for i, leaf in enumerate(leaves) if i not in nodes}, state)


def merge_arguments(definition: Any, parts: Any) -> Any:
    (treedef, graphdef), (others, state) = definition, parts
    leaves = others | api().merge(graphdef, state)
    return treedef.unflatten([leaves[i] for i in range(len(leaves))])


def walk(module: object) -> Iterator[tuple[tuple[Any, ...], Any]]:
    return api().iter_graph(module, graph=True)


def metadata_views(variables: Iterable[Any]) -> list[Mapping[str, Any]]:
    """Returns the Variables' own dicts, to be read only. `get_metadata` copies each, which takes far longer."""
    return list(map(operator.attrgetter("_var_metadata"), variables))


def with_metadata(variable: Any, metadata: dict[str, Any]) -> Any:
    """Returns a new Variable with this metadata alone. Unlike `copy`, it runs no hook and looks at no value."""
    children, treedef = jax.tree.flatten(variable, lambda node: node is not variable)
    copy = jax.tree.unflatten(treedef, children)
    copy.set_metadata(metadata)
    return copy


def with_axes_named(variable: Any, change: AxisChange) -> Any:
    """Moves the names of its axes in place, so `variable` must be newly made."""
    for key, names in changed_metadata(variable.get_metadata(), change).items():
        variable.set_metadata(key, names)
    if change.removed != change.added:  # These run the Variable's `on_remove_axis` and `on_add_axis`.
        if change.removed:
            variable.remove_axis(change.axis, None)
        for axis in change.new_axes:
            variable.add_axis(axis, None)
    return variable


def changed_metadata(metadata: Mapping[str, Any], change: AxisChange) -> dict[str, Any]:
    return {key: _names(metadata[key], change) for key in _NAMES_OF_AXES if metadata.get(key)}


def _names(names: Any, change: AxisChange) -> Any:
    if isinstance(names, NamedSharding):
        return change.sharding(names)
    if isinstance(names, Format):
        return Format(_layout(names.layout, change), _names(names.sharding, change))
    return change.names(names) if isinstance(names, tuple | list | jax.P) else names


def _layout(layout: Any, change: AxisChange) -> Any:
    """New axes are the most major, so that each member lies in memory as it did."""
    if not isinstance(layout, Layout):
        return layout
    old_axes = change.entries(range(change.rank))
    new = [axis for axis, old in enumerate(old_axes) if old is None]
    kept = [old_axes.index(old) for old in layout.major_to_minor if old in old_axes]
    return layout.update(major_to_minor=(*new, *kept))


def under_grad(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function inside `nnx.grad`, which hides its signature."""
    while inspect.isfunction(fun) and fun.__name__ == "grad_wrapper" and "f" in fun.__code__.co_freevars:
        fun = closure_of(fun)["f"]
    return fun


def as_partial(fun: object) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None:
    if inspect.isfunction(fun) and fun.__code__.co_name == "cache_args_wrapper" and node_types():
        closure = closure_of(fun)  # nnx.cached_partial
        return closure["f"], tuple(closure["cached_args"]), {}
    if type(fun).__name__ == "SimpleJitPartialWrapped" and node_types():
        return _jit_partial(fun)
    return None


def _jit_partial(fun: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """`nnx.jit_partial` keeps the bound models flattened, and a jit that takes them as one first argument."""
    closure = closure_of(fun.fun)
    models = closure["partial_treedef"].unflatten(fun.partial_args)
    if closure["graph"]:
        models = api().extract.from_tree2(models, recreate_variables=False)
    info = fun.jitted_fn._jit_info

    def positions(argnums: tuple[int, ...]) -> list[int]:
        """Numbers the arguments as they are with the models spread out."""
        spread: list[int] = []
        for argnum in argnums:
            spread += range(len(models)) if argnum == 0 else [argnum - 1 + len(models)]
        return spread

    in_shardings = fun.in_shardings
    if isinstance(in_shardings, tuple | list):
        in_shardings = (*[None] * len(models), *in_shardings[1:])
    jitted = api().jit(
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
    """Returns the tree with all its tracers as leaves. Flax takes one that `__init__` assigns for static."""
    if not node_types() or not arrays.is_tracing():
        return tree

    def mended(node: Any) -> Any:
        children, treedef = jax.tree.flatten(node, lambda n: n is not node and isinstance(n, api().Pytree))
        new = [mended(child) if child is not node and isinstance(child, api().Pytree) else child for child in children]
        is_data = getattr(node, "_pytree__nodes", {})
        attributes = vars(node).items() if is_data else ()
        hidden = {}
        for name, value in attributes:
            if isinstance(value, jax.core.Tracer) and not is_data.get(name, True):
                hidden[name] = value
        if not hidden and all(map(operator.is_, new, children)):
            return node
        copy = jax.tree.unflatten(treedef, new)
        for name, value in hidden.items():
            setattr(copy, name, api().data(value))
        return copy

    return mended(tree)


class _TracersAsData:
    """While any thread is inside it, NNX objects that are made hold their tracers as data.

    Otherwise `jax.tree.map` passes over them, and evermore's `Where` and `StatErrors` fail under every trace.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._added: set[type] = set()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        # `nnx.register_data_type` adds to this set, and has no inverse.
        registry: set[type] = getattr(sys.modules.get("flax.nnx.pytreelib"), "DATA_REGISTRY", set())
        with self._lock:
            self._users += 1
            self._added |= set(post_order([jax.core.Tracer], type.__subclasses__)) - registry
            registry |= self._added
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    registry -= self._added
                    self._added = set()


tracers_as_data = _TracersAsData()


def running_search() -> tuple[str, int] | None:
    """Returns the NNX function that is looking for Variables in the caller's node, and the stack level of its caller.

    It is None where NNX only carries the node, as in `nnx.jit`, and for our own calls.
    """
    name = None
    for level, frame in enumerate(frames_from(sys._getframe(2)), 2):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package == "flax" and name != "Optimizer":
            name = "Optimizer" if module.endswith(".optimizer") else frame.f_code.co_name
        elif package not in ("flax", "jax"):
            return (f"nnx.{name}", level) if name in _SEARCHES and package != "jaxloupe" else None
    return None

"""Seeing modules run and bodies called, for as long as some thread is tracing.

Equinox and NNX offer no hook, so their classes' methods are replaced by descriptors, and the `bind` of
JAX's calling primitives likewise. To a thread that is not tracing, these give the original.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import Primitive, primitives

from jaxloupe import frameworks
from jaxloupe._compat import jaxprs, stacks
from jaxloupe._compat.jits import jit_settings
from jaxloupe.capture.call import Call
from jaxloupe.capture.frames import may_be_users
from jaxloupe.capture.jit_caches import tracing_context
from jaxloupe.capture.patches import Patch, Patches
from jaxloupe.capture.recorder import CallTag, ModuleTag, Recorder, current_recorder, recorded_by
from jaxloupe.core.order import post_order
from jaxloupe.core.origin import ModuleRef
from jaxloupe.frameworks import equinox, linen
from jaxloupe.pytree.groups.marks import members_shown_to

T = TypeVar("T")

_CALLING_PRIMITIVES = (
    primitives.jit_p,
    primitives.remat_p,
    primitives.scan_p,
    primitives.while_p,
    primitives.cond_p,
    primitives.custom_jvp_call_p,
    primitives.custom_vjp_call_p,
)


def record(recorder: Recorder, trace: Callable[[], T]) -> T:
    intercepting = getattr(linen.api(), "intercept_methods", contextlib.nullcontext)
    with (
        tracing_context(recorder.cache_key),
        recorded_by(recorder),
        intercepting(_intercept_linen),
        members_shown_to(recorder.name_member),
    ):
        return _patches.around(lambda: recorder.around(trace))


def run_inside(tag: ModuleTag, module: object, recorder: Recorder, job: Callable[[], Any]) -> Any:
    """This function's frame marks, in a traceback, where the module was entered."""
    recorder.running.append(module)
    try:
        with stacks.tagged(tag):
            result = job()
            with recorded_by(None):
                recorder.note_result(tag.ref.seen, module, result)
                return recorder.returned(result)
    finally:
        recorder.running.pop()


def make_call(call: Call, values: Sequence[Any]) -> Any:
    args, kwargs = call.split(values)
    is_method = bool(args) and call.arguments[0].bound and frameworks.is_method_of(args[0], call.fun)
    job = functools.partial(call.fun, *args, **kwargs)
    return _run(args[0], job) if is_method else job()


def _intercept_linen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    job = functools.partial(method, *args, **kwargs)
    return job() if context.method_name == "setup" else _run(context.module, job)


def _run(module: Any, job: Callable[[], Any]) -> Any:
    recorder, tag = current_recorder(), None
    if recorder is None or (recorder.running and recorder.running[-1] is module):
        return job()
    if isinstance(module, linen.module_types()) and getattr(module, "scope", None) is not None:
        path = linen.path_of(module, recorder.running)
        tag = ModuleTag(ModuleRef(None, (), path[0], path[1:], type(module).__name__, recorder.seen()))
    elif frameworks.is_layer(module):  # A mixin may serve other classes too.
        with recorded_by(None):  # Walking a module may call its methods.
            tag = recorder.module_tag(module)
    return job() if tag is None else run_inside(tag, module, recorder, job)


class _Method:
    """Stands in a class for one of its methods."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @functools.cached_property
    def _recorded(self) -> Callable[..., Any]:
        original = self.original

        def bound(module: object, /, *args: Any, **kwargs: Any) -> Any:
            return original.__get__(module, type(module))(*args, **kwargs)

        @functools.wraps(original, updated=())
        def recorded(module: object, /, *args: Any, **kwargs: Any) -> Any:
            method = original if inspect.isfunction(original) else bound
            return _run(module, functools.partial(method, module, *args, **kwargs))

        return recorded

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if current_recorder() is None or (instance is None and not inspect.isfunction(self.original)):
            return self.original.__get__(instance, owner)
        return self._recorded if instance is None else types.MethodType(self._recorded, instance)


def _tagging_bind(primitive: Primitive) -> Callable[..., Any]:
    own_bind, name = vars(primitive).get("bind"), primitive.name

    def tagging_bind(*operands: Any, **params: Any) -> Any:
        # The class's is looked up each time, since probing by line replaces it.
        recorder, bind = current_recorder(), own_bind or types.MethodType(type(primitive).bind, primitive)
        if recorder is not None and name == "jit":
            recorder.caches.check_inner(params["jaxpr"])
        if recorder is None or jaxprs.is_inlined_while_tracing(params) or _is_tagged_already(name):
            return bind(*operands, **params)
        tag = recorder.call_tag(name, operands, params)
        params = stacks.with_body_watched(params, functools.partial(recorder.note_inputs, tag, operands))
        with stacks.tagged(tag):
            return bind(*operands, **params)

    return tagging_bind


def _is_tagged_already(primitive: str) -> bool:
    """Transformations bind a call again, with operands that the user never passed."""
    for entry in reversed(stacks.name_stack()):
        if isinstance(entry, stacks.Tag) or stacks.is_scope(entry):
            return isinstance(entry, CallTag) and entry.primitive == primitive
    return False


def _subclasses(bases: tuple[type, ...]) -> set[type]:
    return set(post_order(bases, type.__subclasses__)).difference(bases)


def _is_entry_point(cls: type, name: str, attribute: object) -> bool:
    if name == "__call__":
        is_method = hasattr(type(attribute), "__get__") and not isinstance(attribute, staticmethod | classmethod)
    else:
        is_function = inspect.isfunction(attribute) or (callable(attribute) and jit_settings(attribute) is not None)
        is_method = is_function and name not in getattr(cls, "__dataclass_fields__", ())
    return is_method and not isinstance(attribute, _Method) and not getattr(attribute, "__isabstractmethod__", False)


def _mixins(layers: set[type]) -> Iterator[type]:
    """The plain classes that layers inherit from, apart from those of Python and of the frameworks."""
    for base in {base for cls in layers for base in cls.__mro__} - layers:
        functions = (inspect.unwrap(member) for member in vars(base).values() if hasattr(type(member), "__get__"))
        if any(inspect.isfunction(fun) and may_be_users(fun.__code__.co_filename) for fun in functions):
            yield base


def _missing_patches() -> Iterator[Patch]:
    for primitive in (*_CALLING_PRIMITIVES, stacks.shard_map_primitive()):
        if getattr(primitive.bind, "__module__", None) != __name__:  # That of remat has a `bind` of its own.
            yield primitive, "bind", _tagging_bind(primitive)
    layers = {cls for cls in _subclasses(frameworks.module_types()) if not equinox.is_wrapper(cls)}
    # Linen's hook covers its own classes, but not their mixins.
    for cls in (*layers, *_mixins(layers | _subclasses(linen.module_types()))):
        for name, attribute in list(vars(cls).items()):
            if (name == "__call__" or name[0] != "_") and _is_entry_point(cls, name, attribute):
                yield cls, name, _Method(attribute)


_patches = Patches(_missing_patches)

"""Stand-ins for metadata, such as a name or a bound, that differs among the parameters at one place in a stack.

One trace serves many members, so it must not see any one's metadata. A function that does ask for it is traced
again, for members that agree on it.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
from jaxtyping import PyTree

from jaxloupe.core.functions import frames_from


class Watch:
    """The stand-ins of one trace, and the fields whose real values it needed."""

    def __init__(self) -> None:
        self._given: list[Varying] = []
        self.needed: set[Hashable] = set()

    def stand_in(self, field: Hashable, name: str, like: type, array: Any = None) -> Varying:
        """`array` is each member's own value, for metadata that is a number."""
        made = (Varying if array is None else VaryingNumber)(name, like)
        made._watch, made._field, made._array = self, field, array
        self._given.append(made)
        return made

    def settled(self, result: PyTree) -> PyTree:
        """Ends the watch. A number that is a leaf of `result` becomes its array; other stand-ins just go along."""
        nodes = jax.tree.leaves(result, lambda node: type(node) is VaryingNumber)
        if any(type(node) is VaryingNumber for node in nodes):
            result = jax.tree.map(lambda leaf: leaf, result)
        self.close()
        return result

    def close(self) -> None:
        """A result may hold stand-ins, and must not keep the tracers alive."""
        for given in self._given:
            given._watch = given._array = None


def _is_jax_asking() -> bool:
    """JAX's caches compare static data. A miss is always safe there, and needs no value."""
    modules = (frame.f_globals.get("__name__", "") for frame in frames_from(sys._getframe(1)))
    return next(module for module in modules if module != __name__).startswith("jax.")


@jax.tree_util.register_static
class Varying:
    _watch: Watch | None = None
    _field: Hashable = None
    _array: Any = None

    def __init__(self, name: str, like: type = object) -> None:
        self._name, self._like = name, like

    def _need(self, *_: object, **__: object) -> NoReturn:
        if self._watch is not None:
            self._watch.needed.add(self._field)
        raise TypeError(f"`{self._name}` differs among the parameters here. `Groups.shared` has each one's.")

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __call__ = _need
    __int__ = __index__ = __float__ = __complex__ = __array__ = _need

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if self._watch is None or _is_jax_asking() else self._like

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._watch is None or _is_jax_asking():
            raise AttributeError(f"`{self._name}` differs among the parameters here, so it has no `{name}`.")
        self._need()

    def __eq__(self, other: Any) -> Any:
        if self._watch is None:
            return isinstance(other, Varying) and other._watch is None and other._name == self._name
        return self is other or (not _is_jax_asking() and self._need())

    def __hash__(self) -> int:
        return hash(self._name) if self._watch is None or _is_jax_asking() else self._need()

    def __repr__(self) -> str:
        return f"<each member's {self._name}>" if self._watch is None or _is_jax_asking() else self._need()


@jax.tree_util.register_pytree_node_class
class VaryingNumber(Varying):
    """Computes as each member's own number. It is a pytree so that a jitted function, as most of `jax.numpy` is,
    receives the plain array."""

    def __jax_array__(self) -> Any:
        return self._need() if self._array is None else self._array

    def __getattr__(self, name: str) -> Any:
        is_type = name in ("shape", "ndim", "size", "dtype") and issubclass(self._like, jax.Array)
        return getattr(self._array, name) if is_type and self._array is not None else super().__getattr__(name)

    def __neg__(self) -> VaryingNumber:
        watch = self._watch or self._need()
        return watch.stand_in(self._field, self._name, self._like, -self._array)  # type: ignore[return-value]

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [self.__jax_array__()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Any]) -> Any:
        return children[0]


def _computing(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*operands: Any) -> Any:
        own = [x for x in operands if type(x) is VaryingNumber]
        arrays = [
            issubclass(x._like, jax.Array) if type(x) is VaryingNumber else isinstance(x, jax.Array) for x in operands
        ]
        if not any(arrays):  # Among themselves, Python's and NumPy's numbers have more digits than JAX may.
            own[0]._need()
        return operation(*(x.__jax_array__() if type(x) is VaryingNumber else x for x in operands))

    return compute


for _name in "add sub mul truediv floordiv mod pow lt le gt ge".split():
    _operation = getattr(operator, _name)
    setattr(VaryingNumber, f"__{_name}__", _computing(_operation))
    setattr(VaryingNumber, f"__r{_name}__", _computing(lambda a, b, operation=_operation: operation(b, a)))

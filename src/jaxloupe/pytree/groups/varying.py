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


class MetadataWatch:
    """Makes the stand-ins of one trace, and records the fields whose real values the function asked for."""

    def __init__(self) -> None:
        self._stand_ins: list[Varying] = []
        self.needed: set[Hashable] = set()

    def stand_in(self, field: Hashable, name: str, like: type, array: Any = None) -> Varying:
        """Returns a stand-in for metadata of the class `like`. For a number, `array` is each member's traced value."""
        stand_in = Varying(name, like) if array is None else VaryingNumber(name, like)
        stand_in._watch, stand_in._field, stand_in._array = self, field, array
        self._stand_ins.append(stand_in)
        return stand_in

    def finish(self, result: PyTree) -> PyTree:
        """Ends the watch. A number that is a leaf of `result` becomes its array; other stand-ins just go along."""
        nodes = jax.tree.leaves(result, lambda node: type(node) is VaryingNumber)
        if any(type(node) is VaryingNumber for node in nodes):
            result = jax.tree.map(lambda leaf: leaf, result)  # A `VaryingNumber` unflattens to its array.
        self.close()
        return result

    def close(self) -> None:
        """Detaches the stand-ins, since a result may hold them and must not keep tracers alive."""
        for stand_in in self._stand_ins:
            stand_in._watch = stand_in._array = None


def _is_jax_asking() -> bool:
    """Returns whether the caller is JAX, whose caches compare static data. A miss is safe there, and needs no value."""
    modules = (frame.f_globals.get("__name__", "") for frame in frames_from(sys._getframe(1)))
    return next(module for module in modules if module != __name__).startswith("jax.")


@jax.tree_util.register_static
class Varying:
    """Stands in for metadata that differs among the members. Any use raises, and tells the watch which field it was."""

    _watch: MetadataWatch | None = None
    _field: Hashable = None
    _array: Any = None

    def __init__(self, name: str, like: type = object) -> None:
        self._name, self._like = name, like

    def _demand_value(self, *_: object, **__: object) -> NoReturn:
        if self._watch is not None:
            self._watch.needed.add(self._field)
        raise TypeError(f"`{self._name}` differs among the parameters here. `Groups.shared` has each one's.")

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __call__ = _demand_value
    __int__ = __index__ = __float__ = __complex__ = __array__ = _demand_value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if self._watch is None or _is_jax_asking() else self._like

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._watch is None or _is_jax_asking():
            raise AttributeError(f"`{self._name}` differs among the parameters here, so it has no `{name}`.")
        self._demand_value()

    def __eq__(self, other: Any) -> Any:
        if self._watch is None:
            return isinstance(other, Varying) and other._watch is None and other._name == self._name
        if self is other or _is_jax_asking():
            return self is other
        self._demand_value()

    def __hash__(self) -> int:
        return hash(self._name) if self._watch is None or _is_jax_asking() else self._demand_value()

    def __repr__(self) -> str:
        return f"<each member's {self._name}>" if self._watch is None or _is_jax_asking() else self._demand_value()


@jax.tree_util.register_pytree_node_class
class VaryingNumber(Varying):
    """Stands in for a number, and computes as each member's own.

    It is a pytree so that a jitted function, as most of `jax.numpy` is, receives the plain array.
    """

    def __jax_array__(self) -> Any:
        return self._demand_value() if self._array is None else self._array

    def __getattr__(self, name: str) -> Any:
        is_type = name in ("shape", "ndim", "size", "dtype") and issubclass(self._like, jax.Array)
        return getattr(self._array, name) if is_type and self._array is not None else super().__getattr__(name)

    def __neg__(self) -> VaryingNumber:
        watch = self._watch or self._demand_value()
        return watch.stand_in(self._field, self._name, self._like, -self._array)  # type: ignore[return-value]

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [self.__jax_array__()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Any]) -> Any:
        return children[0]


def _is_jax_array(operand: Any) -> bool:
    return issubclass(operand._like, jax.Array) if type(operand) is VaryingNumber else isinstance(operand, jax.Array)


def _operator_method(operation: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[[VaryingNumber, Any], Any]:
    def method(self: VaryingNumber, other: Any) -> Any:
        # Among themselves, Python's and NumPy's numbers compute with more digits than JAX may.
        if not _is_jax_array(self) and not _is_jax_array(other):
            self._demand_value()
        left = self.__jax_array__()
        right = other.__jax_array__() if type(other) is VaryingNumber else other
        return operation(right, left) if reflected else operation(left, right)

    return method


for _name in "add sub mul truediv floordiv mod pow lt le gt ge".split():
    _operation = getattr(operator, _name)
    setattr(VaryingNumber, f"__{_name}__", _operator_method(_operation, reflected=False))
    setattr(VaryingNumber, f"__r{_name}__", _operator_method(_operation, reflected=True))

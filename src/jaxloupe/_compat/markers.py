"""An identity primitive, by which a value and its gradient can be found after any transformation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxloupe.core import traits

_marker = Primitive(traits.PROBE)


def marked(value: Any, mark: object) -> Any:
    """Returns `value` unchanged, and leaves an equation with the parameters `mark`, `role` and `batch_axes`.

    The role is `"value"`, `"tangent"` or `"gradient"`. `batch_axes` has the position of the axis of each `vmap` around
    the equation, outermost first.
    """
    return _marker.bind(value, mark=mark, role="value", batch_axes=())


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, role: str, **params: Any) -> tuple[Any, Any]:
    (primal,), (tangent,) = primals, tangents
    if role == "value" and type(tangent) is not ad.Zero:
        tangent = _marker.bind(tangent, role="tangent", **params)
    return _marker.bind(primal, role=role, **params), tangent


def _transpose(cotangent: Any, _: Any, *, role: str, **params: Any) -> list[Any]:
    if role == "tangent" and type(cotangent) is not ad.Zero:
        cotangent = _marker.bind(cotangent, role="gradient", **params)
    return [cotangent]


def _batched(operands: Sequence[Any], axes: Sequence[int], *, batch_axes: tuple[int, ...], **params: Any) -> Any:
    return _marker.bind(*operands, batch_axes=(*axes, *batch_axes), **params), axes[0]


_marker.def_impl(lambda value, **_: value)
_marker.def_abstract_eval(lambda aval, **_: aval)
mlir.register_lowering(_marker, lambda context, value, **_: [value])
ad.primitive_jvps[_marker] = _jvp
ad.primitive_transposes[_marker] = _transpose
batching.primitive_batchers[_marker] = _batched

"""`upcast` in a Flax layer that has no `dtype`, and so converts its input to the type of its parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import is_called_by
from jaxloupe.analysis.lint.flow import type_of
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.core import traits
from jaxloupe.core.array_type import ArrayType
from jaxloupe.core.cells import Cell, Cells, Source
from jaxloupe.core.origin import Frame, ModuleRef
from jaxloupe.core.paths import key_of

_PROMOTERS = ("flax.linen.dtypes", "flax.linen.normalization", "flax.nnx.nn.dtypes", "flax.nnx.nn.normalization")
_PARAMETER_NAMES = ("bias", "embedding", "kernel", "lora_a", "lora_b", "negative_slope", "scale")
_MOVING_DATA = traits.REARRANGING | traits.MARKERS | traits.RESHARDS | {"all_gather", "dynamic_slice"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerWithoutDtype(Mistake):
    rule = "upcast"
    once_per_line = True

    layer: str
    class_name: str
    narrow: ArrayType
    wide_dtype: str

    def message(self) -> str:
        name = self.layer if self.layer == self.class_name else f"{self.layer} ({self.class_name})"
        return (
            f"{self.narrow} is promoted to {self.wide_dtype} because {name} has no dtype, and so takes that of its"
            f" parameters. Give it dtype={_jnp_name(self.narrow.dtype)}. If you mean it, say so with"
            f" dtype={_jnp_name(self.wide_dtype)}."
        )


def _jnp_name(dtype: str) -> str:
    return "jnp." + dtype.replace("f", "float", 1)


def layers_without_dtype(cells: Cells) -> Iterator[LayerWithoutDtype]:
    """Yields each promotion whose result is still wide when it reaches a matrix product or an output.

    A norm that works in float32 does no harm if its result is narrowed again before the next product.
    """
    promotions: dict[Source, Cell] = {}  # For each wide value, the conversion that it comes from.
    for cell in cells.all:
        node = cell.node
        if cell.origin.backward:
            continue
        if node.op == "convert_element_type" and _promotes_input(cell):
            promotions[Source(cell, 0)] = cell
            continue
        if not promotions or not node.types:
            continue
        for wire in cell.wires:
            convert = promotions.get(wire.source)
            if convert is None:
                continue
            result, wide = wire.returned_as or 0, convert.node.types[0]
            if node.types[result].dtype != wide.dtype:
                continue
            if node.op in traits.PRODUCTS:
                if not is_called_by(cell, "flax") or _is_in_layer_without_dtype(cell):
                    yield _mistake(convert)
            elif node.kind != "output":
                promotions.setdefault(Source(cell, result), convert)
            elif node.types[0].size >= wide.size:  # Running statistics are smaller.
                yield _mistake(convert)


def _mistake(convert: Cell) -> LayerWithoutDtype:
    layer = convert.origin.innermost_module
    assert layer is not None
    return LayerWithoutDtype(
        line=convert.origin.line_text,
        cells=(convert,),
        layer=layer.path,
        class_name=layer.class_name,
        narrow=type_of(convert.wires[0]),
        wide_dtype=convert.node.types[0].dtype,
    )


def _promotes_input(convert: Cell) -> bool:
    if not convert.wires:
        return False
    before, after = type_of(convert.wires[0]), convert.node.types[0]
    widens = before.is_float and after.is_float and before.bits < after.bits and not before.weak
    return (
        widens
        and is_called_by(convert, *_PROMOTERS)
        and _is_in_layer_without_dtype(convert)
        and not _is_in_users_layer(convert)
        and not _is_parameter(convert)  # Parameters may be kept narrow only to save memory.
    )


def _is_in_users_layer(convert: Cell) -> bool:
    """Returns whether the innermost layer runs the user's code, which may ignore that layer's `dtype` field."""
    for step in reversed(convert.origin.steps):
        if type(step) is ModuleRef:
            return False
        if type(step) is Frame and step.is_user:
            return True
    return False


def _is_in_layer_without_dtype(cell: Cell) -> bool:
    layer = cell.origin.innermost_module
    return layer is not None and layer.seen.lacks_dtype


def _is_parameter(cell: Cell) -> bool:
    """Returns whether a value is a constant or an input with a parameter's name, however it has been moved since."""
    while cell.wires and cell.carried_from is None and (cell.node.kind == "input" or cell.node.op in _MOVING_DATA):
        cell = cell.wires[0].cell
    if cell.node.kind != "input":
        return cell.node.kind == "constant"
    keys = [key_of(step) for step in cell.node.path[1:]]
    if keys[-1:] == ["value"]:  # A parameter may be boxed, as in `nnx.Param`.
        keys.pop()
    return bool(keys) and keys[-1] in _PARAMETER_NAMES

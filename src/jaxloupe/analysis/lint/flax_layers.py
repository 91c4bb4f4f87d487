"""`upcast` in a Flax layer that has no `dtype`, and so converts its input to the type of its parameters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from jaxloupe.analysis.lint.context import is_called_by
from jaxloupe.analysis.lint.flow import type_of
from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells, Source
from jaxloupe.core.origin import Frame, ModuleRef

_PROMOTERS = ("flax.linen.dtypes", "flax.linen.normalization", "flax.nnx.nn.dtypes", "flax.nnx.nn.normalization")
_PARAMETER = re.compile(r"[.'](kernel|bias|scale|embedding|lora_[ab]|negative_slope)\W*(value)?$")
_HANDING_ON = traits.REARRANGING | traits.MARKERS | traits.RESHARDS | {"all_gather", "dynamic_slice"}


def layers_without_dtype(cells: Cells) -> Iterator[tuple[str, str]]:
    """A norm that works in float32 does no harm if its result is narrowed again before the next product."""
    causes: dict[Source, Cell] = {}
    for cell in cells.all:
        node = cell.node
        if cell.origin.backward:
            continue
        if node.op == "convert_element_type" and _promotes_input(cell):
            causes[Source(cell, 0)] = cell
            continue
        for wire in cell.wires if causes else ():
            if (cause := causes.get(wire.source)) is None:
                continue
            result, wide = wire.returned_as or 0, cause.node.types[0]
            if not node.types or node.types[result].dtype != wide.dtype:
                continue
            if node.op in traits.PRODUCTS:
                if not is_called_by(cell, "flax") or _is_in_layer_without_dtype(cell):
                    yield cause.origin.line_text, _message(cause)
            elif node.kind != "output":
                causes.setdefault(Source(cell, result), cause)
            elif node.types[0].size >= wide.size:  # Running statistics are smaller.
                yield cause.origin.line_text, _message(cause)


def _promotes_input(convert: Cell) -> bool:
    if not convert.wires:
        return False
    before, after = type_of(convert.wires[0]), convert.node.types[0]
    widens = before.is_float and after.is_float and before.bits < after.bits and not before.weak
    return (
        widens
        and is_called_by(convert, *_PROMOTERS)
        and _is_in_layer_without_dtype(convert)
        and not _is_asked_for(convert)
        and not _is_parameter(convert)
    )


def _is_asked_for(convert: Cell) -> bool:
    """The user's own layer may pass Flax's functions any dtype, whatever its field says."""
    steps = itertools.takewhile(lambda step: type(step) is not ModuleRef, reversed(convert.origin.steps))
    return any(type(step) is Frame and step.is_user for step in steps)


def _is_in_layer_without_dtype(cell: Cell) -> bool:
    layer = cell.origin.innermost_module
    return layer is not None and layer.seen.lacks_dtype


def _is_parameter(cell: Cell) -> bool:
    """Parameters may be kept narrow only to save memory."""
    while cell.wires and cell.carried_from is None and (cell.node.kind == "input" or cell.node.op in _HANDING_ON):
        cell = cell.wires[0].cell
    return cell.node.kind == "constant" or (cell.node.kind == "input" and bool(_PARAMETER.search(cell.node.name)))


def _message(convert: Cell) -> str:
    layer = convert.origin.innermost_module
    assert layer is not None
    narrow, wide = type_of(convert.wires[0]), convert.node.types[0].dtype
    name = layer.path if layer.path == layer.class_name else f"{layer.path} ({layer.class_name})"
    return (
        f"{narrow} is promoted to {wide} because {name} has no dtype, and so takes that of its parameters."
        f" Give it dtype={_spelled(narrow.dtype)}. If you mean it, say so with dtype={_spelled(wide)}."
    )


def _spelled(dtype: str) -> str:
    return "jnp." + dtype.replace("f", "float", 1)

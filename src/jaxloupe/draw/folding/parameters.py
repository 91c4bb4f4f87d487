"""The parameters that each layer reads."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Collection

from jaxloupe.core import traits
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.origin import ModuleRef, Path
from jaxloupe.draw.folding.box import Box

_KEY = re.compile(r"""[^.\[\]'"]+""")
_STEP = re.compile(r"[.\[]")
_HANDING_ON = traits.REARRANGING - {"tuple"} | traits.MARKERS | {"squeeze"}


class ParameterReads:
    def __init__(self, cells: Cells) -> None:
        self._sources: dict[Cell, Cell] = {}
        """The argument that a cell is, or is a cast, a slice or a loop's view of."""
        self._read_by: defaultdict[Cell, set[Cell]] = defaultdict(set)
        self._of_module: defaultdict[str, set[Cell]] = defaultdict(set)
        self._layers: defaultdict[Cell, set[str]] = defaultdict(set)
        self._models: dict[Cell, tuple[str, ...]] = {}
        """Linen names the layers of two models of one class alike. The start of an argument's name tells them apart."""
        self._is_compiled = cells.has_fusions
        for cell in cells.all:
            if cell.node.kind == "input" and cell.caller is None:
                if "size" in cell.node.params:
                    self._sources[cell] = cell
                continue
            sources = [self._sources[wire.cell] for wire in cell.wires if wire.cell in self._sources]
            if len(sources) == len(cell.wires) == 1 and (cell.node.kind == "input" or cell.node.op in _HANDING_ON):
                self._sources[cell] = sources[0]
            elif sources and cell.count and not cell.origin.backward:
                self._note(cell, sources)
        self.all = {source for sources in self._read_by.values() for source in sources}
        for cell in cells.inputs:  # The layer may get a masked or normalized copy, which was made outside it.
            if cell.node.params.get("is_parameter") and cell.users:
                for step in _STEP.finditer(cell.node.name):
                    if (path := cell.node.name[: step.start()]) in self._of_module:
                        self._of_module[path].add(cell)

    def _note(self, reader: Cell, sources: list[Cell]) -> None:
        modules = reader.origin.modules
        for source in sources if modules else ():
            model = () if source.node.params["is_parameter"] else _linen_model(source, modules)
            if model is not None:
                self._models[source] = model
                self._read_by[reader].add(source)
                self._layers[source].add(modules[-1].path)
                for ref in modules:
                    self._of_module[ref.path].add(source)

    def of(self, box: Box) -> Collection[Cell]:
        """A module's are its own wherever XLA has moved the work on them."""
        if box.backward or not self.all:
            return ()
        read = self._read_in(box)
        if not box.paths or not (read or self._is_compiled):
            return read
        found = {source for path in box.paths for source in self._of_module.get(path, ())}
        models = {self._models.get(source, ()) for source in read or found}
        return {own for own in found if self._models.get(own, ()) in models} if read or len(models) == 1 else ()

    def _read_in(self, box: Box) -> set[Cell]:
        return {source for cell in filter(self._read_by.__contains__, box.cells()) for source in self._read_by[cell]}

    def tied(self, box: Box) -> set[Cell]:
        """Those that it reads and that are read by more than one layer."""
        return {source for source in self._read_in(box) if len(self._layers[source]) > 1}

    def count(self, box: Box) -> int:
        return sum(source.node.params["size"] for source in self.of(box))


def _linen_model(argument: Cell, modules: list[ModuleRef]) -> tuple[str, ...] | None:
    """Linen tells a weight's name, and its argument ends in that. This is what comes before."""
    keys = _KEY.findall(argument.node.name)
    for module in modules:
        names = (_keys_of(path) for path in module.seen.weights)
        if found := max((len(own) for own in names if keys[-len(own) :] == own), default=0):
            return tuple(keys[:-found])
    return None


@functools.lru_cache(maxsize=4096)
def _keys_of(path: Path) -> list[str]:
    return _KEY.findall("".join(path))

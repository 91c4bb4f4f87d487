"""A module that XLA or JAX saved, with the same face as the stages of a traced call."""

from __future__ import annotations

import copy
import functools
import re
from pathlib import Path
from typing import Any, NoReturn, get_args

from jaxloupe._compat import hlo
from jaxloupe.capture.packages import checked_packages, with_packages
from jaxloupe.core.graph import Region, regions
from jaxloupe.core.text import check_choice, printable
from jaxloupe.errors import JaxloupeError
from jaxloupe.stages.comments import lines_by_key
from jaxloupe.stages.hlo.assignment import Assignment, read_assignment
from jaxloupe.stages.hlo.graph import hlo_graph
from jaxloupe.stages.hlo.optimized import Optimized
from jaxloupe.stages.hlo.stable_listing import stable_listing
from jaxloupe.stages.hlo.text import HloListing
from jaxloupe.stages.saved.file import SavedFile, read_saved, refusal
from jaxloupe.stages.stages import Stage, TextOptions

_COMPLAINT = re.compile(r"(?:was parsing |(?<!\S)-:)(\d+):\d+: error: (.*)")
_LOST_LOCATION = re.compile("alias was never defined|undefined symbol alias")
_FORMAT_NAMES = {"hlo": "HLO text", "proto": "HLO proto", "stablehlo": "StableHLO text", "bytecode": "MLIR bytecode"}


class SavedStages:
    held: tuple[str, ...] = ()
    platform = capture = None

    def __init__(self, path: Path, saved: SavedFile | None = None) -> None:
        """`saved` is the module, if the file holds other things too."""
        self._path = path
        self._format, content, self.first_line = saved or read_saved(path)
        self._text = content.decode() if self._format in ("stablehlo", "dot") else None
        self._proto = content if self._format == "proto" else None
        self.name = path.stem
        self.stages: tuple[Stage, ...] = ()
        if self._format == "dot":
            return
        self._module = self._parse(content)
        self.name = self._module.name.removeprefix("jit_") or path.stem
        self.stages = ("stablehlo", "hlo") if self._text else ("hlo",)
        if hlo.is_scheduled(self._module):
            self.stages = ("optimized", "hlo")

    @property
    def dot_text(self) -> str | None:
        return self._text if self._format == "dot" else None

    def _parse(self, content: bytes) -> Any:
        try:
            return hlo.parse(self._format, content)
        except ValueError as error:
            found = _COMPLAINT.search(str(error))
            cause = f"line {int(found[1]) + self.first_line - 1}: {found[2]}" if found else str(error).strip()
            cause = printable(cause.partition("\n")[0].partition(". Allowed attributes")[0].rstrip(":"))
            # Text that is cut anywhere but in its closing list of locations does not get this far.
            last_line = content.rstrip().rpartition(b"\n")[2]
            is_cut = last_line.startswith(b"#loc") and not 0 < last_line.count(b"(") == last_line.count(b")")
            may_be_cut = is_cut or _LOST_LOCATION.search(cause) or self._format in ("proto", "bytecode")
            state = "truncated, damaged" if may_be_cut else "invalid"
            message = f"this {_FORMAT_NAMES[self._format]} is {state} or from another version of XLA ({cause[:200]})."
            raise refusal(self._path, message) from None

    def _check(self, stage: Stage | None) -> None:
        if stage is not None and stage not in self.stages:
            check_choice("stage", stage, get_args(Stage))
            held = f"the {self.stages[0]!r} stage" if self.stages else "a drawing"
            raise ValueError(f"{self._path.name} holds only {held}, not the {stage!r} stage. Leave the stage out.")

    def text(self, stage: Stage | None, options: TextOptions) -> str:
        if options.compact:
            raise ValueError("compact=True is a listing of the 'jaxpr' stage, which a saved module does not have.")
        self._check(stage)
        if self._text is not None and stage != "hlo":
            if options.source:
                raise ValueError(f"source=True needs the 'hlo' stage: {self._path.name} is shown as it was saved.")
            return self._text if self._format == "dot" else stable_listing(self._text)
        return self._listing.commented(lines_by_key(self._graph)) if options.source else self._listing.text

    def graph(self, stage: Stage | None) -> Region:
        if self._format == "dot":
            raise JaxloupeError(f"{self._path.name} is a drawing, not a program. It can only be drawn as it is.")
        self._check(stage)
        return self._graph

    def optimized(self) -> Optimized:
        graph = self.graph(None)
        if "optimized" not in self.stages:
            raise JaxloupeError(f"{self._path.name} has not been optimized. Open the dump from after optimizations.")
        return Optimized(graph, hlo.donations(self._module), self._assignment)

    def _assignment(self) -> Assignment | None:
        return read_assignment(self._graph, *hlo.saved_assignment(self._proto)) if self._proto else None

    @functools.cached_property
    def _listing(self) -> HloListing:
        return HloListing(self._module)

    @functools.cached_property
    def _graph(self) -> Region:
        return hlo_graph(self._module, self._listing, None, self.name, (), ())

    def including(self, packages: tuple[str, ...]) -> SavedStages:
        before = [node.origin for region in regions(self.graph(None)) for node in region.nodes]
        checked = checked_packages(packages, {frame.file for origin in before for frame in origin.frames})
        included = copy.copy(self)
        del included._graph
        for node, origin in zip((n for region in regions(included._graph) for n in region.nodes), before, strict=True):
            node.origin = with_packages(origin, checked)
        return included

    def for_platform(self, name: str) -> NoReturn:
        raise JaxloupeError(f"{self._path.name} has been lowered already. Trace the function to lower it anew.")

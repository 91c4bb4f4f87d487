"""A module that XLA or JAX saved, with the same interface as the stages of a traced call."""

from __future__ import annotations

import copy
import functools
import re
from pathlib import Path
from typing import Any, NoReturn, get_args

from jaxloupe._compat import hlo
from jaxloupe.capture.packages import checked_packages, with_packages
from jaxloupe.core.graph import Node, Region, regions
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
        """Opens `path`. If the file holds more than a module, as a profile does, pass the module as `saved`."""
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
        if hlo.is_scheduled(self._module):
            self.stages = ("optimized", "hlo")
        elif self._format == "stablehlo":
            self.stages = ("stablehlo", "hlo")
        else:
            self.stages = ("hlo",)

    @property
    def dot_text(self) -> str | None:
        return self._text if self._format == "dot" else None

    def _parse(self, content: bytes) -> Any:
        try:
            return hlo.parse(self._format, content)
        except ValueError as error:
            cause = _short_cause(str(error), self.first_line)
            is_binary = self._format in ("proto", "bytecode")
            # Text that is cut anywhere but in its closing list of locations does not get this far.
            may_be_cut = is_binary or _ends_inside_a_location(content) or _LOST_LOCATION.search(cause)
            state = "truncated, damaged" if may_be_cut else "invalid"
            message = f"this {_FORMAT_NAMES[self._format]} is {state} or from another version of XLA ({cause[:200]})."
            raise refusal(self._path, message) from None

    def _check_has_stage(self, stage: Stage | None) -> None:
        if stage is not None and stage not in self.stages:
            check_choice("stage", stage, get_args(Stage))
            contents = f"the {self.stages[0]!r} stage" if self.stages else "a drawing"
            raise ValueError(f"{self._path.name} holds only {contents}, not the {stage!r} stage. Leave the stage out.")

    def text(self, stage: Stage | None, options: TextOptions) -> str:
        if options.compact:
            raise ValueError("compact=True is a listing of the 'jaxpr' stage, which a saved module does not have.")
        self._check_has_stage(stage)
        if self._text is not None and stage != "hlo":
            if options.source:
                raise ValueError(f"source=True needs the 'hlo' stage: {self._path.name} is shown as it was saved.")
            return self._text if self._format == "dot" else stable_listing(self._text)
        if options.source:
            return self._listing.commented(lines_by_key(self._graph))
        return self._listing.text

    def graph(self, stage: Stage | None) -> Region:
        if self._format == "dot":
            raise JaxloupeError(f"{self._path.name} is a drawing, not a program. It can only be drawn as it is.")
        self._check_has_stage(stage)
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
        """Returns the same module, with the lines of these packages counted as the user's."""
        nodes = _all_nodes(self.graph(None))
        files: set[str] = set()
        for node in nodes:
            files.update(frame.file for frame in node.origin.frames)
        checked = checked_packages(packages, files)
        included = copy.copy(self)
        del included._graph  # The copy builds a graph of its own, so that ours keeps its origins.
        for new_node, node in zip(_all_nodes(included._graph), nodes, strict=True):
            new_node.origin = with_packages(node.origin, checked)
        return included

    def for_platform(self, name: str) -> NoReturn:
        raise JaxloupeError(f"{self._path.name} has been lowered already. Trace the function to lower it anew.")


def _all_nodes(main: Region) -> list[Node]:
    return [node for region in regions(main) for node in region.nodes]


def _short_cause(complaint: str, first_line: int) -> str:
    """Returns the gist of a parser's complaint, with its line counted from the top of the file."""
    located = _COMPLAINT.search(complaint)
    if located:
        complaint = f"line {int(located[1]) + first_line - 1}: {located[2]}"
    gist = complaint.strip().partition("\n")[0].partition(". Allowed attributes")[0]
    return printable(gist.rstrip(":"))


def _ends_inside_a_location(content: bytes) -> bool:
    last_line = content.rstrip().rpartition(b"\n")[2]
    is_complete = b"(" in last_line and last_line.count(b"(") == last_line.count(b")")
    return last_line.startswith(b"#loc") and not is_complete

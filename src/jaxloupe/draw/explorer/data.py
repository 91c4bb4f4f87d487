"""What the explorer's script knows of a program. `script/program.js` reads each row by position."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from jaxloupe.core.cells import Cell
from jaxloupe.core.graph import Node, Operand, Region
from jaxloupe.core.grouping import Numbered
from jaxloupe.core.origin import Frame, ModuleRef, Origin, Step
from jaxloupe.core.text import printable
from jaxloupe.draw import style
from jaxloupe.draw.explorer.answers import Answers, Measure, Remark
from jaxloupe.draw.explorer.instances import Instances, times_of
from jaxloupe.draw.explorer.privacy import LEFT_OUT, holds_text
from jaxloupe.draw.explorer.views import Views
from jaxloupe.draw.folding import captions
from jaxloupe.draw.folding.box import NAMED, Box
from jaxloupe.draw.folding.shading import ByDtype
from jaxloupe.draw.folding.view_dot import Drawing
from jaxloupe.draw.labels import shortened
from jaxloupe.draw.page import Page

_MAX_TEXT = 240
_MAX_TYPES = 40

AS_DRAWN = "as drawn"
"""The name of a shading that the script cannot work out, and so gets for each view."""


def _text(text: str) -> str:
    return printable(shortened(text, _MAX_TEXT))


class ProgramData:
    def __init__(self, page: Page, views: Views, answers: Answers, source_text: bool) -> None:
        self._page, self._source_text, self._cells = page, source_text, page.tree.cells.all
        self._views, self._answers = views, answers
        self._facts, self._steps, self._stacks, self._code = Numbered(), Numbered(), Numbered(), Numbered()
        self._stack_of = functools.cache(self._stack)
        self._step_of = functools.cache(self._step)
        self._boxes = {box: number for number, box in enumerate(page.tree.root.boxes())}

    def as_json(self) -> dict[str, Any]:
        tree, cells, answers = self._page.tree, self._cells, self._answers
        start, around = self._views.first, self._views.around_first
        views = [self._view(*view) for view in self._views.made]
        instances, withins = Instances(tree), Numbered()
        boxes = []
        for box in self._boxes:
            parent = tree.parents.get(box, None if box is tree.root else around if box is start else tree.root)
            # The cells of any other box follow from the tree.
            made_up = None if box is tree.root or box in tree.parents else sorted(c.index for c in box.cells())
            number = self._boxes[parent] if parent else -1
            title, repeat = _text(captions.heading(box, "", parent.repeat if parent else 1)), instances.repeats.get(box)
            repeat_row = repeat and [_text(repeat.pattern), repeat.members]
            boxes.append(
                [title, _text(box.detail), number, box.kind in NAMED, box.backward, repeat_row, made_up, times_of(box)]
            )
        outline = answers.outline
        return {
            "boxes": boxes,
            "views": views,
            "factsOfCell": self._facts_of_cells(),
            "stackOfCell": [self._stack_of(cell.origin) for cell in cells],
            "boxOfCell": [self._boxes[tree.box_of[cell]] if cell in tree.box_of else 0 for cell in cells],
            "withinOfCell": [withins(instances.of_cell.get(cell, ())) for cell in cells],
            "rowOfCell": list(map(outline.row_of, cells)) if outline else [],
            # Distances repeat from layer to layer, and so pack well.
            "usesOfCell": [[cell.index - w.cell.index for w in cell.wires] for cell in cells],
            "weights": self._weights(),
            "withins": list(withins.rows),
            "instances": [[_text(label), _text(family)] for label, family in instances.members],
            "facts": list(self._facts.rows),
            "stacks": list(self._stacks.rows),
            "steps": list(self._steps.rows),
            "code": list(self._code.rows),
            "measures": list(map(self._measure, answers.measures)),
            "lists": [[name, list(map(self._remark, remarks))] for name, remarks in answers.lists.items()],
            "outline": outline
            and {
                "columns": outline.columns,
                "rows": [[row.parent, _text(row.name), _text(row.about), row.figures] for row in outline.rows],
                "note": outline.note,
            },
            "shade": answers.shade,
            "paints": self._paints(),
        }

    def _view(self, box: Box, drawing: Drawing, picture: int) -> dict[str, Any]:
        def numbers(boxes: list[Box]) -> list[int]:
            return [self._boxes.setdefault(box, len(self._boxes)) for box in boxes]

        inside = drawing.nodes[: len(drawing.nodes) - len(drawing.view.neighbours)]
        view: dict[str, Any] = {
            "box": numbers([box])[0],
            "picture": picture,
            "nodes": numbers(drawing.nodes),
            "inside": len(inside),
            "frames": numbers(drawing.frames),
        }
        if self._answers.shade == AS_DRAWN and (shading := self._page.folder.shading):
            legend = shading.legend(inside)
            view["legend"] = legend.entries
            view["shades"] = [[legend.paints[own], _text(shading.note(own))] for own in inside]
        return view

    def _weights(self) -> list[tuple[int, int, int]]:
        """Each cell that reads parameters, with their array and its size."""
        tree = self._page.tree
        readers = (cell for leaf in tree.root.leaves() if tree.parameters.of(leaf) for cell in leaf.own)
        read = ((cell, array) for cell in readers for array in tree.parameters.of(Box("leaf", own=[cell])))
        return sorted((cell.index, array.index, array.node.params["size"]) for cell, array in read)

    def _paints(self) -> dict[str, Any]:
        by_dtype = {own.dtype or own.text: cell for cell in self._cells for own in cell.node.types[:1]}
        legend = ByDtype().legend([Box("leaf", own=[cell]) for cell in by_dtype.values()])
        return {
            "ramp": style.RAMP,
            "plain": style.PLAIN,
            "added": style.ADDED,
            "changed": style.CHANGED,
            "removed": style.REMOVED,
            "dtypes": dict(legend.entries),
        }

    def _measure(self, measure: Measure) -> list[Any]:
        amounts: list[float] = [0] * len(self._cells)
        for cell, amount in measure.amounts.items():
            amounts[cell.index] = amount if math.isfinite(amount) else -1  # JSON has no infinity.
        return [measure.name, measure.unit, amounts, sorted(cell.index for cell in measure.doubtful)]

    def _remark(self, remark: Remark) -> list[Any]:
        is_hidden = remark.kind and not self._source_text and holds_text(remark.text)
        text = LEFT_OUT if is_hidden else printable(remark.text)
        return [_text(remark.title), _text(remark.place), text, [cell.index for cell in remark.cells], remark.kind]

    def _facts_of_cells(self) -> list[int]:
        top = Region("", [cell.node for cell in self._page.tree.cells.top])
        found, known = [0] * len(self._cells), dict[Hashable, int]()
        pending: list[tuple[Region, Sequence[Cell]]] = [(top, self._page.tree.cells.top)]
        while pending:
            region, body = pending.pop()
            for cell in body:
                node, backward = cell.node, cell.origin.backward
                operands = tuple([_operand(region, operand) for operand in node.operands[:_MAX_TYPES]])
                key = node.op, node.name, node.shown_types, node.attributes, operands, cell.count, backward
                if key not in known:
                    known[key] = self._facts((*self._node_facts(node), operands, cell.count, backward))
                found[cell.index] = known[key]
                if cell.bodies:
                    pending += zip((own.region for own in node.bodies), cell.bodies, strict=True)
        return found

    def _node_facts(self, node: Node) -> tuple[Hashable, ...]:
        types = ", ".join(node.shown_types[:_MAX_TYPES]) + (", …" if len(node.types) > _MAX_TYPES else "")
        attributes = tuple(
            (_text(key or "value"), LEFT_OUT if key in self._views.hidden_keys else _text(value))
            for key, value in node.attributes
        )
        dtypes = tuple(dict.fromkeys(own.dtype or own.text for own in node.types))
        return _text(style.title_of(node)), printable(types), attributes, dtypes

    def _stack(self, origin: Origin) -> int:
        stack = -1
        for step in origin.steps:
            stack = self._stacks((stack, self._step_of(step)))
        return stack

    def _step(self, step: Step) -> int:
        if isinstance(step, Frame):
            code = self._code(_text(self._answers.quote(step) if self._source_text else ""))
            name = step.function.rpartition("<locals>.")[2]
            return self._steps(("user" if step.is_user else "library", _text(name), _text(str(step)), code))
        if isinstance(step, ModuleRef):
            return self._steps(("module", _text(step.path), _text(step.class_name), -1))
        return self._steps(("scope", _text(step.name), "scope", -1))


def _operand(region: Region, operand: Operand) -> str:
    if isinstance(operand, str):
        return operand
    types = region.type_of(operand)
    return types[0].shown if len(types) == 1 else f"({style.types_text([own.shown for own in types])})"

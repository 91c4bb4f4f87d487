"""A view as DOT text."""

from __future__ import annotations

from typing import NamedTuple

from jaxloupe.core.cells import Wire
from jaxloupe.core.graph import WHOLE
from jaxloupe.draw import style
from jaxloupe.draw.dot import DotText
from jaxloupe.draw.folding import captions
from jaxloupe.draw.folding.box import NAMED, Box, Rank
from jaxloupe.draw.folding.links import Link, Role, links_of
from jaxloupe.draw.folding.shading import Shading
from jaxloupe.draw.folding.view import View
from jaxloupe.draw.labels import Line, label

_EDGES_A_NODE = 1.6
_BUNDLE_LABELS = {Role.SAVED: "saved", Role.GRADIENTS: "gradients"}


class Drawing(NamedTuple):
    source: str
    nodes: list[Box]
    """The box of the node `n0`, of `n1` and so on."""
    frames: list[Box]
    """Likewise for `cluster_0` and on."""
    view: View
    is_tangled: bool = False
    """Whether it has both passes of a gradient, and too many edges to follow."""


class _Around(NamedTuple):
    """What the frames around a box have said already."""

    module: str = ""
    function: str = ""
    repeat: int = 1
    backward: bool = False
    frames: tuple[Box, ...] = ()
    is_library: bool = False


def drawing_of(view: View, title: str, shading: Shading | None = None) -> Drawing:
    return _Writer(view, title, shading).drawing()


class _Writer:
    def __init__(self, view: View, title: str, shading: Shading | None) -> None:
        self._view, self._shading = view, shading
        self._legend = shading.legend([*view.shut()]) if shading else None
        self._dot = DotText(title, self._legend.entries if self._legend else ())
        self._names: dict[Box, str] = {}
        self._frames: list[Box] = []
        self._frames_around: dict[Box, tuple[Box, ...]] = dict.fromkeys(view.neighbours, ())

    def drawing(self) -> Drawing:
        view = self._view
        for target in view.targets:
            self._write(target, _Around())
        for box in view.neighbours:
            lines = captions.node_lines(box, captions.heading(box), box.backward)
            self._node(box, lines, style.NEIGHBOUR, 'style="filled,rounded,dashed"')
        # As in a textbook, the backward pass climbs up beside the forward pass.
        working = [box for box in view.shut() if box.count]
        climbs = len({box.backward for box in working}) == 2 and any(box.count > 1 for box in working)
        for link in links_of(view, self._frames_around, climbs):
            self._link(link, climbs)
        is_tangled = climbs and self._dot.edge_count > _EDGES_A_NODE * len(self._names)
        return Drawing(str(self._dot), list(self._names), self._frames, view, is_tangled)

    def _write(self, box: Box, around: _Around) -> None:
        within = around.module if box.kind == "module" else around.function
        is_shut = box not in self._view.opened
        title = captions.heading(box, within, around.repeat) if is_shut or box.kind in NAMED else ""
        says_backward = box.backward and not around.backward
        if is_shut:
            self._frames_around[box] = around.frames
            lines, paint = captions.node_lines(box, title, says_backward, self._count(box)), captions.paint_of(box)
            if around.is_library and (called := captions.users_function_in(box)):
                lines[:2], paint = captions.callback_lines(box, called, title), style.USERS
            if self._shading and self._legend:
                paint = self._legend.paints[box]
                lines.append(Line(self._shading.note(box), 9))
            is_repeated = box.repeat > around.repeat and box.count
            self._node(box, lines, paint, 'shape=box3d style=filled margin="0.14,0.1"' if is_repeated else "")
            return
        if title:
            paints = style.BACKWARD_BOXES if box.backward else style.BOXES
            self._dot.open_box(captions.frame_lines(box, title, says_backward, self._count(box)), paints)
            self._frames.append(box)
            function = box.title if box.kind == "function" else around.function
            module = box.title if box.kind == "module" else around.module
            is_library = box.is_library and box.kind != "module" and (around.is_library or box.rank == Rank.LIBRARY)
            around = _Around(module, function, box.repeat, box.backward, (*around.frames, box), is_library)
        for child in box.children:
            self._write(child, around)
        if title:
            self._dot.close_box()

    def _count(self, box: Box) -> int:
        """Of parameters. A kernel may read those of any layer, so in a compiled program only modules have a count."""
        view = self._view
        is_told = box.paths or (box.count and not view.tree.cells.has_fusions and box not in view.opened)
        return view.tree.parameters.count(box) if is_told else 0

    def _node(self, box: Box, lines: list[Line], paint: style.Paint, extra: str) -> None:
        self._names[box] = f"n{len(self._names)}"
        self._dot.node(self._names[box], lines, paint, extra)

    def _link(self, link: Link, climbs: bool) -> None:
        tail, head, role = link[:3]
        ends = [(tail, link.tail_frame), (head, link.head_frame)]
        is_dashed, wires = link.is_returning or link.is_carried, self._view.edges[tail, head]
        # Graphviz ranks the tail above the head, so the backward pass is written upside down.
        is_climbing = climbs and tail.backward and head.backward
        points_up = is_climbing and not link.is_returning
        is_bundle, is_single = link.tail_frame or link.head_frame, len(tail.own) == 1 and not tail.children
        if wires and is_single and role == Role.FLOW and not (points_up or is_dashed or is_bundle):
            self._operands(tail, head, wires)
            return
        (top, top_frame), (bottom, bottom_frame) = ends[::-1] if points_up else ends
        is_aside = role in (Role.ARRAYS, Role.SAVED)
        text = link.label or (_BUNDLE_LABELS.get(role, "") if is_bundle and tail.count else "")
        self._dot.edge(
            self._names[top],
            self._names[bottom],
            "dir=back" if points_up else "",
            "style=dashed" if is_dashed else "",
            "constraint=false" if link.is_returning and not is_climbing else "",
            f"ltail=cluster_{self._frames.index(top_frame)}" if top_frame else "",
            f"lhead=cluster_{self._frames.index(bottom_frame)}" if bottom_frame else "",
            f'color="{style.FAINT_EDGE}"' if is_aside else f'color="{style.INPUT.border}"' if role == Role.TIE else "",
            "penwidth=1.8" if is_bundle else "",
            f"label={label((Line(f' {text} ', 10),))}" if text else "",
            "minlen=0" if role == Role.SAVED and not is_bundle else "",
            "minlen=3" if role == Role.GRADIENTS and is_bundle and not points_up else "",
            "" if is_aside or is_dashed or is_bundle or role == Role.TIE else "weight=4",
        )

    def _operands(self, tail: Box, head: Box, wires: list[Wire]) -> None:
        ends = self._names[tail], self._names[head]
        for wire in wires:
            numbered = wire.position is not None and style.order_matters(head.own[0].node)
            one_of_many = len(wire.cell.node.types) > 1 and wire.result != WHOLE
            self._dot.edge(
                *ends,
                f'taillabel="#{wire.result}"' if one_of_many else "",
                f"headlabel={wire.position}" if numbered else "",
                "weight=4",
            )

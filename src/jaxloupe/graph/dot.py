"""A whole graph as DOT text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from jaxloupe.graph import style
from jaxloupe.graph.effort import layout_effort
from jaxloupe.graph.labels import Line, label, label_with_legend
from jaxloupe.graph.model import WHOLE, Body, Node, Operand, Region, regions


class DotText:
    """Collects statements. Edges go last, since one inside a cluster would pull its ends into it."""

    def __init__(self, title: str, legend: Sequence[tuple[str, style.Paint]] = ()) -> None:
        swatches = [(text, paint.fill) for text, paint in legend]
        self._label = label_with_legend(title, swatches) if legend else label([Line(title, bold=True)])
        self._statements: list[str] = []
        self._edges: dict[str, None] = {}
        self._depth = 0
        self._cluster_count = 0

    def node(self, name: str, lines: list[Line], paint: style.Paint, extra: str = "") -> None:
        self._statements.append(f"{name} [label={label(lines)} {paint}{extra and ' '}{extra}]")

    def edge(self, tail: str, head: str, *attributes: str) -> None:
        given = " ".join(filter(None, attributes))
        self._edges[f"{tail} -> {head} [{given}]" if given else f"{tail} -> {head}"] = None

    def open_box(self, lines: list[Line], paints: Sequence[style.Paint] = style.BOXES) -> None:
        self._statements.append(
            f"subgraph cluster_{self._cluster_count} {{ graph [label={label(lines, left=True)} labeljust=l fontsize=11"
            f' style="filled,rounded" {paints[self._depth % 2]} margin=10]'
        )
        self._cluster_count += 1
        self._depth += 1

    def close_box(self) -> None:
        self._statements.append("}")
        self._depth -= 1

    def __str__(self) -> str:
        lines = style.preamble(self._label)
        if effort := layout_effort(len(self._edges)):
            lines.append(f"graph [{' '.join(f'{key}={value}' for key, value in effort.items())}]")
        return "\n  ".join(["digraph {", *lines, *self._statements, *self._edges]) + "\n}\n"


def whole_dot(main: Region) -> str:
    return _WholeGraph(main).text()


class _WholeGraph:
    def __init__(self, main: Region) -> None:
        self._main = main
        self._dot = DotText(main.name)
        self._first_id: dict[Region, int] = {}
        calls: Counter[Region] = Counter()
        next_id = 0
        for region in regions(main):
            self._first_id[region] = next_id
            next_id += len(region.nodes)
            calls.update(body.region for node in region.nodes for body in node.bodies)

        # Copying a shared body to each call site could grow the text exponentially.
        self._shared: dict[Region, tuple[str, int]] = {}
        name_counts: Counter[str] = Counter()
        for region, count in calls.items():
            if count > 1:
                name_counts[region.name] += 1
                self._shared[region] = f"{region.name} #{name_counts[region.name]}", count

    def text(self) -> str:
        self._write_region(self._main)
        for region, (title, count) in self._shared.items():
            self._dot.open_box([Line(title, bold=True), Line(f"called from {count} places", 9, style.MUTED)])
            self._write_region(region)
            name = f"return{self._first_id[region]}"
            self._dot.node(name, [Line("return")], style.QUIET)
            self._write_results(region, name)
            self._dot.close_box()
        return str(self._dot)

    def _id(self, region: Region, index: int) -> str:
        return f"n{self._first_id[region] + index}"

    def _write_region(self, region: Region) -> None:
        for index, node in enumerate(region.nodes):
            name = self._id(region, index)
            lines = style.lines_for(node)
            passed_on: set[int] = set()
            for body in node.bodies:
                if body.region in self._shared:
                    lines.append(Line(f"{body.role}: {self._shared[body.region][0]}", 9, style.MUTED))
                else:
                    passed_on.update(self._write_body(region, node, name, body))
            inner_input = node.kind == "input" and region is not self._main
            self._dot.node(name, lines, style.QUIET if inner_input else style.paint_of(node))
            numbered = style.order_matters(node)
            for position, operand in enumerate(node.operands):
                if position not in passed_on:
                    self._write_edge(region, operand, name, f"headlabel={position}" if numbered else "")

    def _write_body(self, region: Region, node: Node, name: str, body: Body) -> list[int]:
        """Operands flow into the box and its results into the node. Returns the operands so drawn."""
        role = f": {body.role}" if len(node.bodies) > 1 else ""
        self._dot.open_box([Line(f"{node.op} {node.name}".strip() + role, bold=True)])
        self._write_region(body.region)
        self._dot.close_box()
        self._write_results(body.region, name)
        if body.feeds is None:
            return []
        for inner, position in zip(body.region.inputs, body.feeds, strict=True):
            self._write_edge(region, node.operands[position], self._id(body.region, inner))
        return list(body.feeds)

    def _write_results(self, region: Region, head: str) -> None:
        for position, result in enumerate(region.results):
            number = f"headlabel={position}" if len(region.results) > 1 else ""
            self._write_edge(region, result, head, "style=dashed", number)

    def _write_edge(self, region: Region, operand: Operand, head: str, *attributes: str) -> None:
        if not isinstance(operand, str):
            one_of_many = len(region.nodes[operand.node].types) > 1 and operand.result != WHOLE
            result = f'taillabel="#{operand.result}"' if one_of_many else ""
            self._dot.edge(self._id(region, operand.node), head, result, *attributes)

"""`Graph`: a whole stage, with nothing folded."""

from __future__ import annotations

from collections import Counter

from jaxloupe.core.graph import WHOLE, Body, Node, Operand, Region, regions
from jaxloupe.core.nesting import check_depth
from jaxloupe.draw import style
from jaxloupe.draw.dot import DotText
from jaxloupe.draw.labels import Line


class Graph:
    """Every operation of one stage of a program, with all nested bodies. `Program.graph` makes one."""

    def __init__(self, main: Region) -> None:
        self._main = main

    def to_dot(self) -> str:
        """Returns the whole graph as Graphviz source: pure ASCII, and the same in every process.

        A body that is called from several places is drawn once, beside the rest.
        """
        check_depth(self._main)
        return _WholeGraph(self._main).text()

    def __repr__(self) -> str:
        count = sum(len(region.nodes) for region in regions(self._main))
        return f"<Graph of {self._main.name}: {count} nodes>"


def main_region(graph: Graph) -> Region:
    return graph._main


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
        """The title and the number of callers of each body that is drawn apart."""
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
            is_body_input = node.kind == "input" and region is not self._main
            self._dot.node(name, lines, style.QUIET if is_body_input else style.paint_of(node))
            numbered = style.order_matters(node)
            for position, operand in enumerate(node.operands):
                if position not in passed_on:
                    self._write_edge(region, operand, name, f"headlabel={position}" if numbered else "")

    def _write_body(self, region: Region, node: Node, name: str, body: Body) -> list[int]:
        """Draws a body as a frame between a node's operands and the node. Returns the operands that lead into it."""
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

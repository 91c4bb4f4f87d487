"""What one node costs by itself, and how often it runs each of its bodies."""

from __future__ import annotations

from typing import NamedTuple

from jaxloupe.analysis.cost.op import NO_RULE, Op
from jaxloupe.analysis.cost.rules import RULES
from jaxloupe.core import traits
from jaxloupe.core.array_type import NO_DATA, ArrayType, bytes_of
from jaxloupe.core.graph import Node, Port, Region, regions
from jaxloupe.stages.hlo.exported import exported_graph


class Cost(NamedTuple):
    flops: int = 0
    bytes: int = 0
    doubts: frozenset[str] = frozenset()
    """Why the figures are not exact."""

    def times(self, runs: int, doubts: frozenset[str] = frozenset()) -> Cost:
        return self if runs == 1 and not doubts else Cost(self.flops * runs, self.bytes * runs, self.doubts | doubts)


FREE = Cost()


def total(costs: list[Cost]) -> Cost:
    return Cost(sum(c.flops for c in costs), sum(c.bytes for c in costs), frozenset().union(*(c.doubts for c in costs)))


class Runs(NamedTuple):
    counts: list[int]
    doubts: frozenset[str] = frozenset()


_DEAREST = frozenset(["a cond counts its dearest branch"])
_SYMBOLIC = frozenset(["a symbolic length counts as 1"])


class NodeCosts:
    def __init__(self, main: Region, platform: str) -> None:
        self._platform = platform
        self._platforms = {"cuda", "rocm"} if platform == "gpu" else {platform}
        self.own: dict[Node, Cost] = {}
        self.runs: dict[Node, Runs] = {}
        self._totals: dict[Region, Cost] = {}
        self._simple: dict[tuple[object, ...], Cost] = {}
        for region in reversed(regions(main)):
            operations = [node for node in region.nodes if node.kind == "operation"]
            for node in operations:
                self._add(node, region)
            self._totals[region] = total([self.with_bodies(node) for node in operations])
        self.total = self._totals[main]

    def with_bodies(self, node: Node) -> Cost:
        if not node.bodies:
            return self.own[node]
        counts, doubts = self.runs[node]
        inside = total([self._totals[b.region].times(n, doubts) for b, n in zip(node.bodies, counts, strict=True)])
        return total([self.own[node], inside._replace(bytes=0) if node.op == "fusion" else inside])

    def _add(self, node: Node, region: Region) -> None:
        if node.bodies and node.primitive not in RULES:
            runs = self.runs[node] = self._runs(node)
            if node.op != "custom-call":
                self.own[node] = Cost(0, _fusion_bytes(node) if node.op == "fusion" else 0, runs.doubts)
                return
        elif node.bodies:  # A reducer, which the rule accounts for.
            self.runs[node] = Runs([0] * len(node.bodies))
        elif node.primitive == "call_exported" and (called := exported_graph(node.params["exported"])):
            self.own[node] = NodeCosts(called, self._platform).total
            return
        body = self._totals[node.bodies[0].region] if node.bodies else FREE
        inputs = [types[0] if (types := region.type_of(operand)) else NO_DATA for operand in node.operands]
        if node.op not in traits.ONE_STEP_EACH:
            self.own[node] = self._by_rule(node, inputs, body)
            return
        key = node.op, *map(id, inputs), *map(id, node.types)  # These have no parameters that count, and repeat.
        if key not in self._simple:
            self._simple[key] = self._by_rule(node, inputs, body)
        self.own[node] = self._simple[key]

    def _by_rule(self, node: Node, inputs: list[ArrayType], body: Cost) -> Cost:
        op = Op(node.primitive, inputs, node.written, node.params, body.flops)
        rule = RULES.get(node.primitive, NO_RULE)
        try:
            flops, traffic, doubt = round(rule.flops(op)), round(rule.bytes(op)), rule.doubt and rule.doubt(op)
        except Exception:  # Another version or library has other operands or parameters under this name.
            rule, flops, traffic = NO_RULE, 0, round(NO_RULE.bytes(op))
        if rule is NO_RULE:
            doubt = f"{node.name or node.op} has no rule for FLOPs"
        doubts = body.doubts | {doubt} if doubt else body.doubts
        if node.has_symbolic_params or any(own.is_symbolic for own in (*inputs, *op.outputs)):
            doubts |= _SYMBOLIC
        return Cost(flops, traffic, doubts)

    def _runs(self, node: Node) -> Runs:
        bodies = node.bodies
        if node.op not in traits.BRANCHES:
            return Runs([body.runs for body in bodies], frozenset(body.doubt for body in bodies if body.doubt))
        for number, body in enumerate(bodies):
            if body.platforms is not None and (not body.platforms or self._platforms & body.platforms):
                return Runs([int(i == number) for i in range(len(bodies))])
        return dearest([self._totals[body.region] for body in bodies])


def dearest(branches: list[Cost]) -> Runs:
    costs = [cost[:2] for cost in branches]
    return Runs([int(i == costs.index(max(costs))) for i in range(len(costs))], _DEAREST)


def _fusion_bytes(fusion: Node) -> int:
    """What it reads and writes. Of an operand that it slices, or updates in place, that is only a part."""
    region = fusion.bodies[0].region
    read = dict.fromkeys(region.inputs, 0)
    for node in region.nodes:
        for position, operand in enumerate(node.operands):
            if isinstance(operand, Port) and operand.node in read:
                if position or node.op not in (*traits.SLICES, "dynamic-update-slice"):
                    read[operand.node] += bytes_of(region.type_of(operand))
                elif node.op in traits.SLICES:
                    read[operand.node] += bytes_of(node.types)
    written: list[ArrayType] = []
    for part, (own, place) in enumerate(zip(fusion.types, fusion.places, strict=True)):
        maker = region.nodes[region.maker_of(region.results[0], part).node]
        if place.kind != "scratch":
            written += region.type_of(maker.operands[1]) if maker.op == "dynamic-update-slice" else [own]
    return bytes_of(written) + sum(min(count, bytes_of(region.nodes[i].types)) for i, count in read.items())

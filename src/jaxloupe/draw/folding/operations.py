"""Naming a box by the operations in it."""

from __future__ import annotations

from collections import defaultdict

from jaxloupe.core.graph import once
from jaxloupe.draw import style
from jaxloupe.draw.folding.box import Box

_SHORT_NAMES = {
    "add_any": "add",
    "conv_general_dilated": "conv",
    "convolution": "conv",
    "divide": "div",
    "dot_general": "dot",
    "exponential": "exp",
    "integer_pow": "pow",
    "maximum": "max",
    "minimum": "min",
    "multiply": "mul",
    "negate": "neg",
    "subtract": "sub",
}
# JAX leaves no name on GELU. Each of its two forms is known by one operation and one constant.
_GELU = {"tanh": "0.04471", "erf": "0.70710", "erfc": "0.70710"}
_IN_GELU = ("add", "mul", "neg", "one_minus_square", "pow", "sub")


@once
def telling_operations(box: Box) -> tuple[list[str], bool]:
    """The three that say most, in their order, and whether others say something too."""
    scores: defaultdict[str, float] = defaultdict(float)
    literals: set[str] = set()
    pending = [box]
    while pending:
        part = pending.pop()
        if part is not box and part.kind == "body" and part.is_builtin and part.title != "fusion":
            scores[part.title.split()[-1].lstrip("_")] += (3 if part.rank else 0.1) * part.repeat
            continue
        pending += reversed(part.children)
        if part.children or not part.own:
            continue
        node = part.own[0].node
        literals.update(operand[:7] for operand in node.operands if isinstance(operand, str))
        if part.count:
            constants = (wire.cell for wire in part.own[0].wires if wire.cell.is_literal)
            values = (cell.wires[0].cell if cell.wires else cell for cell in constants)
            literals.update(value[:7] for cell in values for _, value in cell.node.attributes)
            score = 1000 if style.is_heavy(node) else 1e-3 if style.is_quiet(node) else 1 if style.is_plain(node) else 3
            scores[node.name or _SHORT_NAMES.get(node.op, node.op)] += score * len(part.own)
    if core := next((op for op, constant in _GELU.items() if op in scores and constant in literals), None):
        rest = {"gelu" if name == core else name: score for name, score in scores.items()}
        scores = defaultdict(float, {n: score for n, score in rest.items() if n not in _IN_GELU})
    telling = {name for name in sorted(scores, key=lambda name: -scores[name])[:3] if scores[name] >= 1} or set(scores)
    more = any(name not in telling and score >= 1 for name, score in scores.items())
    return [name for name in scores if name in telling], more


@once
def has_fusion(box: Box) -> bool:
    return any(part.kind == "body" and part.title == "fusion" for part in box.boxes())

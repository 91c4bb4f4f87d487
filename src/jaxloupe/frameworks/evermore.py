"""evermore: which of its objects should be tied to a parameter. It is never imported."""

from __future__ import annotations

import sys


def modifier_types() -> tuple[type, ...]:
    """Returns the class whose `value` is taken from a parameter."""
    modifier = getattr(sys.modules.get("evermore"), "Modifier", None)
    return (modifier,) if modifier else ()


def is_modifier(node: object) -> bool:
    return isinstance(node, modifier_types())


def is_free_parameter(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("evermore"), "BaseParameter", ())) and not node.frozen  # type: ignore[attr-defined]

"""evermore: which of its objects should be tied to a parameter. It is never imported."""

from __future__ import annotations

import sys


def is_modifier(node: object) -> bool:
    """Whether it is the class whose `value` is taken from a parameter."""
    return isinstance(node, getattr(sys.modules.get("evermore"), "Modifier", ()))


def is_free_parameter(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("evermore"), "BaseParameter", ())) and not node.frozen  # type: ignore[attr-defined]

"""JAX's own listing of a Jaxpr, with comments for scopes and source lines."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, printing, stacks
from jaxloupe.core.text import stable
from jaxloupe.stages.comments import with_comments

_HOLD_USERS_TEXT = ("composite", "debug_print", "ffi_call", "name", "xla_metadata_value")
_MASKS = {" at 0x": " at 0\N{MODIFIER LETTER SMALL X}", ".py": ".p\N{MODIFIER LETTER SMALL Y}"}
"""They hide the user's strings from `stable`, and from JAX's printer, which blanks addresses. The width is the same."""


def jaxpr_text(jaxpr: jaxprs.AnyJaxpr, lines: Mapping[Any, str]) -> str:
    """`lines` gives the source lines to show, by the id of the equation."""
    has_comments, numbers = False, itertools.count()

    def commented(eqn: JaxprEqn) -> Any:
        nonlocal has_comments
        scope = stacks.scope_text(eqn)
        text = f"{lines.get(id(eqn), '')} {scope and f'[{scope}]'}".strip()
        has_comments |= bool(text)
        return stacks.source_info(printing.Comment(next(numbers), text))

    copy = jaxprs.with_source_info(jaxpr, commented, _masked_params)
    if not has_comments:
        return _unmasked(stable(copy.pretty_print(use_color=False)))

    listing, placed = [], set()
    for code, sources in printing.printed_with_sources(copy):
        starting = [s for s in dict.fromkeys(sources) if isinstance(s, printing.Comment) and s not in placed]
        placed.update(starting)
        if code.strip():
            listing.append((_unmasked(stable(code)), ", ".join(dict.fromkeys(c.text for c in starting if c.text))))
    return with_comments(listing, "#")


def _masked_params(eqn: JaxprEqn) -> Mapping[str, Any]:
    return _masked(eqn.params) if eqn.primitive.name in _HOLD_USERS_TEXT else eqn.params


def _masked(value: Any) -> Any:
    if type(value) is str:
        for plain, mask in _MASKS.items():
            value = value.replace(plain, mask)
    elif type(value) is tuple:
        return tuple(map(_masked, value))
    elif isinstance(value, Mapping):
        return type(value)({key: _masked(item) for key, item in value.items()})  # type: ignore[call-arg]
    return value


def _unmasked(text: str) -> str:
    for plain, mask in _MASKS.items():
        text = text.replace(mask, plain)
    return text

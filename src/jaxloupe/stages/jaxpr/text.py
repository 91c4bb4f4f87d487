"""JAX's own listing of a Jaxpr, with comments for scopes and source lines."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn

from jaxloupe._compat import jaxprs, printing, stacks
from jaxloupe.core.text import stable
from jaxloupe.stages.comments import with_comments

# Addresses and paths in a listing are blanked, by `stable` and by JAX's printer. The user's own strings must stay, so
# they are masked while those run. A mask is as wide as what it hides, so that lines break in the same places.
_HOLD_USERS_TEXT = ("composite", "debug_print", "ffi_call", "name", "xla_metadata_value")
_MASKS = {" at 0x": " at 0\N{MODIFIER LETTER SMALL X}", ".py": ".p\N{MODIFIER LETTER SMALL Y}"}


def jaxpr_text(jaxpr: jaxprs.AnyJaxpr, lines: Mapping[Any, str]) -> str:
    """Returns the listing. `lines` has the source lines to show, by the id of the equation."""
    comments: list[printing.Comment] = []

    def comment_as_source_info(eqn: JaxprEqn) -> Any:
        text = lines.get(id(eqn), "")
        scope = stacks.scope_text(eqn)
        if scope:
            text += f" [{scope}]"
        comments.append(printing.Comment(len(comments), text.strip()))
        return stacks.source_info(comments[-1])

    copy = jaxprs.with_source_info(jaxpr, comment_as_source_info, _masked_params)
    if any(comment.text for comment in comments):
        return with_comments(_lines_and_comments(copy), "#")
    return _unmasked(stable(copy.pretty_print(use_color=False)))


def _lines_and_comments(jaxpr: jaxprs.AnyJaxpr) -> list[tuple[str, str]]:
    """Returns each line with its comment. An equation of several lines has its comment on the first."""
    listing = []
    seen: set[printing.Comment] = set()
    for code, sources in printing.printed_with_sources(jaxpr):
        comments = [source for source in sources if isinstance(source, printing.Comment) and source not in seen]
        seen.update(comments)
        if code.strip():
            distinct_texts = dict.fromkeys(comment.text for comment in comments if comment.text)
            listing.append((_unmasked(stable(code)), ", ".join(distinct_texts)))
    return listing


def _masked_params(eqn: JaxprEqn) -> Mapping[str, Any]:
    return _masked(eqn.params) if eqn.primitive.name in _HOLD_USERS_TEXT else eqn.params


def _masked(value: Any) -> Any:
    if type(value) is str:
        for plain, mask in _MASKS.items():
            value = value.replace(plain, mask)
        return value
    if type(value) is tuple:
        return tuple(map(_masked, value))
    if isinstance(value, Mapping):
        return type(value)({key: _masked(item) for key, item in value.items()})  # type: ignore[call-arg]
    return value


def _unmasked(text: str) -> str:
    for plain, mask in _MASKS.items():
        text = text.replace(mask, plain)
    return text

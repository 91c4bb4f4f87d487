"""Which of several like NNX models an output updates. Names of arguments do not count, so its path does not say."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Sequence

from jaxloupe.analysis.diff.terms import Term
from jaxloupe.core.grouping import grouped

_MAX_SEARCHED = 1000


def path_in(name: str) -> str:
    return re.sub(r"^\w+", "", name)


def with_targets(terms: list[Term], nnx_inputs: Sequence[str]) -> list[Term]:
    """Only the unusual case is marked, so that the fingerprints of ordinary steps stay as users have stored them."""
    alike = grouped(nnx_inputs, path_in)
    updated = {term.name for term in terms if term.op == "output"}

    def marked(output: Term) -> Term:
        names = alike.get(path_in(output.name), [])
        if output.name not in names or updated.issuperset(names) or _nearest(output, names) == output.name:
            return output
        return dataclasses.replace(output, params={**output.params, "model": str(names.index(output.name))})

    return [marked(term) if term.op == "output" else term for term in terms]


def _nearest(output: Term, names: list[str]) -> str:
    """New weights are made from the old ones more directly than from another model's."""
    met, seen = [output], {output}
    for term in itertools.islice(met, _MAX_SEARCHED):  # It grows, breadth first.
        if term.op == "input" and term.name in names:
            return term.name
        met += [source for source in term.sources() if source not in seen]
        seen.update(term.sources())
    return names[0]

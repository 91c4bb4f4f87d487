"""Names for the values of a pin, such that an edit renames nothing far from it.

A count would shift after an insertion, and a hash of a value's ancestry would change all the way down. So a value is
named after its operation, and names are used again, as variables are. One that must outlive the next of its name gets
a tag, from what is near it. If that is not enough, as in an unrolled loop, the values of one name form a stack, which
a backward pass takes from the top.

The code that reads a pin knows only the stack. How tags are chosen is no part of the format.
"""

from __future__ import annotations

import bisect
import dataclasses
import re
from collections import Counter, defaultdict

from jaxloupe.capture.object_texts import digest

BACKWARD = "backward"
_MAX_STEPS_FROM_INPUT = 8
"""For how many steps values outside any layer, such as an optimizer's, are told apart by their input."""
_MAX_UNTAGGED_USES = 3
"""A value with more uses has its tag from the start, since getting it later would change all of those lines."""


@dataclasses.dataclass(slots=True, eq=False)
class PinVariable:
    """What one statement of a pin defines."""

    number: int
    """The position of the statement."""
    stem: str
    """The name of an input, or the operation to be named after."""
    types: tuple[str, ...]
    layer: str = ""
    sources: tuple[PinVariable, ...] = ()
    is_input: bool = False
    name: str = "_"
    last_user: PinVariable | None = None


def assign_names(variables: list[PinVariable]) -> None:
    """Sets the `name` and the `last_user` of each variable. One that nothing uses stays `_`."""
    use_counts: Counter[PinVariable] = Counter()
    for variable in variables:
        for source in variable.sources:
            source.last_user = variable
            use_counts[source] += 1

    latest_by_name: dict[str, PinVariable] = {}
    in_need_of_tag: set[PinVariable] = set()
    for variable in variables:
        if variable.is_input:
            variable.name = variable.stem
        elif variable.last_user is not None:
            variable.name = "%" + re.sub(r"\W", "_", variable.stem, flags=re.ASCII)
            shadowed = latest_by_name.get(variable.name)
            latest_by_name[variable.name] = variable
            if shadowed and shadowed.last_user and shadowed.last_user.number > variable.number:
                in_need_of_tag.add(shadowed)
            if use_counts[variable] > _MAX_UNTAGGED_USES:
                in_need_of_tag.add(variable)

    nearest_inputs = _nearest_inputs(variables)
    for variable in in_need_of_tag:
        is_in_layer = variable.layer not in ("", BACKWARD)
        place = variable.layer if is_in_layer else (variable.layer, nearest_inputs.get(variable, ""))
        variable.name += f"_{digest(repr((variable.types, place)))[:4]}"


def _nearest_inputs(variables: list[PinVariable]) -> dict[PinVariable, str]:
    """Returns the name of the input from which a few steps that keep the type lead to each variable, if one does."""
    nearest: dict[PinVariable, tuple[int, str]] = {}
    for variable in variables:
        if variable.is_input:
            nearest[variable] = 0, variable.stem
            continue
        same_typed = (source for source in variable.sources if source.types == variable.types)
        routes = [nearest[source] for source in same_typed if source in nearest]
        if routes:
            steps, input_name = min(routes)
            if steps < _MAX_STEPS_FROM_INPUT:
                nearest[variable] = steps + 1, input_name
    return {variable: input_name for variable, (_, input_name) in nearest.items()}


class LiveVariables:
    """The variables that later statements still need, as one stack for each name."""

    def __init__(self) -> None:
        self._stacks: defaultdict[str, list[int]] = defaultdict(list)
        """The variables' numbers, which are therefore sorted."""

    def step(self, variable: PinVariable) -> dict[PinVariable, str]:
        """Moves past the statement of `variable`, and returns what follows the name of each source in it.

        `^2` reaches under two later variables of that name, and `!` takes the source off its stack.
        """
        suffixes = {}
        for source in variable.sources:
            stack = self._stacks[source.name]
            height = bisect.bisect_left(stack, source.number)
            depth = len(stack) - 1 - height
            suffixes[source] = f"^{depth}" if depth else ""
            # The bottom of a stack hides no other variable, so the parser need not be told to drop it.
            if source.last_user is variable and height > 0:
                suffixes[source] += "!"
        for source in suffixes:
            if source.last_user is variable:
                stack = self._stacks[source.name]
                del stack[bisect.bisect_left(stack, source.number)]
        if variable.last_user or variable.is_input:
            self._stacks[variable.name].append(variable.number)
        return suffixes

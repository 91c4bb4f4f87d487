"""`missed-donation`: a jit or a pmap returns new versions of large arguments, and keeps the old ones too."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import jax

from jaxloupe._compat import pmaps
from jaxloupe._compat.equations import outermost_params, placements
from jaxloupe.analysis.lint.context import is_called_by
from jaxloupe.analysis.lint.flow import argument_cells, prefixes_of
from jaxloupe.analysis.lint.mistake import Mistake
from jaxloupe.analysis.lint.successors import is_copy, successors_of
from jaxloupe.capture.capture import Capture, definition_line
from jaxloupe.core.array_type import bytes_of
from jaxloupe.core.cells import Cell, Cells
from jaxloupe.core.graph import Port
from jaxloupe.core.paths import Path, path_text
from jaxloupe.core.units import bytes_text, first_few

MIN_BYTES = 32_000_000
_MAX_NAMED = 5
_MIN_SHARE_OF_SUBTREE = 0.9
_MIN_SHARE_NAMED = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class MissedDonation(Mistake):
    rule = "missed-donation"

    function: str
    transformation: Literal["jit", "pmap"]
    library: str
    subtrees: tuple[Path, ...]
    """The arguments to donate, or their parts if the rest is still needed."""
    bytes: int
    option_value: tuple[str, ...] | tuple[int, ...]
    """The whole of a jit's `donate_argnames` or a pmap's `donate_argnums`. It is empty if that is not known."""

    def message(self) -> str:
        names = first_few(map(path_text, self.subtrees), _MAX_NAMED)
        remedy = self._remedy()
        if any(len(subtree) > 1 for subtree in self.subtrees):
            remedy = f"pass them as arguments of their own and {remedy}"
        return (
            f"{self.function} returns new values for {names} ({bytes_text(self.bytes)}), and XLA could write them over"
            f" the old ones. If the caller is done with those, {remedy}."
        )

    def _remedy(self) -> str:
        if self.library == "equinox" and self.transformation == "jit":
            return 'give the jit donate="all", or donate="all-except-first" with all that you still need put first'
        if self.library == "equinox":
            return 'give the pmap donate="all", which donates the other arguments too'
        if not self.option_value:
            return f"add them to the {self.transformation}'s donate_argnums"
        option = "donate_argnames" if self.transformation == "jit" else "donate_argnums"
        return f"give the {self.transformation} {option}={self.option_value!r}"


@dataclasses.dataclass(frozen=True)
class _Boundary:
    """The jit or pmap that is compiled as a whole, and at which arguments can be donated."""

    transformation: Literal["jit", "pmap"]
    library: str
    donated: set[Cell]
    shardings: dict[Cell, Any]
    """The sharding of each input and output that is given one."""

    def fits(self, argument: Cell, output: Cell) -> bool:
        """Returns whether an argument's buffers could hold an output, on each device."""
        if _buffer_type(argument) != _buffer_type(output):
            return False
        before, after = self.shardings.get(argument), self.shardings.get(output)
        if not isinstance(before, jax.sharding.Sharding) or not isinstance(after, jax.sharding.Sharding):
            return True
        shape = output.node.types[0].dims
        return before.shard_shape(shape) == after.shard_shape(shape) and before.memory_kind == after.memory_kind


def missed_donations(cells: Cells, capture: Capture) -> Iterator[MissedDonation]:
    boundary = _pmap_boundary(cells) if capture.jit_library is None else _jit_boundary(cells, capture)
    if boundary is None:
        return
    arguments = argument_cells(cells, capture)
    missed = _missed_arrays(cells, arguments, boundary)
    if _bytes(missed) < MIN_BYTES:
        return
    subtrees = _subtrees_to_donate(missed, arguments, boundary.library)
    paths = [cell.node.path for cell in missed]
    named = set(subtrees)
    yield MissedDonation(
        line=definition_line(capture),
        arguments=tuple(path for path in paths if not named.isdisjoint(prefixes_of(path))),
        function=capture.name,
        transformation=boundary.transformation,
        library=boundary.library,
        subtrees=tuple(subtrees),
        bytes=_bytes(missed),
        option_value=_option_value(capture.fixed[0][1], subtrees, boundary),
    )


def unchecked_donation_notes(cells: Cells, capture: Capture) -> list[str]:
    """Returns a note if the traced function is not compiled itself, but calls jits that may miss a donation."""
    if capture.jit_library is not None or _pmap_boundary(cells) is not None:
        return []
    names = []
    for cell in cells.top:
        if cell.node.op == "jit" and bytes_of(cell.node.types) >= MIN_BYTES and _has_users_code(cell):
            names.append(cell.node.name)
    if not names:
        return []
    listed = first_few(dict.fromkeys(names), _MAX_NAMED)
    return [f"missed-donation did not check {listed}, which {capture.name} only calls. Trace the jit itself for that."]


def _has_users_code(call: Cell) -> bool:
    """Returns whether a call runs the user's code, unlike the jits inside `jax.numpy`."""
    outer_frames = len(call.origin.frames)
    for cell in itertools.chain.from_iterable(call.bodies):
        if any(frame.is_user for frame in cell.origin.frames[outer_frames:]) or _has_users_code(cell):
            return True
    return False


def _jit_boundary(cells: Cells, capture: Capture) -> _Boundary:
    # The lists are matched from their ends, since tracers that the function closes over are extra inputs in front.
    inputs = cells.inputs[::-1]
    infos = jax.tree.leaves(capture.traced.args_info)[::-1]
    donated = {cell for cell, info in zip(inputs, infos, strict=False) if info.donated}

    params = outermost_params(capture.traced)
    placed = dict(zip(inputs, placements(params, "in")[::-1], strict=False))
    placed.update(zip(cells.outputs, placements(params, "out"), strict=True))
    shardings = {cell: placement[0] for cell, placement in placed.items() if placement}
    return _Boundary("jit", capture.jit_library or "jax", donated, shardings)


def _pmap_boundary(cells: Cells) -> _Boundary | None:
    """Returns the boundary of a traced function that is itself a pmap, whose Jaxpr is then one call."""
    calls = [cell for cell in cells.top if cell.node.op == "jit"]
    if len(calls) != 1 or any(frame.is_user for frame in calls[0].origin.frames):
        return None
    call = calls[0]
    equation = pmaps.pmap_equation(call.node.params)
    if equation is None:
        return None

    donated, shardings = set(), {}
    for position, operand in enumerate(call.node.operands):
        if isinstance(operand, Port):
            argument = cells.top[operand.node]
            shardings[argument] = equation.in_shardings[position]
            if equation.donated[position]:
                donated.add(argument)
    for output in cells.outputs:
        (operand,) = output.node.operands
        if isinstance(operand, Port) and cells.top[operand.node] is call:
            shardings[output] = equation.out_shardings[operand.result]

    library = "jax"
    if is_called_by(call, "equinox"):
        library = "equinox"
    elif is_called_by(call, "flax.nnx"):
        library = "nnx"
    return _Boundary("pmap", library, donated, shardings)


def _missed_arrays(cells: Cells, arguments: list[Cell], boundary: _Boundary) -> list[Cell]:
    """Returns the arrays that are not donated, and over which XLA could write their new versions."""
    # JAX gives a donated array to any result of its type, so only the results that are left over count.
    free_outputs = Counter(map(_buffer_type, cells.outputs)) - Counter(map(_buffer_type, boundary.donated))
    kept = [cell for cell in arguments if cell not in boundary.donated and not cell.node.types[0].special_text]
    if _bytes(cell for cell in kept if free_outputs[_buffer_type(cell)]) < MIN_BYTES:
        return []

    donated = sorted(boundary.donated, key=lambda cell: cell.index)
    successors = successors_of([*donated, *kept], cells, boundary.fits)
    replaced = [cell for cell in kept if cell in successors]
    # A copy could be saved too, but is no sign that the caller is done with the argument.
    updated_arguments = {cell.node.path[0] for cell in replaced if not is_copy(successors[cell], cell)}
    missed = []
    for cell in replaced:
        if cell.node.path[0] in updated_arguments and free_outputs[_buffer_type(cell)]:
            free_outputs[_buffer_type(cell)] -= 1
            missed.append(cell)
    return missed


def _subtrees_to_donate(missed: list[Cell], arguments: list[Cell], library: str) -> list[Path]:
    """Returns the largest subtrees that consist almost wholly of missed arrays, without the very small ones."""
    all_bytes, missed_bytes = _bytes_by_subtree(arguments), _bytes_by_subtree(missed)

    def can_donate(subtree: Path) -> bool:
        # Donating takes all of an argument from the caller. Only NNX hands back what did not change.
        return library == "nnx" or missed_bytes[subtree] >= _MIN_SHARE_OF_SUBTREE * all_bytes[subtree]

    subtrees: dict[Path, None] = {}
    for cell in missed:
        path = cell.node.path
        subtrees[next(filter(can_donate, prefixes_of(path)), path)] = None
    threshold = _MIN_SHARE_NAMED * _bytes(missed)
    return [subtree for subtree in subtrees if missed_bytes[subtree] >= threshold] or list(subtrees)


def _option_value(fun: Any, subtrees: list[Path], boundary: _Boundary) -> tuple[str, ...] | tuple[int, ...]:
    """Returns the names or positions that donate these subtrees, if each is a whole parameter of the function."""
    if boundary.donated or any(len(subtree) > 1 for subtree in subtrees):
        return ()
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        return ()
    # Not every argument is a parameter: a method's `self` is shown as `model`, and `*args` have no names at all.
    names = [name for (name,) in subtrees]
    if boundary.transformation == "jit":
        keywords = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        return tuple(names) if keywords.issuperset(names) else ()
    # A partial's signature lacks the positions that it has filled.
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if inspect.isfunction(fun) and set(positional).issuperset(names):
        return tuple(positional.index(name) for name in names)
    return ()


def _buffer_type(cell: Cell) -> tuple[object, ...]:
    array = cell.node.types[0]
    return array.text, array.sharding, array.memory_space


def _bytes(cells: Iterable[Cell]) -> int:
    return bytes_of(cell.node.types[0] for cell in cells)


def _bytes_by_subtree(arguments: list[Cell]) -> Counter[Path]:
    sizes = Counter[Path]()
    for cell in arguments:
        for subtree in prefixes_of(cell.node.path):
            sizes[subtree] += cell.node.types[0].bytes
    return sizes

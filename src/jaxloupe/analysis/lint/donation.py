"""`missed-donation`: a jitted function returns new versions of large arguments, and keeps the old ones too."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxloupe._compat.equations import outermost_params, placements
from jaxloupe.analysis.cost.folded import literal_of
from jaxloupe.analysis.lint.flow import results_of, source_behind, type_of
from jaxloupe.capture.capture import Capture, definition_line
from jaxloupe.core import traits
from jaxloupe.core.array_type import bytes_of
from jaxloupe.core.cells import Cell, Cells, Source
from jaxloupe.core.origin import Path
from jaxloupe.core.units import bytes_text, first_few

MIN_BYTES = 32_000_000
_MAX_ANCESTORS = 8
_MAX_NAMED = 5
_COPYING = traits.MARKERS | traits.RESHARDS | {"copy", "output", "stop_gradient"}


def missed_donations(cells: Cells, capture: Capture) -> Iterator[tuple[str, str]]:
    if capture.jit_library is None:
        return
    inputs, outputs = cells.inputs, cells.outputs
    paths = dict(zip(reversed(inputs), reversed(capture.input_paths), strict=False))
    infos = jax.tree.leaves(capture.traced.args_info)
    donated = {cell for cell, info in zip(reversed(inputs), reversed(infos), strict=False) if info.donated}

    # JAX gives a donated array to any result of its type.
    room = Counter(map(_buffer, outputs)) - Counter(map(_buffer, donated))
    kept = [cell for cell in inputs if cell in paths and cell not in donated and not cell.node.types[0].own_name]
    if _bytes(cell for cell in kept if room[_buffer(cell)]) < MIN_BYTES:
        return

    jit = outermost_params(capture.traced)
    placed = dict(zip(inputs[::-1], placements(jit, "in")[::-1], strict=False))
    placed.update(zip(outputs, placements(jit, "out"), strict=True))
    successors = _successors(cells, [*sorted(donated, key=lambda cell: cell.index), *kept], outputs, placed)
    # A copy could be saved too, but is no sign that the caller is done with the argument.
    updated = {
        paths[cell][0]
        for cell in kept
        if cell in successors and source_behind(Source(successors[cell], 0), _COPYING).cell is not cell
    }
    missed = []
    for cell in kept:
        if cell in successors and paths[cell][0] in updated and room[_buffer(cell)]:
            room[_buffer(cell)] -= 1
            missed.append(cell)
    if _bytes(missed) >= MIN_BYTES:
        yield definition_line(capture), _message(capture, missed, paths, bool(donated))


def _buffer(cell: Cell) -> tuple[object, ...]:
    own = cell.node.types[0]
    return own.text, own.sharding, own.memory_space


def _fits(argument: Cell, output: Cell, placed: dict[Cell, Any]) -> bool:
    if _buffer(argument) != _buffer(output):
        return False
    shape = output.node.types[0].dims
    given = (placed[cell][0] for cell in (argument, output) if placed.get(cell))
    shardings = [sharding for sharding in given if isinstance(sharding, jax.sharding.Sharding)]
    return len({(sharding.shard_shape(shape), sharding.memory_kind) for sharding in shardings}) < 2


def _bytes(cells: Iterable[Cell]) -> int:
    return bytes_of(cell.node.types[0] for cell in cells)


def _successors(cells: Cells, inputs: list[Cell], outputs: list[Cell], placed: dict[Cell, Any]) -> dict[Cell, Cell]:
    """The output that is the new version of each input, if one is. Earlier inputs go first."""
    rank = {cell: number for number, cell in enumerate(inputs)}
    ancestors = _ancestors(cells, inputs)
    choices = {
        output: [cell for cell in ancestors.get(Source(output, 0), ()) if _fits(cell, output, placed)]
        for output in outputs
    }
    successors: dict[Cell, Cell] = {}
    # Adam's new weights come from its moments too, so the moments choose first.
    for output in sorted(outputs, key=lambda output: len(choices[output])):
        if free := [cell for cell in choices[output] if cell not in successors]:
            successors[min(free, key=rank.__getitem__)] = output
    return successors


def _ancestors(cells: Cells, inputs: list[Cell]) -> dict[Source, tuple[Cell, ...]]:
    """The largest inputs that each value is a changed form of. A gradient, a product or a total is a new thing."""
    found: dict[Source, tuple[Cell, ...]] = {Source(cell, 0): (cell,) for cell in inputs}
    for cell in cells.all:
        node = cell.node
        if cell.origin.backward or node.op in traits.PRODUCTS or _is_decay(cell):
            continue
        for wire in cell.wires:
            if not (older := found.get(wire.source)):
                continue
            for result in results_of(wire, cell):
                if cell.count and 2 * node.types[result].size < type_of(wire).size and not cell.bodies:
                    continue
                merged = tuple(dict.fromkeys(found.get(Source(cell, result), ()) + older))
                if len(merged) > _MAX_ANCESTORS:
                    merged = tuple(sorted(merged, key=lambda own: -own.node.types[0].size)[:_MAX_ANCESTORS])
                found[Source(cell, result)] = merged
    return found


def _is_decay(cell: Cell) -> bool:
    """`gradient + 0.1 * weights` is a gradient. Unlike a momentum, the weights are read by the loss too."""
    if cell.node.op != "mul" or len(cell.wires) != 1 or len(cell.wires[0].cell.users) < 2:
        return False
    terms = (wire.cell for user in cell.users if user.node.op == "add" for wire in user.wires)
    factors = (literal_of(cell, position) for position in (0, 1))
    return any(term.origin.backward for term in terms) and any(own and abs(own) < 0.5 for own in factors)


def _message(capture: Capture, missed: list[Cell], paths: dict[Cell, Path], donates_some: bool) -> str:
    sizes, missed_sizes = Counter[Path](), Counter[Path]()
    for counter, counted in (sizes, paths), (missed_sizes, missed):
        for cell in counted:
            counter.update({paths[cell][:depth]: _bytes([cell]) for depth in range(1, len(paths[cell]) + 1)})

    def is_whole(part: Path) -> bool:
        """Donating takes all of an argument from the caller. Only NNX hands back what did not change."""
        return capture.jit_library == "nnx" or missed_sizes[part] >= 0.9 * sizes[part]

    prefixes = ([paths[cell][:depth] for depth in range(1, len(paths[cell]) + 1)] for cell in missed)
    found = dict.fromkeys(next(filter(is_whole, own), own[-1]) for own in prefixes)
    parts = [part for part in found if missed_sizes[part] >= _bytes(missed) / 100] or list(found)
    names = ["".join(part) for part in parts]
    listed = first_few(names, _MAX_NAMED)

    if capture.jit_library == "equinox":
        remedy = 'give the jit donate="all", or donate="all-except-first" with all that you still need put first'
    elif not donates_some and set(names) <= _parameters(capture):
        remedy = f"give the jit donate_argnames={tuple(names)!r}"
    else:
        remedy = "add them to the jit's donate_argnums"
    apart = " pass them as arguments of their own and" * any(len(part) > 1 for part in parts)
    return (
        f"{capture.name} returns new values for {listed} ({bytes_text(_bytes(missed))}), and XLA could write them over"
        f" the old ones. If the caller is done with those,{apart} {remedy}."
    )


def _parameters(capture: Capture) -> set[str]:
    """A method's `self` is shown as `model`, and `*args` have no names at all."""
    try:
        parameters = inspect.signature(capture.fixed[0][1]).parameters.values()
    except (TypeError, ValueError):
        return set()
    return {own.name for own in parameters if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)}

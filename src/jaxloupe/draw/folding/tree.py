"""Sorting cells into nested boxes, by the calls, modules, scopes and bodies that they are in.

Of a repeat only the first instance is sorted. Each of its cells brings along its twins, the same cell of the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxloupe.core.cells import Cell, Cells, callers_of
from jaxloupe.core.grouping import grouped
from jaxloupe.core.origin import Frame, ModuleRef, Scope
from jaxloupe.draw.folding.arrays import array_boxes
from jaxloupe.draw.folding.box import Box, Rank, at_most, with_ancestors
from jaxloupe.draw.folding.callers import caller_box, has_users_code, merged
from jaxloupe.draw.folding.likeness import Likeness
from jaxloupe.draw.folding.lines import bookkeeping_boxes, line_boxes, step_of
from jaxloupe.draw.folding.names import function_name, merged_path, package_of
from jaxloupe.draw.folding.parameters import ParameterReads
from jaxloupe.draw.folding.repeats import Family, Instance, alike_names, families_of
from jaxloupe.draw.folding.sites import Site, by_pass, calls_in, sites_of
from jaxloupe.draw.folding.tidy import tidy

MAX_FANOUT = 24

# Keeps our recursion inside Python's limit however deep the user's went.
_MAX_NESTING = 100


class _Place(NamedTuple):
    depth: int = 0
    """The steps taken from the start of the body."""
    scopes: int = 0
    repeat: int = 1
    is_uniform: bool = True
    nesting: int = 0


_Part = tuple[Instance, Callable[[_Place], Box]]
"""An instance, and what makes its box."""


class Tree:
    """`whole` merges nothing, so that each leaf is one cell. Parts that hold a cell of `apart` merge only
    with each other."""

    def __init__(
        self, cells: Cells, fanout: int = MAX_FANOUT, *, whole: bool = False, apart: Collection[Cell] = ()
    ) -> None:
        self.cells = cells
        self._fanout, self._whole = len(cells.all) if whole else fanout, whole
        self._hosts = {} if whole else _hosts_of_constants(cells)
        self._guests = grouped(reversed(self._hosts), self._hosts.__getitem__)
        self._likeness = Likeness(with_ancestors(apart, lambda cell: cell.caller), self._hosts)
        self._twins: dict[Cell, list[Cell]] = {}

        sites = self._sites(cell for cell in cells.top if cell.node.kind not in ("input", "output"))
        start = _shared_start([site for site in sites if site.steps], cells.name)
        for site in sites:
            site.steps = site.steps or start
        work = self._contents(sites, _Place(depth=len(start)))
        if not whole:
            work = tidy(work, fanout)
        parts = [
            Box("arrays", "inputs", self._arrays(cells.inputs)),
            Box("run", "", work),
            Box("arrays", "outputs", self._arrays(cells.outputs)),
        ]
        boxes = [part.children[0] if len(part.children) == 1 else part for part in parts if part.children]
        self.root = Box("program", cells.name, boxes)
        self.parents = {child: box for box in self.root.boxes() for child in box.children}
        self.box_of = {cell: box for box in self.root.boxes() for cell in box.own}
        self.parameters = ParameterReads(cells)
        del self._likeness, self._twins

    def _arrays(self, cells: list[Cell]) -> list[Box]:
        if self._whole:
            return [Box("leaf", cell.node.name, own=[cell]) for cell in cells]
        return array_boxes(cells, self._fanout)

    def _sites(self, cells: Iterable[Cell]) -> list[Site]:
        return sites_of(cell for cell in cells if cell not in self._hosts)

    def _twins_of(self, cell: Cell) -> list[Cell]:
        """Itself first. Those of one instance of an outer repeat are together."""
        return self._twins.get(cell) or [cell]

    def _contents(self, sites: list[Site], place: _Place) -> list[Box]:
        place = place._replace(nesting=place.nesting + 1)
        makers = dict(self._parts(sites, place))
        calls, operations = [], []
        for family in [[one] for one in makers] if self._whole else families_of(list(makers), self._likeness):
            box = makers[family[0]](self._pair(family, place))
            constants = self._constants(family[0].cells[-1], box) if family[0].is_operation else []
            if family[0].is_operation and not box.is_part and not self._whole:
                operations.append(step_of(box, constants) if constants else box)
            else:
                calls.append(box)
                operations += constants
        boxes, calls_at = list(calls), grouped(calls, lambda call: (call.line, call.backward))
        for key, group in grouped(operations, lambda box: (box.line, box.backward)).items():
            found = line_boxes(group, key[0], calls_at.get(key, []))
            unpacks = key[0] is None and any(box.own and box.own[0].node.op == "get-tuple-element" for box in group)
            boxes += bookkeeping_boxes(found, calls) if unpacks and calls else found
        return sorted(boxes, key=lambda box: box.first)

    def _pair(self, family: Family, place: _Place) -> _Place:
        """Makes the other members' cells twins of the first's."""
        if len(family) == 1:
            return place
        for same in zip(*(member.form.cells for member in family), strict=True):
            by_outer = zip(*map(self._twins_of, same), strict=True)
            self._twins[same[0]] = [cell for cells in by_outer for cell in cells]
        is_uniform = place.is_uniform and len({member.form.details for member in family}) == 1
        return place._replace(repeat=place.repeat * len(family), is_uniform=is_uniform)

    def _parts(self, sites: list[Site], place: _Place) -> Iterator[_Part]:
        in_scope: dict[str, list[Site]] = {}
        for group in grouped(sites, lambda site: site.next_call(place.depth)).values():
            is_direct = len(group[0].steps) == place.depth
            # A scope was opened here if all of a call is in it, and further in otherwise.
            for part in [[site] for site in group] if is_direct else [group]:
                scopes = {site.next_scope(place.depth, place.scopes) for site in part}
                if place.nesting > _MAX_NESTING:
                    yield from self._operations(part, place)
                elif len(scopes) == 1 and (scope := scopes.pop()) is not None:
                    in_scope.setdefault(scope, []).extend(part)
                elif is_direct:
                    yield from self._operations(part, place)
                else:
                    yield from self._calls(part, place)
        for names in alike_names(list(in_scope), least=2):
            for part in (part for name in names for part in by_pass(in_scope[name], place.depth)):
                yield self._instance(names[0], part), functools.partial(self._scope, part)

    def _instance(self, key: Hashable, sites: list[Site]) -> Instance:
        cells = self._likeness.with_bodies(cell for site in sites for cell in site.cells)
        return Instance(key, sorted(cells, key=lambda cell: cell.index))

    def _operations(self, sites: list[Site], place: _Place) -> Iterator[_Part]:
        for site in sites:
            line = site.line_at(place.depth)
            for cell in site.cells:
                cells = list(self._likeness.with_bodies([cell]))
                is_plain = len(cells) == 1 or cell.node.op == "fusion"
                instance = Instance(self._likeness.label(cell), cells, is_operation=True, may_vary=is_plain)
                yield instance, functools.partial(self._operation, cell, line)

    def _calls(self, sites: list[Site], place: _Place) -> Iterator[_Part]:
        depth = place.depth
        make = self._module if isinstance(sites[0].steps[depth], ModuleRef) else self._function
        for part in by_pass(sites, depth + 1):
            by_path = grouped(part, lambda site: getattr(site.steps[depth], "path", ""))
            for paths in alike_names(list(by_path), least=2):
                key = part[0].next_call(depth), part[0].backward, paths[0]
                for call in (call for path in paths for call in calls_in(by_path[path], depth, self._likeness.label)):
                    yield self._instance(key, call), functools.partial(make, call)

    def _function(self, sites: list[Site], place: _Place) -> Box:
        step, line = sites[0].steps[place.depth], sites[0].line_at(place.depth)
        assert isinstance(step, Frame)
        children = self._contents(sites, place._replace(depth=place.depth + 1))
        box = Box("function", function_name(step), children, repeat=place.repeat, line=line, rank=Rank.USER)
        box.is_uniform = place.is_uniform
        if not step.is_user:
            box.detail, box.is_library, box.rank = package_of(step.file), True, Rank.LIBRARY
        elif box.title in ("<lambda>", "<module>"):
            box.detail, box.rank = str(step), Rank.NONE
        elif step.function.endswith(".__call__"):
            box.rank = Rank.LIBRARY
        return merged(box)

    def _module(self, sites: list[Site], place: _Place) -> Box:
        step, line = sites[0].steps[place.depth], sites[0].line_at(place.depth)
        assert isinstance(step, ModuleRef)
        paths = self._names(sites[0].cells[0], ModuleRef, "path", step.path)
        children = self._contents(sites, place._replace(depth=place.depth + 1))
        is_library = all(child.is_library for child in children)
        box = Box("module", merged_path(paths), children, [], step.class_name, place.repeat, line, is_library)
        box.rank, box.is_uniform, box.paths = Rank.MODULE, place.is_uniform, paths
        return merged(box)

    def _scope(self, sites: list[Site], place: _Place) -> Box:
        names = self._names(sites[0].cells[0], Scope, "name", sites[0].scopes[place.scopes][1])
        children = self._contents(sites, place._replace(scopes=place.scopes + 1))
        line = sites[0].line_at(place.depth)
        box = Box("scope", merged_path(names), children, repeat=place.repeat, line=line, is_uniform=place.is_uniform)
        box.is_library = not (line.is_user if line else has_users_code(children))
        box.rank = Rank.LIBRARY if box.is_library else Rank.USER
        if "->" in box.title:  # The scope that JAX gives each einsum.
            box.title, box.is_builtin, box.rank = f"einsum {box.title}", True, Rank.LIBRARY
        return merged(box)

    def _names(self, cell: Cell, kind: type, field: str, name: str) -> tuple[str, ...]:
        """What the twins of a cell call the module or scope that it calls `name`."""
        steps = enumerate(cell.origin.steps)
        position = next(i for i, step in steps if type(step) is kind and getattr(step, field) == name)
        return tuple(dict.fromkeys(getattr(twin.origin.steps[position], field) for twin in self._twins_of(cell)))

    def _operation(self, cell: Cell, line: Frame | None, place: _Place) -> Box:
        """One operation and its twins, with their bodies."""
        cells = self._twins_of(cell)
        if cell.bodies:
            inside = _Place(repeat=place.repeat, is_uniform=place.is_uniform, nesting=place.nesting)
            return caller_box(cells, [self._body(body, inside) for body in cell.bodies], line, place.is_uniform)
        return Box("leaf", own=cells, repeat=len(cells), line=line, is_uniform=place.is_uniform)

    def _constants(self, cell: Cell, host: Box) -> list[Box]:
        guests = [guest for twin in self._twins_of(cell) for guest in self._guests.get(twin, ())]
        kinds = grouped(guests, lambda guest: (guest.node.op, guest.is_literal)).values()
        boxes = [Box("leaf", own=own, line=host.line) for own in kinds]
        for box in boxes:
            box.first, box.backward = host.first - 1, host.backward
        return boxes

    def _body(self, cells: list[Cell], place: _Place) -> tuple[list[Box], list[Box]]:
        kinds = grouped(cells, lambda cell: cell.node.kind == "input")
        inputs = self._arrays([twin for cell in kinds.get(True, ()) for twin in self._twins_of(cell)])
        work = self._contents(self._sites(kinds.get(False, ())), place)
        if len(inputs) > (3 if has_users_code(work) else 1) and not self._whole:
            inputs = [Box("arrays", "inputs", at_most(self._fanout, inputs, "arrays"))]
        return inputs, work


def _hosts_of_constants(cells: Cells) -> dict[Cell, Cell]:
    """A constant goes with an operation that uses it, so that one which repeats share makes none of them differ."""
    hosts: dict[Cell, Cell] = {}
    for cell in reversed(cells.all):
        if cell.is_literal or cell.node.kind == "constant":
            for user in cell.users:
                host = next((own for own in (user, *callers_of(user)) if own.caller is cell.caller), None)
                if host is not None and host.count:
                    hosts[cell] = hosts.get(host, host)
                    break
    return hosts


def _shared_start(sites: list[Site], name: str) -> tuple[Frame | ModuleRef, ...]:
    """The steps down to the traced function, which the picture's title stands for."""
    depth = 0
    while len({site.next_call(depth) for site in sites}) == 1 and depth < len(sites[0].steps):
        step = sites[0].steps[depth]
        if not isinstance(step, Frame) or len(by_pass(sites, depth + 1)) > 1:
            break
        depth += 1
        if step.function.endswith(name):
            return sites[0].steps[:depth]
    return ()

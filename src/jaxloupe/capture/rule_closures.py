"""Whose code a custom derivative rule is, and which uses of it are alike. Nothing is run."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxloupe._compat import rules
from jaxloupe.capture.frames import is_users_class, may_be_users
from jaxloupe.core.functions import closure_of, names_in, with_inner_code

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_MAX_DEPTH = 100


class RuleClosure:
    """The library's wrappers around the rule of one equation, opened as far as the user's code."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.is_users = False
        """A library's rule that is only given a function of the user's as an argument is the library's."""
        self.given: list[Any] = []
        """Such functions, and the classes of such objects."""
        self.tests_for_zeros = False
        """Whether the user's rule may take another path when only some operands are differentiated."""
        self._has_zeros = bool(eqn.params.get("symbolic_zeros"))
        self._memories: list[dict[Any, Any]] = []
        self._met: dict[tuple[int, bool], tuple[int, object]] = {}
        avals = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
        settings = eqn.primitive, eqn.params["num_consts"], eqn.params.get("symbolic_zeros"), eqn.ctx
        self.likeness: Hashable = settings, avals, self._key(rules.holders_of(eqn), True, 0)
        """Equal only for uses that would trace alike. It holds ids, so it is good while this object lives."""

    def forget_traces(self) -> None:
        for memory in self._memories:
            memory.clear()

    def _meet_users(self, code: Any, is_called: bool) -> None:
        self.is_users |= is_called
        self.tests_for_zeros |= is_called and self._has_zeros and inspect.isfunction(code) and _asks(code.__code__)
        self.given += [] if is_called else [code]

    def _key(self, value: Any, is_called: bool, depth: int) -> Hashable:
        if (cls := type(value)) in _PLAIN:
            return repr(value)
        if (cls is tuple or cls is list) and depth < _MAX_DEPTH:
            return cls, *[self._key(item, is_called, depth + 1) for item in value]
        if cls is jax.core.ShapedArray:
            return value
        if (id(value), is_called) in self._met:
            return self._met[id(value), is_called][0]
        self._met[id(value), is_called] = len(self._met), value
        parts = self._parts(value, is_called) if depth < _MAX_DEPTH else None
        if parts is None:
            return "object", id(value)
        kind = value.__code__ if cls is types.FunctionType else cls
        return id(kind), self._key(parts[0], is_called, depth + 1), self._key(parts[1], False, depth + 1)

    def _parts(self, value: Any, is_called: bool) -> tuple[Any, Any] | None:
        """What it may call, and its other contents. None for what is known by its identity."""
        if inspect.isfunction(value):
            if may_be_users(value.__code__.co_filename):
                self._meet_users(value, is_called)
                return None
            if (memory := rules.memory_of(value)) is not None:
                self._memories.append(memory)
                return list(filter(callable, closure_of(value).values())), None
            return list(closure_of(value).values()), value.__defaults__
        if isinstance(value, jax.tree_util.PyTreeDef):
            return None, _outline(value)
        if parts := rules.unwrapped(value):
            return parts
        if isinstance(value, functools.partial):
            return (value.func, value.args, value.keywords), None
        if isinstance(value, types.MethodType):
            return (value.__func__, value.__self__), None
        if type(value) is dict:
            return list(value.items()), None
        if not callable(value) or isinstance(value, type):
            return None
        if is_users_class(type(value), may_be_users):
            self._meet_users(type(value), is_called)
            return None
        return (getattr(value, "__dict__", None), id(value)), None


def _outline(treedef: Any) -> list[Any]:
    """Each node's class, static data and number of children, as one flat list."""
    nodes, found = [treedef], list[Any]()
    for node in nodes:
        nodes += (children := node.children())
        found += *(node.node_data() or ()), len(children)
    return found


def _asks(code: types.CodeType) -> bool:
    """Equinox gives a tangent of zero as None, and JAX as a `SymbolicZero`."""
    steps = (step.opname for own in with_inner_code(code) for step in dis.get_instructions(own))
    return any(step == "IS_OP" or "_IF_" in step for step in steps) or "SymbolicZero" in names_in(code)

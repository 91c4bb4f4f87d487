"""Telling the user's classes and modules from a library's."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import TypeGuard

from jaxloupe.capture.frames import is_users


def is_users_module(value: object, is_users: Callable[[str], bool] = is_users) -> TypeGuard[types.ModuleType]:
    if not isinstance(value, types.ModuleType):
        return False
    return value.__name__ == "__main__" or is_users(vars(value).get("__file__") or "<frozen >")


def is_users_class(cls: type, is_users: Callable[[str], bool] = is_users) -> bool:
    """A class that was made by `exec`, as in a doctest, may name a module that is not loaded."""
    module = sys.modules.get(cls.__module__)
    is_heap_type = any(isinstance(member, types.FunctionType) for member in vars(cls).values())
    return is_heap_type if module is None else is_users_module(module, is_users)

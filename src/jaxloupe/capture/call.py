"""These names have moved to `jaxloupe.call.resolving`."""

from jaxloupe.call.resolving import Argument, Call, Static, resolve_call, static

__all__ = ["Argument", "Call", "Static", "resolve_call", "static"]

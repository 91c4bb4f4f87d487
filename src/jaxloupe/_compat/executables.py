"""The hardware of a compiled program."""

from __future__ import annotations

from typing import Any

from jaxloupe._compat.private import guarded


@guarded
def device_of(compiled: Any) -> Any:
    """Returns one of the devices that it runs on. Committed arguments can make that another than the default."""
    executable = compiled.runtime_executable()
    return (executable.local_devices() or executable.client.devices())[0]

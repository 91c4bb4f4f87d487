"""Finds the NVIDIA GPUs that this process may use, from NVML and `CUDA_VISIBLE_DEVICES`."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
BY_BUS = "PCI_BUS_ID"

_MISMATCH = (
    "NVML reports a version mismatch between the NVIDIA driver and its library."
    " That is common after a driver update, until the machine is restarted"
)
_NUMBER = re.compile(r"[+-]?[0-9]+")


class Gpu(NamedTuple):
    token: str
    """What selects it in `CUDA_VISIBLE_DEVICES`: its UUID, if that is known."""
    free_bytes: int | None


class Gpus(NamedTuple):
    visible: list[Gpu]
    is_numbered_alike: bool = True
    """Whether CUDA numbers the cards as NVML does. By default CUDA puts the fastest first."""
    problem: str = ""
    """Why none is visible, if that looks like a mistake."""


def find_gpus() -> Gpus:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return _NvmlReader(pynvml).gpus()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return Gpus([])  # A machine without GPUs.
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return Gpus([], problem=_MISMATCH)
        return Gpus([], problem=f"NVIDIA's management library, NVML, failed: {error}")


class _NvmlReader:
    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml

    def gpus(self) -> Gpus:
        handles = [self._query("HandleByIndex", index) for index in range(self._nvml.nvmlDeviceGetCount())]
        cards = [Gpu(self._uuid(handle) or str(i), self._free_bytes(handle)) for i, handle in enumerate(handles)]
        models = {(self._query("CudaComputeCapability", h), self._query("NumGpuCores", h)) for h in handles}
        is_numbered_alike = len(models - {(None, None)}) <= 1 or os.environ.get(ORDER) == BY_BUS
        if VISIBLE not in os.environ:
            reachable = [card for card, handle in zip(cards, handles, strict=True) if handle is not None]
            return Gpus(reachable, is_numbered_alike)

        entries = _entries(os.environ[VISIBLE])
        visible = []
        for entry in entries:
            gpu = self._selected_by(entry, cards, is_numbered_alike)
            if gpu is None:
                break  # CUDA stops at the first entry that it cannot use.
            visible.append(gpu)
        if len(set(entries)) < len(entries) or len({gpu.token for gpu in visible}) < len(visible):
            return Gpus([], problem=f"{VISIBLE}={os.environ[VISIBLE]} names a GPU twice, so CUDA sees none")
        return Gpus(visible, is_numbered_alike)

    def _selected_by(self, token: str, cards: list[Gpu], is_numbered_alike: bool) -> Gpu | None:
        if token.startswith("MIG-") and cards:
            return Gpu(token, self._free_bytes(self._query("HandleByUUID", token)))
        if token.isdigit() and int(token) < len(cards):
            # To guess which card CUDA means by it could select one that is not ours.
            return cards[int(token)] if is_numbered_alike else Gpu(token, None)
        matches = [card for card in cards if token.startswith("GPU-") and card.token.startswith(token)]
        return matches[0] if len(matches) == 1 else None

    def _query(self, name: str, argument: Any) -> Any:
        """Returns `nvmlDeviceGet<name>(argument)`, or None if this card or this driver cannot tell."""
        query: Callable[[Any], Any] | None = getattr(self._nvml, f"nvmlDeviceGet{name}", None)
        if argument is None or query is None:
            return None
        try:
            return query(argument)
        except self._nvml.NVMLError:
            return None

    def _uuid(self, handle: Any) -> str | None:
        uuid = self._query("UUID", handle)
        return uuid.decode() if isinstance(uuid, bytes) else uuid

    def _free_bytes(self, handle: Any) -> int | None:
        return getattr(self._query("MemoryInfo", handle), "free", None)


def _entries(variable: str) -> list[str]:
    """Splits `CUDA_VISIBLE_DEVICES` as CUDA does, which stops at an entry of another sort than the first."""
    entries = variable.split(",")
    if variable.startswith(("GPU-", "MIG-")):
        return list(itertools.takewhile(lambda entry: entry.startswith(variable[:4]), entries))
    indices = []
    for entry in entries:
        match = _NUMBER.match(entry.strip())  # CUDA ignores whatever follows the number.
        if match is None or int(match[0]) < 0:
            break
        indices.append(str(int(match[0])))
    return indices

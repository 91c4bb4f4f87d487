"""The NVIDIA GPUs that this process may use, as NVML and `CUDA_VISIBLE_DEVICES` tell them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

VISIBLE, ORDER, BY_BUS = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


class Gpu(NamedTuple):
    token: str
    """What selects it in `CUDA_VISIBLE_DEVICES`: its UUID, if that is known."""
    free_bytes: int | None


class Gpus(NamedTuple):
    visible: list[Gpu]
    is_numbered_alike: bool = True
    """Whether CUDA numbers the cards as NVML does. By default CUDA puts the fastest first."""


def find_gpus() -> Gpus:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return Gpus([])  # There is no driver.
    try:
        return _Reader(pynvml).gpus()
    finally:
        pynvml.nvmlShutdown()


class _Reader:
    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml

    def _ask(self, question: str, subject: Any) -> Any:
        """None if this card or this driver cannot tell."""
        ask: Callable[[Any], Any] | None = getattr(self._nvml, f"nvmlDeviceGet{question}", None)
        try:
            return None if subject is None or ask is None else ask(subject)
        except self._nvml.NVMLError:
            return None

    def _free_bytes(self, handle: Any) -> int | None:
        return getattr(self._ask("MemoryInfo", handle), "free", None)

    def gpus(self) -> Gpus:
        handles = [self._ask("HandleByIndex", index) for index in range(self._nvml.nvmlDeviceGetCount())]
        uuids = [self._ask("UUID", handle) for handle in handles]
        tokens = [uuid.decode() if isinstance(uuid, bytes) else uuid or str(i) for i, uuid in enumerate(uuids)]
        cards = list(map(Gpu, tokens, map(self._free_bytes, handles)))
        models = {(self._ask("CudaComputeCapability", handle), self._ask("NumGpuCores", handle)) for handle in handles}
        is_alike = len(models - {(None, None)}) <= 1 or os.environ.get(ORDER) == BY_BUS
        if VISIBLE not in os.environ:
            return Gpus([card for card, handle in zip(cards, handles, strict=True) if handle is not None], is_alike)
        visible: list[Gpu] = []
        for token in os.environ[VISIBLE].split(","):
            gpu = self._named(token.strip(), cards, is_alike)
            if gpu is None or any(gpu.token == earlier.token for earlier in visible):
                break  # CUDA, too, stops at the first entry that it cannot use.
            visible.append(gpu)
        return Gpus(visible, is_alike)

    def _named(self, token: str, cards: list[Gpu], is_alike: bool) -> Gpu | None:
        if token.startswith("MIG-") and cards:
            return Gpu(token, self._free_bytes(self._ask("HandleByUUID", token)))
        if token.isascii() and token.isdigit() and int(token) < len(cards):
            # To guess which card CUDA means by it could select one that is not ours.
            return cards[int(token)] if is_alike else Gpu(token, None)
        matches = [card for card in cards if token.startswith("GPU-") and card.token.startswith(token)]
        return matches[0] if len(matches) == 1 else None

"""Parses device strings such as `"gpu:1"`."""

from __future__ import annotations

import re
from typing import NamedTuple

_DEVICE = re.compile(r"(cpu|gpu|cuda|tpu)(?::([0-9]{1,9}))?")
_AUTO = re.compile(r"(auto)(?::(-1|0*[1-9][0-9]{0,8}))?")


class DeviceName(NamedTuple):
    kind: str
    """`cpu`, `gpu`, `tpu` or `auto`."""
    number: int | None


def parse_device(text: object, *, allow_auto: bool = False) -> DeviceName:
    if not isinstance(text, str):
        raise TypeError(f"A device is named by a string such as 'cpu' or 'gpu:0', not by {text!r}.")
    name = text.strip().lower()
    match = _DEVICE.fullmatch(name)
    if match is None and allow_auto:
        match = _AUTO.fullmatch(name)
    if match is None:
        automatic = ", or 'auto', 'auto:2' or 'auto:-1'" if allow_auto else ""
        raise ValueError(
            f"Cannot read {text!r} as a device. Write 'cpu', 'gpu', 'cuda' or 'tpu', with an index from 0 if you like,"
            f" as in 'gpu:1'{automatic}."
        )
    kind, number = match.groups()
    return DeviceName("gpu" if kind == "cuda" else kind, None if number is None else int(number))

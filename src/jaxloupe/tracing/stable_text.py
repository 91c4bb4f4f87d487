"""Removing from text what differs between processes and machines."""

from __future__ import annotations

import re

_ADDRESS = re.compile(r" at 0x[0-9a-fA-FX]+")
_FOLDER_OF_SOURCE_FILE = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^/\\\n'"=,]+[/\\])*(?=[^/\\\s]+\.py\b)""")


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text) if "0x" in text else text


def stable(text: str) -> str:
    """Without addresses, and with source files by their bare names."""
    text = without_addresses(text)
    return _FOLDER_OF_SOURCE_FILE.sub("", text) if ".py" in text else text

"""Starting one of our scripts in a new interpreter."""

from __future__ import annotations

import os
import sys
from types import ModuleType


def script_command(script: ModuleType) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. The child finds the packages that we would, however they came onto the path."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return [sys.executable, "-P", str(script.__file__)], env

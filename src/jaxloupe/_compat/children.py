"""Starting one of our scripts in a new interpreter."""

from __future__ import annotations

import os
import sys
from types import ModuleType


def script_command(script: ModuleType) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment that run a script.

    The child gets our `sys.path`, so that it finds the same packages however they came onto it.
    """
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # -P keeps the script's folder off the path, where our modules would shadow others.
    return [sys.executable, "-P", str(script.__file__)], env

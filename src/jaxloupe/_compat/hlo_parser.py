"""A script that parses a module from stdin with XLA's or MLIR's parser, and writes its proto to stdout.

It has a process of its own because some damaged modules make XLA abort. It is run by its path because `-m` would import
JAX.
"""

import sys
from typing import Any

from jaxlib import _jax

try:
    from jaxlib import _hlo as xla  # type: ignore[attr-defined]
except ImportError:
    xla = _jax

REFUSED = 3


def _parsed(kind: str, content: bytes) -> Any:
    if kind == "hlo":
        return xla.hlo_module_from_text(content.decode())
    if kind == "proto":
        return xla.HloModule.from_serialized_hlo_module_proto(content)
    return _jax.mlir.mlir_module_to_xla_computation(content, use_tuple_args=False, return_tuple=False).get_hlo_module()


def main(kind: str) -> int:
    try:
        proto = _parsed(kind, sys.stdin.buffer.read()).as_serialized_hlo_module_proto()
        _parsed("proto", proto).to_string()  # The parent does this next, so any crash must happen here first.
    except (RuntimeError, ValueError) as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return REFUSED
    sys.stdout.buffer.write(proto)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

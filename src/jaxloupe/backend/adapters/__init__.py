"""One adapter for each framework, and finding the right one."""

from __future__ import annotations

from typing import Any

import jax

from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.adapters.for_jax import Jax
from jaxloupe.backend.adapters.for_numpy import NumPy
from jaxloupe.backend.adapters.for_tensorflow import TensorFlow
from jaxloupe.backend.adapters.for_torch import Torch, outside_torch_compile

NUMPY, JAX, TORCH, TENSORFLOW = NumPy(), Jax(), Torch(), TensorFlow()
FRAMEWORKS = NUMPY, JAX, TORCH, TENSORFLOW

_BY_NAME = {"numpy": NUMPY, "jax": JAX, "pytorch": TORCH, "torch": TORCH, "tensorflow": TENSORFLOW}


def framework_named(name: str) -> Framework:
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise ValueError(f"Unknown framework {name!r}. Choose from {', '.join(map(repr, _BY_NAME))}.")
    return _BY_NAME[name.lower()]


def owner_of(leaf: Any) -> Framework | None:
    for framework in FRAMEWORKS:
        if framework.owns(leaf):
            return framework
    return None


@outside_torch_compile
def framework_of(tree: Any) -> Framework | None:
    """Returns the framework of a tree's arrays, or None if it has none. NumPy goes with any other framework."""
    owners = set(map(owner_of, jax.tree.leaves(tree))) - {None}
    if len(owners) > 1:
        owners.discard(NUMPY)
    if len(owners) > 1:
        names = " and ".join(sorted(owner.name for owner in owners if owner))
        raise TypeError(f"The arguments mix {names} arrays. Bring them into one framework with `convert`.")
    return next(iter(owners), None)

"""One adapter for each framework, and finding the right one."""

from __future__ import annotations

from typing import Any

import jax

from jaxloupe.backend.adapters.base import Framework
from jaxloupe.backend.adapters.for_jax import Jax
from jaxloupe.backend.adapters.for_numpy import NumPy
from jaxloupe.backend.adapters.for_tensorflow import TensorFlow
from jaxloupe.backend.adapters.for_torch import Torch, outside_torch_compile

NUMPY, JAX, TORCH, TENSORFLOW = FRAMEWORKS = NumPy(), Jax(), Torch(), TensorFlow()

_BY_NAME = {name: framework for framework in FRAMEWORKS for name in (framework.name, framework.package)}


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
    """None if it holds no arrays. NumPy arrays go with any other framework's."""
    owners = set(map(owner_of, jax.tree.leaves(tree))) - {None}
    if len(owners) > 1:
        owners.discard(NUMPY)
    if len(owners) > 1:
        names = " and ".join(sorted(owner.name for owner in owners if owner))
        raise TypeError(f"The arguments mix {names} arrays. Bring them into one framework with `convert`.")
    return next(iter(owners), None)

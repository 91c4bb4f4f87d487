"""Devices, conversion, compilation and gradients across JAX, NumPy, PyTorch and TensorFlow.

Everything takes pytrees. PyTorch and TensorFlow are imported only when they are used.
"""

from jaxloupe.backend import autograd, optimizer
from jaxloupe.backend.agnostic import FrameworkAgnosticFunction, make_agnostic, make_agnostic_simple
from jaxloupe.backend.autograd import AutoGrad
from jaxloupe.backend.compiling import jit, tf_function, try_jit_jax
from jaxloupe.backend.conversion import (
    convert,
    detect_framework,
    from_numpy,
    from_numpy_recursive,
    is_jax_array,
    is_torch_tensor,
    to_numpy,
    to_numpy_recursive,
)
from jaxloupe.backend.devices import device, func_on_device, str_to_jax_device
from jaxloupe.backend.dispatch import create_dispatch
from jaxloupe.backend.gradients import create_pytorch_value_and_grad_fn
from jaxloupe.backend.precision import full_precision
from jaxloupe.backend.selection import init_device

__all__ = [
    "AutoGrad",
    "FrameworkAgnosticFunction",
    "autograd",
    "convert",
    "create_dispatch",
    "create_pytorch_value_and_grad_fn",
    "detect_framework",
    "device",
    "from_numpy",
    "from_numpy_recursive",
    "full_precision",
    "func_on_device",
    "init_device",
    "is_jax_array",
    "is_torch_tensor",
    "jit",
    "make_agnostic",
    "make_agnostic_simple",
    "optimizer",
    "str_to_jax_device",
    "tf_function",
    "to_numpy",
    "to_numpy_recursive",
    "try_jit_jax",
]

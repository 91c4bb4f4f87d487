"""The failures that are ours. Bad arguments raise ValueError, TypeError or IndexError instead."""

import sys

from jaxloupe.version import __version__


class JaxloupeError(Exception):
    """Something jaxloupe was asked for could not be done. The message says why."""


class UnsupportedVersionError(JaxloupeError):
    """JAX no longer has something that one feature relies on."""

    def __str__(self) -> str:
        jax, equinox = (getattr(sys.modules.get(name), "__version__", "") for name in ("jax", "equinox"))
        installed = f"JAX {jax}" + f" and Equinox {equinox}" * ("equinox" in self.args[0])
        return (
            f"This feature of jaxloupe {__version__} does not work with {installed}, where it cannot find"
            f" {self.args[0]}. Upgrade jaxloupe, or go back to an earlier JAX. Other features may still work."
        )


class RetraceWarning(UserWarning):
    """A function under `watch_retraces` was traced or compiled again. The message says why."""


class UntiedWarning(UserWarning):
    """A parameter was copied apart, or would drop out of a fit. The message says which, and how to keep the tie."""


class WriteError(JaxloupeError, OSError):
    """A file could not be written."""


class LayoutTimeoutError(JaxloupeError, TimeoutError):
    """Graphviz did not finish in time."""


class GraphvizMissingError(JaxloupeError):
    """There is no Graphviz to draw with."""


class MissingFrameworkError(JaxloupeError, ImportError):
    """PyTorch or TensorFlow is not installed."""


class AlreadyStartedError(JaxloupeError, RuntimeError):
    """A framework has chosen its devices already."""


class GradientError(JaxloupeError, ValueError):
    """A derivative cannot be had."""


class NestingError(JaxloupeError, RecursionError):
    """A program has too many calls inside calls."""


class LoadError(JaxloupeError, ValueError):
    """A file is not a module that can be opened."""


class MissingFileError(LoadError, FileNotFoundError):
    """There is no such file."""

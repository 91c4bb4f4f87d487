"""The failures that are ours. Bad arguments raise ValueError, TypeError or IndexError instead."""


class JaxloupeError(Exception):
    """Something jaxloupe was asked for could not be done. The message says why."""


class WriteError(JaxloupeError, OSError):
    """A file could not be written."""


class LayoutTimeoutError(JaxloupeError, TimeoutError):
    """Graphviz did not finish in time."""

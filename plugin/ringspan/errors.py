"""The errors that ringspan adds to Python's own. Plain bad arguments raise ValueError."""


class UnsupportedError(ValueError):
    """The model or batch would not behave as it does in one process, so it is refused."""


class RingError(RuntimeError):
    """The ranks of a ring disagree, or one of them stopped answering."""


class PerformanceWarning(UserWarning):
    """The result is that of one process, but it takes more time or memory than it could."""

"""Where a function was written. `registry.py` says what follows from that."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

TRANSFORMERS, LIGER = "transformers.", "liger_kernel."
DECLARED = "<declared>"  # in place of the author, for code that a user has declared
declared_code: dict[CodeType, str] = {}  # the author that each counts as

# These pass a call on, and change at most its precision or its device.
_WRAPPERS = (
    *("ringspan.", "ringspan_patches.", "accelerate.utils.operations", "accelerate.hooks"),
    *("torch.amp.", "torch._dynamo.", "torch.utils._contextlib", "torch.distributed.algorithms._checkpoint."),
)


def authors(function: Any) -> Iterator[str]:
    """The Python modules in which a callable, and each one that it wraps, was written."""
    while function is not None:
        written = function
        while isinstance(written, partial) or inspect.ismethod(written):
            written = written.func if isinstance(written, partial) else written.__func__
        if inspect.isfunction(written):  # `functools.wraps` copies its `__module__`, but not its globals
            yield declared_code.get(written.__code__) or written.__globals__.get("__name__", "")
        else:
            yield (written if inspect.isbuiltin(written) else type(written)).__module__ or ""
        function = getattr(function, "__wrapped__", None)


def written_by(function: Any, *libraries: str) -> bool:
    return all(name.startswith(libraries + _WRAPPERS) for name in authors(function))

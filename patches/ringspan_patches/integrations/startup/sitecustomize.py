"""Calls `ringspan.enable()` in a child process, once it imports a training library or makes a torch optimizer.

Python runs this file at the start of every child, whatever its purpose, its packages or its version of Python 3.
So it uses no recent syntax, and a child that does neither of those things never loads torch or ringspan for it.
"""

import functools
import importlib.util
import os
import sys
from threading import get_ident
from typing import Any

_FOLDER = os.path.dirname(__file__)
_TRAINING_LIBRARIES = {"accelerate", "deepspeed"}  # Trainer and TRL import accelerate
_PATCHED_LIBRARIES = _TRAINING_LIBRARIES | {"torch", "transformers", "trl", "swift"}


class _ImportWatcher:
    """A finder for `sys.meta_path`. A half-imported module cannot be patched, so it acts after the outermost import."""

    def __init__(self) -> None:
        self._busy: set[int] = set()  # the threads that are inside such an import
        self._has_enabled = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if self._has_enabled or get_ident() in self._busy or name.partition(".")[0] not in _PATCHED_LIBRARIES:
            return None
        spec = self._unwatched(importlib.util.find_spec, name)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self)
        return spec

    def run_module(self, loader: Any, module: Any) -> None:
        had_torch = "torch.optim" in sys.modules
        self._unwatched(loader.exec_module, module)
        if not had_torch and "torch.optim" in sys.modules:
            self._watch_optimizers(sys.modules["torch.optim"].Optimizer)
        if _TRAINING_LIBRARIES & sys.modules.keys():
            self._enable()

    def _unwatched(self, function: Any, argument: object) -> Any:
        self._busy.add(get_ident())
        try:
            return function(argument)
        finally:
            self._busy.discard(get_ident())

    def _watch_optimizers(self, optimizer_class: Any) -> None:
        """Enable ringspan when an optimizer is made, so that a plain torch loop fails if a ring was asked for."""
        plain = optimizer_class.__init__

        @functools.wraps(plain)
        def enable_first(*args: Any, **kwargs: Any) -> None:
            self._enable()
            if not (self._has_enabled or self._busy or "RINGSPAN_RING_CHECKED" in os.environ):
                raise ImportError(
                    "This child process of a ringspan job trains, but its Python has no ringspan. Install it for "
                    f"{sys.executable}, or take {_FOLDER} off this process's PYTHONPATH."
                )
            plain(*args, **kwargs)

        optimizer_class.__init__ = enable_first

    def _enable(self) -> None:
        if not (self._busy or self._has_enabled) and importlib.util.find_spec("ringspan"):
            self._has_enabled = True
            importlib.import_module("ringspan").enable()


class _WatchedLoader:
    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.run_module(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)


def _give_way() -> None:
    """Leave sys.path as it would be without this folder, and run the sitecustomize that this one has hidden."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")  # if there is none, Python ignores the error, as at any other start


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ImportWatcher())
    _give_way()

"""Reaching into other libraries where they have no extension point, and noticing when they have changed."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from types import ModuleType
from typing import Any

from ringspan.errors import UnsupportedError

Function = Callable[..., Any]

_SUPPORTED = {"accelerate": ">=1.15,<2", "deepspeed": ">=0.20.3,<0.21", "transformers": ">=5.17,<6", "trl": ">=1.20,<2"}
_moved: dict[str, str] = {}  # by library


def expect(owner: Any, name: str, *parameters: str) -> bool:
    """Whether a class or module still has this name. If not, `require` refuses to start a ring."""
    found = getattr(owner, name, None)
    if found is not None and (not parameters or set(parameters) <= set(inspect.signature(found).parameters)):
        return True
    library = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    _moved[library] = f"{owner.__name__}.{name}" + (f"({', '.join(parameters)})" if parameters else "")
    return False


def require(*libraries: str) -> None:
    for library in libraries:
        if library in _moved:
            raise unsupported_version(library, _moved[library])


def unsupported_version(library: str, seam: str) -> UnsupportedError:
    return UnsupportedError(
        f"ringspan relies on {seam}, which {library} {version(library)} does not have. "
        f"It supports {library}{_SUPPORTED[library]}: install a version that has it, or upgrade ringspan."
    )


def around(owner: Any, name: str, *parameters: str) -> Callable[[Function], Function]:
    """The decorated function stands in for a function, method or property, and gets the plain one first."""

    def apply(patch: Function) -> Function:
        if not expect(owner, name, *parameters):
            return patch
        found = getattr(owner, name)
        plain: Any = found.fget if isinstance(found, property) else found

        @wraps(plain, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return patch(plain, *args, **kwargs)

        setattr(owner, name, property(patched) if isinstance(found, property) else patched)
        return patch

    return apply


def after_import(library: str, patch: str) -> None:
    """Import the module `patch` as soon as the module `library` has been imported."""
    if sys.modules.get(library) is not None:
        import_module(patch)
    else:
        sys.meta_path.insert(0, _Watcher(library, patch))


class _Watcher:
    def __init__(self, library: str, patch: str) -> None:
        self.library, self.patch = library, patch

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.library:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenPatch(spec.loader, self.patch)
        return spec


class _ThenPatch:
    def __init__(self, loader: Any, patch: str) -> None:
        self.loader, self.patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        import_module(self.patch)

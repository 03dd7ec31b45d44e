"""`Patch`: one replaced name in another library, which is checked before it is applied and can be undone."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial, update_wrapper, wraps
from importlib.metadata import version
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from ringspan.errors import UnsupportedError

Function = Callable[..., Any]

_SUPPORTED = {
    "accelerate": ">=1.15,<2",
    "axolotl": ">=0.21,<0.22",
    "deepspeed": ">=0.20.3,<0.21",
    "ms-swift": ">=4.6,<5",
    "ray": ">=2.61,<3",
    "sentence_transformers": ">=6.3,<7",
    "torchmetrics": ">=1.9,<2",
    "transformers": ">=5.17,<6",
    "trl": ">=1.20,<2",
}
_DISTRIBUTIONS = {"swift": "ms-swift"}  # where pip's name is not the module's
_failed_checks: dict["Patch", str] = {}  # the name that each found missing


@dataclass(frozen=True)
class StandIn:
    """In place of a wrapper: the object that replaces a target which is no function."""

    value: object


@dataclass(eq=False)
class Patch:
    """Puts `wrapper` in place of a function, method or property, and passes it the plain one first.

    The check is that the target exists, takes `parameters`, and has the names in `needs` beside it.
    A failed check costs nothing until a ring is asked for; `require` then refuses to start it.
    """

    target: str  # "module:Class.name". The patch waits until that module is imported.
    wrapper: Function | StandIn
    reason: str
    _: KW_ONLY
    parameters: tuple[str, ...] = ()  # those that the wrapper reads or passes on by position
    needs: tuple[str, ...] = ()  # other names that the wrapper relies on, as paths from the same module
    reads_the_flag: bool = False  # without `parameters` it cannot tell if a ring is asked for, so it always refuses
    with_aliases: bool = False  # also replace the copies that `from ... import` has made
    with_overrides: bool = False  # also replace the method in each subclass that has its own, now or later

    def __post_init__(self) -> None:
        self.module, _, self.path = self.target.partition(":")
        self.library = self.module.partition(".")[0]
        self._owner_path, _, self._name = self.path.rpartition(".")
        self._wanted = False
        self._replaced: list[_Replaced] = []  # the target first

    def apply(self) -> None:
        """Replace the target now, or as soon as its module is imported. This imports nothing."""
        self._wanted = True
        register_post_import_hook(self._replace, self.module)

    def undo(self) -> None:
        """Put the original back, or stop waiting for its module."""
        self._wanted = False
        _failed_checks.pop(self, None)
        if self._replaced:
            self._update_aliases(self._replaced[0].replacement, self._replaced[0].original)
        while self._replaced:
            self._replaced.pop().restore()

    def _replace(self, module: ModuleType) -> None:
        if not self._wanted or self._replaced:
            return
        for path in (*self.needs, self.path):
            if _find(module, path) is None:
                _failed_checks[self] = path
        if (original := _find(module, self.path)) is None:
            return
        plain: Any = original.fget if isinstance(original, property) else original
        if isinstance(wrapper := self.wrapper, StandIn):
            return self._set(_find(module, self._owner_path), self._name, original, wrapper.value)
        if self.parameters and not set(self.parameters) <= set(inspect.signature(plain).parameters):
            _failed_checks[self] = f"{self.path}({', '.join(self.parameters)})"
            if not self.reads_the_flag:
                return
            wrapper = self._refuse

        owner, patched = _find(module, self._owner_path), _wrapped(plain, wrapper)
        replacement = original.getter(patched) if isinstance(original, property) else patched
        self._set(owner, self._name, original, replacement)
        self._update_aliases(original, replacement)
        if self.with_overrides:
            self._replace_overrides(owner, wrapper)

    def _replace_overrides(self, base: type, wrapper: Function) -> None:
        earlier_hook = vars(base).get("__init_subclass__")

        def replace_override(subclass: type) -> None:
            if (override := vars(subclass).get(self._name)) is not None:
                self._set(subclass, self._name, override, _wrapped(override, wrapper))

        def on_new_subclass(subclass: type, **keywords: Any) -> None:
            if earlier_hook:
                earlier_hook.__func__(subclass, **keywords)
            else:
                super(base, subclass).__init_subclass__(**keywords)  # type: ignore[arg-type]
            replace_override(subclass)

        for subclass in set(_subclasses(base)):
            replace_override(subclass)
        self._set(base, "__init_subclass__", earlier_hook, classmethod(on_new_subclass))

    def _set(self, owner: Any, name: str, original: object, replacement: object) -> None:
        self._replaced.append(_Replaced(owner, name, original, replacement, inherited=name not in vars(owner)))
        setattr(owner, name, replacement)

    def _refuse(self, plain: Function, instance: object, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:  # any of them may hold the flag
            raise unsupported_version(self.library, _failed_checks[self])
        return plain(instance)

    def _update_aliases(self, old: object, new: object) -> None:
        if not self.with_aliases:
            return
        for module in list(sys.modules.values()):
            if (
                issubclass(type(module), ModuleType)
                and object.__getattribute__(module, "__dict__").get(self._name) is old
            ):
                setattr(module, self._name, new)


@dataclass
class _Replaced:
    owner: Any
    name: str
    original: object
    replacement: object
    inherited: bool

    def restore(self) -> None:
        if self.inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)


def _wrapped(plain: Function, wrapper: Function) -> Function:
    @wraps(plain, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(plain, *args, **kwargs)

    return patched


def wrap_method(instance: object, name: str, wrapper: Function) -> None:
    """Like a patch, but for one object, whichever class its method comes from. It may have no such method."""
    if (plain := getattr(instance, name, None)) is not None:
        setattr(instance, name, update_wrapper(partial(wrapper, plain), plain, updated=()))


def _subclasses(base: type[object]) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _find(module: ModuleType, path: str) -> Any:
    """The object at a dotted path, or None."""
    found: Any = module
    for name in filter(None, path.split(".")):
        found = None if found is None else getattr(found, name, None)
    return found


def require(*libraries: str) -> None:
    """Raise if a patch of one of these libraries has failed its check."""
    for patch, missing in _failed_checks.items():
        if patch.library in libraries:
            raise unsupported_version(patch.library, missing)


def unsupported_version(library: str, missing: str) -> UnsupportedError:
    library = _DISTRIBUTIONS.get(library, library)
    return UnsupportedError(
        f"ringspan relies on {missing}, which {library} {version(library)} does not have. "
        f"It supports {library}{_SUPPORTED[library]}: install a version that has it, or upgrade ringspan."
    )

"""Running code around a module's method, in a way that outlasts what libraries do to the module.

Libraries treat `module.forward` as theirs: transformers deletes it at each switch between `train()` and `eval()`,
Liger replaces it, and accelerate wraps it. So ringspan keeps nothing there. As FSDP2 does, it gives the module a
subclass of its own class. The subclass has the same name, and puts the interceptors around whichever method the
module has at that moment:

    module.forward  ->  last interceptor  ->  ...  ->  first interceptor  ->  the instance's method, or its class's
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from types import MethodType
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from ringspan.errors import UnsupportedError

Method = Callable[..., Any]

_INTERCEPTORS = "_ringspan_interceptors"  # an attribute of the module: a list for each method's name


class Interceptor(Protocol):
    """It is called in place of `method`. Make it an object and not a closure, so that it is copied with the model."""

    def __call__(self, module: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any: ...


def intercept(module: nn.Module, interceptor: Interceptor, name: str = "forward") -> None:
    """Put `interceptor` around a method of this one module, outside any that it has already."""
    vars(module).setdefault(_INTERCEPTORS, {}).setdefault(name, []).append(interceptor)
    keep_intercepting(module)


def intercept_once(module: nn.Module, interceptor: Interceptor) -> None:
    """`intercept`, unless the forward has this function already, or an object of this one's class."""
    kind = interceptor if inspect.isfunction(interceptor) else type(interceptor)
    if not any(kind in (each, type(each)) for each in interceptors(module)):
        intercept(module, interceptor)


@contextmanager
def intercepting(module: nn.Module, interceptor: Interceptor, name: str = "forward") -> Iterator[None]:
    """`intercept`, for a while."""
    intercept(module, interceptor, name)
    try:
        yield
    finally:
        interceptors(module, name).remove(interceptor)


def interceptors(module: nn.Module, name: str = "forward") -> list[Any]:
    return vars(module).get(_INTERCEPTORS, {}).get(name, [])


def keep_intercepting(module: nn.Module) -> None:
    """Give the module its subclass, if it has interceptors and lacks one. It may have been given another class."""
    for name in vars(module).get(_INTERCEPTORS, ()):
        owner = next(cls for cls in type(module).__mro__ if name in vars(cls))
        if isinstance(vars(owner)[name], _InterceptedMethod):
            continue
        # One subclass serves all names, unless a later one, such as FSDP's, hides this method.
        ours = next((cls for cls in type(module).__mro__ if _IS_SUBCLASS in vars(cls)), None)
        if ours is None or issubclass(owner, ours):
            base: type = type(module)
            module.__class__ = ours = _subclass(base)
        setattr(ours, name, _InterceptedMethod(ours, name))


def plain_method(module: nn.Module, name: str = "forward") -> Method:
    """The method as it would be without ringspan's interceptors."""
    return vars(module).get(name) or MethodType(getattr(type(module), name), module)


class _InterceptedMethod:
    """A data descriptor, so Python asks it first even if the instance has a method of its own."""

    def __init__(self, owner: type, name: str) -> None:
        self.base, self.name = owner.__bases__[0], name

    @torch.compiler.disable
    def __get__(self, module: Any, owner: type | None = None) -> Method:
        if module is None:
            return getattr(self.base, self.name)
        if not interceptors(module, self.name):
            return plain_method(module, self.name)
        return MethodType(self._around(module), module)

    def __set__(self, module: nn.Module, method: Any) -> None:
        # Whoever puts back a method that they took earlier means the one inside it.
        taken = getattr(method, "__func__", None)
        if getattr(method, "__self__", None) is module and getattr(taken, "itself", None) is taken:
            method = taken.own if not taken.rebinds else MethodType(taken.own, module)  # type: ignore[union-attr]
        if method is None:
            vars(module).pop(self.name, None)
        else:
            vars(module)[self.name] = method

    def __delete__(self, module: nn.Module) -> None:
        vars(module).pop(self.name, None)

    def _own(self, module: nn.Module) -> tuple[Method | None, bool]:
        """The instance's own method if it has one, and whether that was bound to the module and is now unbound."""
        own = vars(module).get(self.name)
        bound = isinstance(own, MethodType) and own.__self__ is module
        return own.__func__ if bound else own, bound  # type: ignore[union-attr]

    def _around(self, module: nn.Module) -> Method:
        """A function of the module. It holds no module itself, so a wrapper around it serves a deep copy too."""
        own, rebinds = self._own(module)
        inner = getattr(self.base, self.name) if own is None else own if rebinds else _ignoring_self(own)

        @wraps(inner, updated=())  # trainers read the signature
        def intercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            method: Method = MethodType(inner, module)
            # If the method has been wrapped since, the interceptors have run already, outside that wrapper.
            if self._own(module)[0] is own:
                for interceptor in interceptors(module, self.name):
                    method = partial(interceptor, module, method)
            return method(*args, **kwargs)

        vars(intercepted).update(own=own, rebinds=rebinds, itself=intercepted)
        return intercepted


def _ignoring_self(method: Method) -> Method:
    @wraps(method, updated=())
    def function(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    signature = inspect.signature(method)
    first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    vars(function)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    return function


_IS_SUBCLASS = "_ringspan_subclass"


@cache
def _subclass(base: type) -> type:
    # transformers looks some things up by a class's printed name, and writes that name into saved configs.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    copying = {"__reduce_ex__": _refuse_pickling, "__copy__": _copy, "__deepcopy__": _copy}
    if hasattr(base, "__deepcopy__"):
        del copying["__deepcopy__"]
    return type(base)(base.__name__, (base,), {**names, **copying, _IS_SUBCLASS: True})


def _copy(module: Any, copies: dict[int, Any] | None = None) -> nn.Module:
    """What `copy` does by default, but without going through pickling."""
    twin = object.__new__(type(module))
    state = module.__getstate__()
    if copies is not None:
        copies[id(module)] = twin
        state = copy.deepcopy(state, copies)
    twin.__setstate__(state)
    return twin


def _refuse_pickling(module: nn.Module, protocol: int) -> NoReturn:
    raise UnsupportedError(
        f"This {type(module).__name__} is on a ring, whose process groups cannot be pickled. "
        "Call model.save_pretrained(folder) on every rank, or save model.state_dict()."
    )


class Arguments:
    """The arguments of one call of a module's forward, all by name, however they were passed."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._positional = _positional_names(module, len(args)) if args else []
        self.named: dict[str, Any] = dict(zip(self._positional, args, strict=True)) | kwargs

    def call(self, forward: Method, **changes: Any) -> Any:
        """Call `forward` with these arguments, by position or by keyword as they were given."""
        named = self.named | changes
        return forward(*[named.pop(name) for name in self._positional], **named)


def _positional_names(module: nn.Module, count: int) -> list[str]:
    """The names of a forward's positional parameters. For `*args`, those of a base class's forward."""
    inherited = (MethodType(cls.forward, module) for cls in type(module).__mro__ if issubclass(cls, nn.Module))
    forwards: list[Method] = [plain_method(module), *inherited]
    for forward in forwards:
        parameters = inspect.signature(forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        if len(names) >= count:
            return names[:count]
    return [f"argument {place}" for place in range(count)]


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another value for an attribute, for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)

"""A FlexAttention `mask_mod` or `score_mod`, recorded as the torch operations that it makes on its arguments.

    def window(b, h, q, kv):             value 4 = sub(value 2, value 3)
        return q - kv < widths[h]        value 5 = getitem(tensor 0, value 1)
                                         value 6 = lt(value 4, value 5)

A mod may not branch on its arguments, so one call on scalars records all that it does. The record names each number
and tensor that the mod has read, from wherever. That makes it the key of a cached plan, and the list of the tensors
that need a gradient. It also stays what it was if a closure changes before the backward.
"""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import to_device

Mod = Callable[..., Tensor]
_READS_A_VALUE = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "is_nonzero", "equal"}
_IN_PLACE = {f"__i{name}__": f"__{name}__" for name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor")}


@dataclass(frozen=True)
class Value:
    """An argument of the mod, or the result of a step. They are numbered in that order."""

    number: int


@dataclass(frozen=True)
class Captured:
    """A tensor that does not depend on the arguments."""

    number: int


class Step(NamedTuple):
    name: str
    function: Callable[..., Any] | None  # None for a method of the first argument
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype | None  # the result's

    def operands(self) -> list[Value | Captured]:
        return [x for x in _leaves([self.args, list(self.kwargs.values())]) if isinstance(x, Value | Captured)]

    def run(self, read: Callable[[Any], Any], getitem: Callable[..., Any]) -> Any:
        """`read` gives what each argument stands for."""
        args = _mapped(read, self.args)
        kwargs = {name: _mapped(read, x) for name, x in self.kwargs.items()}
        if self.name == "__getitem__":
            return getitem(*args)
        if self.function is None:
            return getattr(args[0], self.name)(*args[1:], **kwargs)
        return self.function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class TracedMod:
    steps: tuple[Step, ...]
    result: Value | Captured
    tensors: tuple[Tensor, ...]

    @classmethod
    def of(cls, mod: Mod, device: torch.device, score_dtype: torch.dtype | None = None) -> "TracedMod":
        """Record a `mask_mod`, or with a `score_dtype` a `score_mod`."""
        dtypes = [score_dtype] * (score_dtype is not None) + [torch.int64] * 4
        arguments = [torch.zeros((), dtype=dtype, device=device) for dtype in dtypes]
        with _Recorder(arguments) as recorder:
            result = mod(*arguments)
        result = torch.as_tensor(result, device=device)
        if result.ndim or (score_dtype is None and result.dtype != torch.bool):
            raise ValueError(
                "For one query and one key, a mask_mod must return one boolean and a score_mod one score, "
                f"not {result.dtype} of shape {list(result.shape)}."
            )
        reference = recorder.reference(result)
        return cls(tuple(recorder.steps), reference, tuple(recorder.tensors))

    def __call__(self, *scalars: Tensor, getitem: Callable[..., Any] = operator.getitem) -> Tensor:
        """The mod itself, on the device of its arguments."""
        values = list(scalars)

        def read(x: Any) -> Any:
            if isinstance(x, Value):
                return values[x.number]
            if isinstance(x, Captured):
                return self.tensors[x.number]
            return scalars[0].device if isinstance(x, torch.device) else x

        for step in self.steps:
            values.append(step.run(read, getitem))
        return read(self.result)

    def on_grid(self, *arguments: Tensor) -> Tensor:
        """The mod at each point of arguments that have the same number of axes, and broadcast."""
        return broadcasting(partial(self, getitem=lookup), arguments, arguments[0].ndim)

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "TracedMod":
        return replace(self, tensors=tuple(map(convert, self.tensors)))

    def reads(self, argument: int) -> bool:
        """Whether the result may depend on an argument. `and_masks` takes only the device from `b`."""
        return any(Value(argument) in step.operands()[step.name.startswith("new_") :] for step in self.steps)

    @property
    def outline(self) -> str:
        """All but the tensors' values. It is the same for equal functions in every process."""
        steps = [(step.name, _mapped(_portable, (step.args, list(step.kwargs.items())))) for step in self.steps]
        return repr((steps, self.result, [(x.shape, x.dtype) for x in self.tensors]))

    def fingerprint(self) -> str:
        """It reads the tensors, because an edit through `.data` or NumPy is not counted."""
        return digest(self.outline, *self.tensors)


def digest(text: str, *tensors: Tensor) -> str:
    total = hashlib.sha1(text.encode(), usedforsecurity=False)
    for x in tensors:
        total.update(repr((x.shape, x.dtype)).encode())
        if x.numel() and not x.is_meta:
            dense = unexpanded(x.detach()).contiguous()
            raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # one element may have any stride
            total.update((raw if raw.is_cpu else _checksums(raw).cpu()).numpy().data)
    return total.hexdigest()


def _checksums(raw: Tensor) -> Tensor:
    """A weighted sum of each 4,096 bytes, so that little must be copied to the host."""
    weights = _checksum_weights(raw.device)
    rows = (pad(part, (0, -len(part) % len(weights))).view(-1, len(weights)) for part in raw.split(2**24))
    return torch.cat([(each * weights).sum(1) for each in rows])


@cache
def _checksum_weights(device: torch.device) -> Tensor:
    return to_device(torch.randint(2**62, (4096,), generator=torch.Generator().manual_seed(0), device="cpu"), device)


def unexpanded(x: Tensor, axes: int | None = None) -> Tensor:
    """With size 1 along the axes, or the first few, on which it only repeats itself."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride()[:axes])]


def broadcasting(function: Callable[..., Tensor], arguments: Sequence[Tensor], axes: int) -> Tensor:
    """`function` at each point of the first `axes` axes. By `vmap`, because `ids[b][q]` means no broadcast."""
    for axis in reversed(range(axes)):
        in_dims = tuple(0 if x.shape[axis] > 1 else None for x in arguments)
        function = torch.vmap(function, in_dims) if 0 in in_dims else partial(_with_an_axis, function)
    varying = (x[tuple(slice(None) if size > 1 else 0 for size in x.shape[:axes])] for x in arguments)
    return unexpanded(function(*varying), axes)


def _with_an_axis(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    return function(*arguments)[None]


def lookup(table: Any, index: Any) -> Any:
    """`table[index]`, which would read a scalar index on the host. `vmap` forbids that."""
    entries = index if isinstance(index, tuple) else (index,)
    if not any(isinstance(x, Tensor) for x in entries) or any(x is None or x is ... for x in entries):
        return table[index]
    table = table[tuple(slice(None) if isinstance(x, Tensor) else x for x in entries)]
    return torch.ops.aten.index(table, [x if isinstance(x, Tensor) else None for x in entries if type(x) is not int])


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self._values: list[Any] = list(arguments)  # it keeps them alive, so that no id is used again
        self._references: dict[int, Value | Captured] = {id(x): Value(n) for n, x in enumerate(arguments)}

    def __enter__(self) -> "_Recorder":
        super().__enter__()
        return self

    def reference(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._references:
            self._references[id(x)] = Captured(len(self.tensors))
            self.tensors.append(x)
        return self._references[id(x)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if not any(isinstance(self._references.get(id(x)), Value) for x in _leaves([args, list(kwargs.values())])):
            return function(*args, **kwargs)
        if name in _READS_A_VALUE or name == "__setitem__":
            raise UnsupportedError(
                f"A mask_mod or score_mod calls {name} on a value that depends on its arguments, which FlexAttention "
                "does not allow either. Use `&`, `|` and `torch.where` in place of `and`, `or` and `if`."
            )
        is_method = getattr(Tensor, name, None) is function
        edits = is_method and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        name = _IN_PLACE.get(name, name[:-1]) if edits else name  # on a grid, the result may outgrow its target
        call = Step(name, None if is_method else function, args, kwargs, None)
        with torch.no_grad():
            result = call.run(_example, lookup)
        if any(isinstance(x, Tensor) for x in _leaves(result)):  # and not a shape or a dtype
            references = {key: _mapped(self.reference, x) for key, x in kwargs.items()}
            self._record(call._replace(args=_mapped(self.reference, args), kwargs=references), result)
        if edits:
            self._references[id(args[0])] = self._references[id(result)]
            self._values[-1] = result, args[0]
        return args[0] if edits else result

    def _record(self, step: Step, result: Any) -> None:
        value = Value(len(self._values))
        self.steps.append(step._replace(dtype=getattr(result, "dtype", None)))
        self._values.append(result)
        if isinstance(result, Tensor):
            self._references[id(result)] = value
            return
        for place, part in enumerate(result):  # as from `unbind`
            self._record(Step("__getitem__", None, (value, place), {}, None), part)


def _example(x: Any) -> Any:
    """Only a result's shape and dtype are recorded, so a tensor subclass need not communicate for it."""
    if isinstance(x, Tensor) and type(x) not in (Tensor, torch.nn.Parameter):
        return torch.ones((), dtype=x.dtype, device=x.device).expand(x.shape)
    return x


def _portable(x: Any) -> Any:
    return "device" if isinstance(x, torch.device) else x


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list):
        return [_mapped(function, each) for each in x]
    return tuple([_mapped(function, each) for each in x]) if isinstance(x, tuple) else function(x)


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list):
        for each in x:
            yield from _leaves(each)
    else:
        yield x

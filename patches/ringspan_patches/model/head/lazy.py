"""`LazyTensor`: an output that has a shape and a dtype, and gets its values when they are first read.

DDP, FSDP2, ZeRO and accelerate walk over a model's outputs, hook them, wrap them and cast them. None of that is a read.
The values come with an autograd graph of their own, and take over the hooks that those libraries have left.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan import remedies
from ringspan.errors import UnsupportedError
from ringspan_patches.model.registry import is_undeclared_hook

_NEEDS_NO_VALUES = {
    *("shape", "dtype", "device", "layout", "ndim", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"),
    *("size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "__hash__"),
    *("requires_grad", "grad_fn", "is_leaf", "_base", "_backward_hooks", "register_hook"),
}
_NEEDS_NO_GRADIENT = {"detach", "argmax", "data", "__repr__"}
_HANDS_ON = {"detach", "view_as", "clone"}  # what the wrappers' autograd functions do to an output


class LazyTensor(Tensor):
    """Every operation on it goes to its values, which are a plain tensor or a sharded one."""

    stands_for_a_sharded_tensor = True  # or may, so it must be read before a rule for those sees it
    _compute: Callable[[], Tensor]
    _result: Tensor | None
    _first_version: int

    @staticmethod
    def of(compute: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor, dtype: Any = None) -> "LazyTensor":
        """`compute` obeys the grad mode. `like` gives the device, the default dtype, and `requires_grad`."""
        anchor = torch.empty(0, device="cpu", requires_grad=like.requires_grad)
        return _Unread.apply(anchor, partial(LazyTensor, compute, shape, dtype or like.dtype, like.device))

    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: Any, device: Any) -> "LazyTensor":
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._compute, tensor._result = compute, None
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def read(self) -> Tensor:
        """A read without gradients builds no graph, so a later one with gradients computes the values again."""
        wants_gradient = self.requires_grad and torch.is_grad_enabled()
        if self._result is None or (wants_gradient and not self._result.requires_grad):
            self._refuse_if_edited()
            with torch.inference_mode(False), torch.set_grad_enabled(wants_gradient):
                values = self._compute().to(self.dtype)
                self._result = values if wants_gradient else values.detach()
            self._first_version = self._result._version
            if self._result.requires_grad:
                copy_hooks(self, self._result)
                if _is_a_users_function(self.grad_fn):  # the values' graph goes round its backward
                    self._result.register_hook(_refuse_gradient)
        return self._result

    def _refuse_if_edited(self) -> None:
        if self._result is not None and self._result._version != self._first_version:
            _refuse("were edited in place, and are now needed as they were before")

    def _derived(self, operation: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "LazyTensor":
        def compute() -> Tensor:
            self._refuse_if_edited()
            return operation(self.read())

        return LazyTensor.of(compute, self.shape, self, dtype)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if _watches_the_gradient(function, name, args, kwargs):
            _refuse("are not on the way to the model's loss, so its gradient does not pass through them")
        if name in _NEEDS_NO_VALUES and isinstance(x := args[0], LazyTensor):
            if name == "register_hook" and x._result is not None and x._result.requires_grad:
                x._result.register_hook(*args[1:])
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(x := args[0], LazyTensor) and x._result is None and not kwargs:
            if dtype := _cast_to(name, *args[1:]):
                return x if dtype == x.dtype else x._derived(_unchanged, dtype)
            if name in _HANDS_ON and _in_an_autograd_function() and all(each is x for each in args):
                return x._derived(torch.clone if name == "clone" else _unchanged, x.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and name not in _NEEDS_NO_GRADIENT):
            args, kwargs = tree_map_only(LazyTensor, LazyTensor.read, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = args[0]
        if operator is torch.ops.aten.detach.default and x._result is None:  # autograd's own, as in saving a tensor
            return LazyTensor(x.read, x.shape, x.dtype, x.device)
        with torch.no_grad():
            args, kwargs = tree_map_only(LazyTensor, LazyTensor.read, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def full_tensor(self) -> Tensor:
        """The values as a plain tensor, even if they are sharded."""
        values: Any = self.read()
        return values if type(values) is Tensor else values.full_tensor()


class _Unread(torch.autograd.Function):
    """It gives a lazy tensor a `grad_fn`, so that no gradient can get lost on the way to it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], LazyTensor]) -> LazyTensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        _refuse_gradient(grad)
        return None, None


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hook in list((source._backward_hooks or {}).values()):
        target.register_hook(hook)


def _name_of(function: Any) -> str:
    """For a property's getter, the property's."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _cast_to(name: str, *arguments: Any) -> torch.dtype | None:
    if name == "to" and len(arguments) == 1 and isinstance(dtype := arguments[0], torch.dtype):
        return dtype if dtype.is_floating_point else None
    return torch.float32 if name == "float" else None


def _unchanged(values: Tensor) -> Tensor:
    return values


def _in_an_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _is_a_users_function(node: Any) -> bool:
    return hasattr(node, "_forward_cls") and is_undeclared_hook(node._forward_cls.backward)


def _watches_the_gradient(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
        return any(isinstance(x, LazyTensor) for x in tree_leaves(inputs))
    return name == "retain_grad" or (name == "register_hook" and is_undeclared_hook(args[1]))


def _refuse_gradient(grad: Tensor | None) -> None:
    if grad is not None:
        _refuse("went straight into a torch.autograd.Function, whose gradient cannot reach the model")


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"With labels, the logits are computed only when they are read. These {what}. "
        f"{remedies.keyword('output_logits=True')}"
    )

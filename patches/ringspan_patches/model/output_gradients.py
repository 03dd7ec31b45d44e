"""The gradient of a returned hidden state, for hooks, `retain_grad()` and `torch.autograd.grad`.

The caller gets a copy, but the next layer goes on from the original. So whoever asks for the copy's gradient is given
the original's, which is the sum of both ways:

    layer 0 -> original -> layer 1 -> ... -> the model's loss
                   \\-> copy -> the caller's loss
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ringspan import remedies
from ringspan.comm.host_link import gather_on_host
from ringspan.errors import UnsupportedError
from ringspan.nn.gradient_hooks import Hook, is_bookkeeping, run_hooks
from ringspan.sharded import ShardedTensor, all_plain
from ringspan_patches.model.shard import Shard


def link_gradients(copy: Tensor, original: Tensor, shard: Shard | None = None, serves_hooks: bool = True) -> Tensor:
    """`copy` again. It has the full shape, and so has `original`, unless it is this rank's tokens of `shard`.

    Serving hooks takes a small collective in each backward, which a stock step with a router's loss must not pay.
    """
    if copy.requires_grad:
        holder = original.form.spread.ring if shard is None else shard  # type: ignore[attr-defined]
        _link(copy, original, _Watchers(holder, copy.shape, not isinstance(original, ShardedTensor), serves_hooks))
    return copy


def refuse_gradient_watchers(copy: Tensor) -> Tensor:
    """`copy` again, for one whose original is not kept."""
    if copy.requires_grad:
        _mark(copy, None, None)
    return copy


def _link(copy: Tensor, original: Tensor, watchers: "_Watchers") -> None:
    if watchers.serves_hooks:
        original.register_hook(watchers)
    with torch._C.DisableTorchFunctionSubclass():
        _mark(copy, get_gradient_edge(original), watchers)


def _mark(copy: Tensor, original: Any, watchers: "_Watchers | None") -> None:
    if watchers:
        watchers.copy = weakref.ref(copy)
    vars(copy).update(_original=original, _watchers=watchers)
    copy.__class__ = ShardedCopy if isinstance(copy, ShardedTensor) else GatheredCopy


def keep_links(module: nn.Module) -> None:
    """Around the module's present forward hooks, for ZeRO-3's, which hand on a new tensor for each output."""
    before: list[dict[str, tuple[Tensor, ...]]] = []

    def note(_: nn.Module, args: object, outputs: Any) -> None:
        named = outputs if isinstance(outputs, dict) else {}
        before[:] = [{name: tuple(named[name] or ()) for name in ("hidden_states", "router_logits") if name in named}]

    def restore(_: nn.Module, args: object, outputs: Any) -> None:
        for name, olds in before.pop().items():
            for old, new in zip(olds, outputs[name] or (), strict=True):
                if isinstance(old, _Copy):
                    _mark(new, old._original, old._watchers)
                elif new is not old and isinstance(olds[0], _Copy):
                    # The last hidden state was no copy, but the head does not go on from `new`.
                    _link(new, old, _Watchers(olds[0]._watchers.shard, old.shape, is_bare=False, serves_hooks=True))

    module.register_forward_hook(note, prepend=True)
    module.register_forward_hook(restore)


class _Watchers:
    """The original's hook, which serves those who watch the copy."""

    copy: "weakref.ref[Tensor]"

    def __init__(self, shard: Any, shape: torch.Size, is_bare: bool, serves_hooks: bool) -> None:
        """`shard` may be a `ShardGroup`, unless the original is bare."""
        self.shard, self._shape, self._is_bare, self.serves_hooks = shard, shape, is_bare, serves_hooks
        self.hooks: OrderedDict[int, Hook] = OrderedDict()
        self.retains_grad = self._has_retained = False

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        shard, ring = self.shard, self.shard.transport
        if grad is None or grad.is_meta:
            return None
        mine = torch.tensor([bool(self.hooks), self.retains_grad], dtype=torch.uint8, device="cpu")
        hooked, retaining = gather_on_host(mine, ring, shard.device, "for a hidden state's gradient").sum(0).tolist()
        if not (hooked or retaining):
            return None
        full = self.full(grad)
        if hooked:
            full = run_hooks(list(self.hooks.values()), full, hooked, ring)
        if self.retains_grad and (copy := self.copy()) is not None:
            earlier = copy.grad if self._has_retained else None  # torch warns if it is read before it is set
            copy.grad, self._has_retained = full.clone() if earlier is None else earlier + full, True
        if not (hooked and self._is_bare):
            return full if hooked else None
        return torch.cat([shard.take(full)[:, : shard.count] * ring.size, grad[:, shard.count :]], 1)

    def full(self, grad: Tensor) -> Tensor:
        """From the original's gradient to one process's."""
        if isinstance(self.shard, Shard) and self.shard.shares_tokens:
            raise UnsupportedError(
                "Sequences that share a prefix have one hidden state for it, so there is no gradient for each of them. "
                f"Set {remedies.option('share_prefixes', False)}."
            )
        if not self._is_bare:
            return all_plain(grad)
        local = grad.reshape(1, len(self.shard.slots), -1)
        return self.shard.restore(local).view(self._shape) / self.shard.transport.size


class _Copy(Tensor):
    _original: Any  # its place in the autograd graph
    _watchers: Any  # None if the original is not kept

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.register_hook and not is_bookkeeping(args[1]):
            handle = RemovableHandle(hooks := _watchers_of(args[0], for_hooks=True).hooks)
            hooks[handle.id] = args[1]
            return handle
        if function is Tensor.retain_grad:
            _watchers_of(args[0], for_hooks=True).retains_grad = True
            return None
        if function is torch.autograd.grad and any(isinstance(x, _Copy) for x in args[1]):
            return _grad_of_originals(partial(function, args[0]), args[1], **kwargs)
        return cls._as_usual(function, types, args, kwargs)

    @classmethod
    def _as_usual(cls, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _watchers_of(copy: _Copy, for_hooks: bool = False) -> _Watchers:
    if copy._watchers is None or (for_hooks and not copy._watchers.serves_hooks):
        raise UnsupportedError(
            "This output is a copy, and the gradient of the model's own loss does not pass through it. Take the "
            "tensor from a forward hook on the module that makes it, such as the router or the projector."
        )
    return copy._watchers


def _grad_of_originals(grad: Callable[..., Any], inputs: Any, materialize_grads: bool = False, **settings: Any) -> Any:
    watchers = [_watchers_of(x) if isinstance(x, _Copy) else None for x in inputs]
    grads = grad([x._original if isinstance(x, _Copy) else x for x in inputs], **settings)

    def of(x: Tensor, of_a_copy: _Watchers | None, found: Tensor | None) -> Tensor | None:
        if found is None:
            return torch.zeros_like(x) if materialize_grads else None
        return of_a_copy.full(found) if of_a_copy else found

    return tuple(map(of, inputs, watchers, grads))


class GatheredCopy(_Copy):
    """In all else it is a plain tensor, and so is whatever is computed from it."""

    @classmethod
    def _as_usual(cls, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not all(each in (GatheredCopy, Tensor) for each in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_().__reduce_ex__(protocol)


class ShardedCopy(_Copy, ShardedTensor):
    @classmethod
    def _as_usual(cls, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return ShardedTensor.__torch_function__(function, types, args, kwargs)

"""`ShardedTensor`: a tensor of the whole shape that has no memory but this rank's part.

An operation unwraps its operands, works on the parts and wraps the result. Wrapping and unwrapping are nodes of the
autograd graph, so hooks, `torch.autograd.grad` and custom functions see gradients of the whole shape, sharded too:

    logits --unwrap--> part --log_softmax--> part --wrap--> log-probabilities
"""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ringspan import remedies
from ringspan.errors import UnsupportedError
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.selector import Selector
from ringspan.nn.sharded.spread import NotLocal


class View(NamedTuple):
    parent: "ShardedTensor"
    selector: Selector
    has_gradient: bool = True

    def read(self) -> Tensor:
        return self.selector.read(unwrap(self.parent))


class _GatheredView:
    """A gathered copy that was handed out as a view. An edit of it, or of its base, would miss the other."""

    def __init__(self, whole: Tensor) -> None:
        self._memory, self._version = weakref.ref(whole.untyped_storage()), whole._version
        self._counter = whole.detach()
        self._counter.data = whole.new_empty(0)  # it goes on counting the edits, but lets the memory go

    @property
    def is_in_use(self) -> bool:
        return self._memory() is not None

    @property
    def was_edited(self) -> bool:
        return self._counter._version != self._version


class ShardedTensor(Tensor):
    """A tensor of the whole batch, of which each rank of a ring holds its own tokens. See docs/own-loss.md."""

    form: Form
    view_of: View | None
    _part: Tensor  # outside the autograd graph, and never written to
    _views: "WeakValueDictionary[int, ShardedTensor]"
    _gathered_views: list[_GatheredView]

    def __new__(cls, part: Tensor, form: Form, strides: Sequence[int] | None = None) -> "ShardedTensor":
        tensor: Any = Tensor._make_wrapper_subclass(cls, form.shape, strides, dtype=part.dtype, device=part.device)
        tensor.form, tensor._part, tensor.view_of = form, part.detach(), None
        tensor._views, tensor._gathered_views = WeakValueDictionary(), []
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def full_tensor(self) -> Tensor:
        """The whole tensor as a plain one, with no warning. It is differentiable, and all ranks must call it."""
        whole = self.form.unfolded(self.form.spread.gather(unwrap(self)))
        if self.is_contiguous():
            return whole.contiguous()
        return torch.empty_like(twin_of(self), device=whole.device).copy_(whole)  # with its axes in the same order

    def to_local(self) -> Tensor:
        """This rank's tokens, [local tokens, other axes...], without a gradient. One rank may ask alone."""
        return self._part.clone()

    @property
    def is_small(self) -> bool:
        ring = self.form.spread.ring
        return self.form.tokens <= ring.rows or self.form.numbers_per_token <= ring.few

    def assign(self, part: Tensor) -> None:
        """An edit in place. Parts are replaced and never written to, so it is handed on to the base and the views."""
        if any(view.is_in_use for view in self._root()._gathered_views):
            raise UnsupportedError(_gathered_view())
        if torch.is_grad_enabled() and self.is_leaf and self.requires_grad:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        self._replace(part, edited_through=None)

    def rebind(self, part: Tensor) -> None:
        """Other values, as from `.data = ...`. Its base and its views keep the old ones."""
        if self.view_of:
            del self.view_of.parent._views[id(self)]
        for view in self._views.values():
            view.view_of = None
        self._part, self.view_of, self._views = part.detach(), None, WeakValueDictionary()

    def note_gathered_view(self, whole: Tensor) -> None:
        if not whole.is_inference():  # those count no edits
            self._root()._gathered_views.append(_GatheredView(whole))

    def _replace(self, part: Tensor, edited_through: "ShardedTensor | None") -> None:
        _Replace.apply(self, part)
        for view in list(self._views.values()):
            if view is not edited_through and view.view_of:
                with _gradient_if(view.view_of.has_gradient):
                    view._replace(view.view_of.read(), edited_through=self)
        if self.view_of and self.view_of.parent is not edited_through:
            parent, selector, has_gradient = self.view_of
            with _gradient_if(has_gradient):
                parent._replace(selector.written(unwrap(parent), part), edited_through=self)

    def _root(self) -> "ShardedTensor":
        return self.view_of.parent._root() if self.view_of else self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from ringspan.nn.sharded.dispatch import call  # it imports this module

        if len(types) > 1 and any(hasattr(each, "stands_for_a_sharded_tensor") for each in types):
            return NotImplemented  # torch then asks that class
        return call(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from ringspan.nn.sharded.dispatch import call_below_autograd

        return call_below_autograd(operator, args, kwargs or {})


def _gathered_view() -> str:
    return (
        "A sharded output and a gathered view of it are two copies, so an edit in place of one would miss the other. "
        f"Call .clone() before the edit, or set {remedies.option('outputs', 'whole')}."
    )


def _gradient_if(enabled: bool) -> Any:
    return nullcontext() if enabled else torch.no_grad()


def twin_of(x: Tensor) -> Tensor:
    """A meta tensor with its shape and strides."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def wrap(part: Tensor, form: Form, strides: Sequence[int] | None = None) -> ShardedTensor:
    """`part` is [local tokens, features...]. `strides` are those that the plain tensor would have."""
    return _Wrap.apply(part.reshape(len(part), *form.feature_shape), form, strides)


def wrap_view(view: View, form: Form, strides: Sequence[int]) -> ShardedTensor:
    with _gradient_if(view.has_gradient):
        tensor = wrap(view.read(), form, strides)
    tensor.view_of, view.parent._views[id(tensor)] = view, tensor
    return tensor


def unwrap(tensor: ShardedTensor) -> Tensor:
    if any(view.was_edited for view in tensor._root()._gathered_views):
        raise UnsupportedError(_gathered_view())
    return _Unwrap.apply(tensor)


def part_of(x: Tensor, form: Form) -> Tensor:
    """This rank's part, under `form`, of a sharded or plain tensor that broadcasts along the token axes."""
    if isinstance(x, ShardedTensor):
        own = x.form.with_ndim(len(form.shape))
        same_tokens = (own.token_axes, own.token_shape) == (form.token_axes, form.token_shape)
        if same_tokens and own.spread.ring.is_same(form.spread.ring):
            part = unwrap(x)
            return own.spread.move(
                part if x.ndim == len(form.shape) else part.reshape(len(part), *own.feature_shape), form.spread
            )
        if not x.is_small:
            raise NotLocal
        x = x.full_tensor()
    sizes = (1,) * (len(form.shape) - x.ndim) + x.shape
    if x.ndim > len(form.shape) or any(sizes[axis] not in (1, form.shape[axis]) for axis in form.token_axes):
        raise NotLocal
    return form.cut(x)


def all_plain(values: Any) -> Any:
    """The same nest of values, with each sharded tensor gathered."""
    return tree_map_only(ShardedTensor, ShardedTensor.full_tensor, values)


def part_of_any(x: Tensor, form: Form) -> Tensor:
    """`part_of`, by way of a gather if `x` has other axes for its tokens."""
    try:
        return part_of(x, form)
    except NotLocal:
        return form.cut(all_plain(x))


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, form: Form, strides: Sequence[int] | None) -> ShardedTensor:
        ctx.form = form
        ctx.set_materialize_grads(False)  # zeros would have the whole shape
        return ShardedTensor(part, form, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else part_of_any(grad, ctx.form), None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.form = tensor.form
        return tensor._part.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return wrap(grad, ctx.form)


class _Replace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, part: Tensor) -> ShardedTensor:
        ctx.form, tensor._part = tensor.form, part.detach()
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, part_of_any(grad, ctx.form)

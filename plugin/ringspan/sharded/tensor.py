"""`ShardedTensor`: a tensor of the whole shape that has no memory but this rank's part.

An operation unwraps its operands, works on the parts and wraps the result. Wrapping and unwrapping are nodes of the
autograd graph, so hooks, `torch.autograd.grad` and custom functions see gradients of the whole shape, sharded too:

    logits --unwrap--> part --log_softmax--> part --wrap--> log-probabilities
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ringspan.errors import UnsupportedError
from ringspan.nn.fsdp_weights import ShardedWeight
from ringspan.sharded.form import Form
from ringspan.sharded.selector import Selector
from ringspan.sharded.spread import NotLocal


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
    """A tensor with the full shape, of which each rank of a ring stores its tokens. See docs/custom-code.md."""

    form: Form
    view_of: View | None = None
    _part: Tensor  # outside the autograd graph, and never written to
    _views: "WeakValueDictionary[int, ShardedTensor] | None" = None
    _gathered_views: tuple[_GatheredView, ...] = ()

    def __new__(cls, part: Tensor, form: Form, strides: Sequence[int] | None = None) -> "ShardedTensor":
        dtype, device = part.dtype, part.device
        tensor: Any = Tensor._make_wrapper_subclass(cls, form.shape, strides, dtype=dtype, device=device)
        tensor.form, tensor._part = form, part.detach()
        tensor._shape, tensor._ndim = torch.Size(form.shape), len(form.shape)
        tensor._dtype, tensor._device = dtype, device
        return tensor

    if not TYPE_CHECKING:  # Every rule reads these, and the way through `__torch_function__` takes 30 times as long.
        shape, ndim, dtype, device = (property(attrgetter(name)) for name in ("_shape", "_ndim", "_dtype", "_device"))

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
        if any(view.is_in_use for view in self.root()._gathered_views):
            raise UnsupportedError(_GATHERED_VIEW)
        self._refuse_if_a_leaf()
        self._replace(part, edited_through=None)

    def rearrange(self, make_view: Callable[["ShardedTensor"], "ShardedTensor"]) -> None:
        """Become a view of what it was, as by `unsqueeze_`. A stand-in takes its place among its base and its views."""
        self._refuse_if_a_leaf()
        old = wrap(unwrap(self), self.form, self.stride())
        if (new := make_view(old)) is old:
            return
        old._gathered_views = self._gathered_views
        old._become_view(self.view_of)
        for view in self._live_views():
            view._become_view(view.view_of and view.view_of._replace(parent=old))
        self._become_view(new.view_of)
        with torch._C.DisableTorchFunctionSubclass():
            self.data = new
        self.form, self._shape, self._ndim = new.form, new.shape, new.ndim
        _Replace.apply(self, unwrap(new))

    def rebind(self, part: Tensor) -> None:
        """Other values, as from `.data = ...`. Its base and its views keep the old ones."""
        for each in self, *self._live_views():
            each._become_view(None)
        self._part = part.detach()

    def note_gathered_view(self, whole: Tensor) -> None:
        if not whole.is_inference():  # those count no edits
            root = self.root()
            kept = (view for view in root._gathered_views if view.is_in_use or view.was_edited)
            root._gathered_views = (*kept, _GatheredView(whole))

    def _replace(self, part: Tensor, edited_through: "ShardedTensor | None") -> None:
        _Replace.apply(self, part)
        for view in self._live_views():
            if view is not edited_through and view.view_of:
                with _gradient_if(view.view_of.has_gradient):
                    view._replace(view.view_of.read(), edited_through=self)
        if self.view_of and self.view_of.parent is not edited_through:
            parent, selector, has_gradient = self.view_of
            if not has_gradient:
                parent._spoil_saved_copies()
            with _gradient_if(has_gradient):
                parent._replace(selector.written(unwrap(parent), part), edited_through=self)

    def _spoil_saved_copies(self) -> None:
        """Through `.data`, a plain edit changes what the backward has saved. Here that backward raises."""
        torch.autograd.graph.increment_version(self._part)
        if self.requires_grad and torch._C._autograd._top_saved_tensors_default_hooks(True):  # they check no versions
            raise UnsupportedError(
                "Under activation checkpointing, a sharded tensor cannot be edited in place through `.data` or "
                "`.detach()`. Write `x + (edited - x).detach()` instead."
            )

    def _refuse_if_a_leaf(self) -> None:
        if torch.is_grad_enabled() and self.is_leaf and self.requires_grad:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")

    def _become_view(self, view: View | None) -> None:
        if self.view_of and self.view_of.parent._views:
            del self.view_of.parent._views[id(self)]
        self.view_of = view
        if view:
            if view.parent._views is None:
                view.parent._views = WeakValueDictionary()
            view.parent._views[id(self)] = self

    def _live_views(self) -> list["ShardedTensor"]:
        return list(self._views.values()) if self._views else []

    def root(self) -> "ShardedTensor":
        """The tensor of which it is a view, or itself."""
        return self.view_of.parent.root() if self.view_of else self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(
            each is ShardedWeight or hasattr(each, "stands_for_a_sharded_tensor") for each in types
        ):
            return NotImplemented  # torch then asks that class
        return _dispatch().call(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch().call_below_autograd(operator, args, kwargs or {})


@cache
def _dispatch() -> Any:
    from ringspan.sharded import dispatch  # it imports this module

    return dispatch


_GATHERED_VIEW = (
    "A sharded tensor and a gathered view of it are two copies, so an edit in place of one would miss the other. "
    "Call .clone() before the edit."
)


def _gradient_if(enabled: bool) -> Any:
    return nullcontext() if enabled else torch.no_grad()


def strides_of(x: Tensor) -> tuple[int, ...]:
    with torch._C.DisableTorchFunctionSubclass():
        return x.stride()


def twin_of(x: Tensor) -> Tensor:
    """A meta tensor with the shape and strides of x."""
    return torch.empty_strided(x.shape, strides_of(x), dtype=x.dtype, device="meta")


def wrap(part: Tensor, form: Form, strides: Sequence[int] | None = None) -> ShardedTensor:
    """A sharded tensor from `part` [local tokens, features...]. `strides` are those of the full tensor."""
    if part.shape[1:] != form.feature_shape:
        part = part.reshape(len(part), *form.feature_shape)
    if part.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(part, form, strides)
    return ShardedTensor(part, form, strides)


def wrap_view(view: View, form: Form, strides: Sequence[int]) -> ShardedTensor:
    with _gradient_if(view.has_gradient):
        tensor = wrap(view.read(), form, strides)
    tensor._become_view(view)
    return tensor


def unwrap(tensor: ShardedTensor) -> Tensor:
    for view in tensor.root()._gathered_views:
        if view.was_edited:
            raise UnsupportedError(_GATHERED_VIEW)
    with torch._C.DisableTorchFunctionSubclass():
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return _Unwrap.apply(tensor) if needs_gradient else tensor._part.detach()


def part_of(x: Tensor, form: Form) -> Tensor:
    """This rank's part, under `form`, of a sharded or plain tensor that broadcasts along the token axes."""
    if isinstance(x, ShardedTensor) and x.form is form:
        return unwrap(x)
    sizes = (1,) * (len(form.shape) - x.ndim) + x.shape
    if x.ndim > len(form.shape) or any(sizes[axis] not in (1, form.shape[axis]) for axis in form.token_axes):
        raise NotLocal
    if not isinstance(x, ShardedTensor):
        return form.cut(x)
    own = x.form.with_ndim(len(form.shape))
    on_one_ring = own.spread is form.spread or own.spread.ring.is_same(form.spread.ring)
    if on_one_ring and (own.token_axes, own.token_shape) == (form.token_axes, form.token_shape):
        part = unwrap(x)
        return own.spread.move(part if own is x.form else part.reshape(len(part), *own.feature_shape), form.spread)
    if own.is_cheap_to_gather:
        return form.cut(x.full_tensor())
    if not on_one_ring or own.token_axes != tuple(axis for axis in form.token_axes if sizes[axis] != 1):
        raise NotLocal
    # It is broadcast along some token axes, as one sequence's states are when they are added to all sequences.
    sources = own.numbered().expand_as(form.numbered()).flatten()
    part = own.spread.fetch(unwrap(x), sources, form.spread)
    return part.reshape(len(part), *(sizes[axis] for axis in form.feature_axes))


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
        ctx.set_materialize_grads(False)
        return tensor._part.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else wrap(grad, ctx.form)


class _Replace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, part: Tensor) -> ShardedTensor:
        ctx.form, tensor._part = tensor.form, part.detach()
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, part_of_any(grad, ctx.form)

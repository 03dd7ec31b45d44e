"""`ShardedTensor`: a tensor of the whole shape that has no memory but this rank's part.

An operation unwraps its operands, works on the parts and wraps the result. Wrapping and unwrapping are nodes of the
autograd graph, so hooks, `torch.autograd.grad` and custom functions see gradients of the whole shape, sharded too:

    logits --unwrap--> part --log_softmax--> part --wrap--> log-probabilities
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ringspan.errors import UnsupportedError
from ringspan.nn.sharded.form import Form
from ringspan.schedule.ranges import Selection, to_device

ALL_TOKENS = slice(None)


class NotLocal(Exception):
    """An operation cannot run on the ranks' parts, so its operands must be gathered."""


class View(NamedTuple):
    """How a tensor's part comes from its parent's."""

    parent: "ShardedTensor"
    tokens: Selection
    arrange: Callable[[Tensor], Tensor]  # of the features, as a true view
    has_gradient: bool = True

    def read(self) -> Tensor:
        part = unwrap(self.parent)
        return self.arrange(part if self.tokens is ALL_TOKENS else part[self._index(part)])

    def written(self, values: Tensor) -> Tensor:
        """The parent's part, with `values` in the view's place."""
        part = unwrap(self.parent).clone(memory_format=torch.contiguous_format)
        selected = part[self._index(part)]
        self.arrange(selected).copy_(values)
        if isinstance(self.tokens, Tensor):  # indexing made a copy
            part[self._index(part)] = selected
        return part

    def _index(self, part: Tensor) -> Selection:
        return self.tokens if isinstance(self.tokens, slice) else to_device(self.tokens, part.device)


class ShardedTensor(Tensor):
    """A tensor of the whole batch, of which each rank of a ring holds its own tokens. See docs/own-loss.md."""

    form: Form
    view_of: View | None
    _part: Tensor  # outside the autograd graph, and never written to
    _views: "WeakValueDictionary[int, ShardedTensor]"
    _plain_views: list[tuple[Tensor, int]]  # gathered copies that passed for views, and their versions then

    def __new__(cls, part: Tensor, form: Form, strides: Sequence[int] | None = None) -> "ShardedTensor":
        tensor: Any = Tensor._make_wrapper_subclass(cls, form.shape, strides, dtype=part.dtype, device=part.device)
        tensor.form, tensor._part, tensor.view_of = form, part.detach(), None
        tensor._views, tensor._plain_views = WeakValueDictionary(), []
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def full_tensor(self) -> Tensor:
        """The whole tensor as a plain one, with no warning. It is differentiable, and all ranks must call it."""
        return self.form.unfolded(self.form.spread.gather(unwrap(self))).contiguous()

    @property
    def is_small(self) -> bool:
        ring = self.form.spread.ring
        return self.form.tokens <= ring.rows or self.form.features <= ring.few

    def assign(self, part: Tensor) -> None:
        """An edit in place. Parts are replaced and never written to, so it is handed on to the base and the views."""
        if self._root()._plain_views:
            raise UnsupportedError(_GATHERED_VIEW)
        if torch.is_grad_enabled() and self.is_leaf and self.requires_grad:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        self._replace(part, edited_through=None)

    def note_plain_view(self, whole: Tensor) -> None:
        if not whole.is_inference():  # those have no version
            self._root()._plain_views.append((whole, whole._version))

    def _replace(self, part: Tensor, edited_through: "ShardedTensor | None") -> None:
        _Replace.apply(self, part)
        for view in list(self._views.values()):
            if view is not edited_through and view.view_of:
                with _gradient_if(view.view_of.has_gradient):
                    view._replace(view.view_of.read(), edited_through=self)
        if self.view_of and self.view_of.parent is not edited_through:
            with _gradient_if(self.view_of.has_gradient):
                self.view_of.parent._replace(self.view_of.written(part), edited_through=self)

    def _root(self) -> "ShardedTensor":
        return self.view_of.parent._root() if self.view_of else self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from ringspan.nn.sharded.dispatch import call  # it imports this module

        return call(function, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from ringspan.nn.sharded.dispatch import call_below_autograd

        return call_below_autograd(operator, args, kwargs or {})


_GATHERED_VIEW = (
    "A sharded output and a gathered view of it are two copies, so an edit in place of one would miss the other. "
    'Call .clone() before the edit, or set outputs="whole".'
)


def _gradient_if(enabled: bool) -> Any:
    return nullcontext() if enabled else torch.no_grad()


def wrap(part: Tensor, form: Form, strides: Sequence[int] | None = None) -> ShardedTensor:
    """`part` is [local tokens, features...]. `strides` are those that the plain tensor would have."""
    return _Wrap.apply(part.reshape(len(part), *form.feature_shape), form, strides)


def wrap_view(view: View, form: Form, strides: Sequence[int]) -> ShardedTensor:
    with _gradient_if(view.has_gradient):
        tensor = wrap(view.read(), form, strides)
    tensor.view_of, view.parent._views[id(tensor)] = view, tensor
    return tensor


def unwrap(tensor: ShardedTensor) -> Tensor:
    if any(whole._version != version for whole, version in tensor._root()._plain_views):
        raise UnsupportedError(_GATHERED_VIEW)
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


def _part_of_gradient(grad: Tensor, form: Form) -> Tensor:
    try:
        return part_of(grad, form)
    except NotLocal:  # a custom function has returned it with other axes for tokens
        return form.cut(all_plain(grad))


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, form: Form, strides: Sequence[int] | None) -> ShardedTensor:
        ctx.form = form
        ctx.set_materialize_grads(False)  # zeros would have the whole shape
        return ShardedTensor(part, form, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else _part_of_gradient(grad, ctx.form), None, None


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
        return None, _part_of_gradient(grad, ctx.form)

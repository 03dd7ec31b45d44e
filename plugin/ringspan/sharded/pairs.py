"""Masks and biases, [batch, heads, queries, keys], that are given by a function and built only if someone reads them.

Attention takes the function itself, and elementwise operations compose functions. Anything else reads the values, of
which a rank then builds the rows of its own queries.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ringspan.errors import UnsupportedError
from ringspan.sharded import attention
from ringspan.sharded.dispatch import ABOUT_THE_TENSOR, edits_in_place, name_of
from ringspan.sharded.form import Form
from ringspan.sharded.indexing import indices_along
from ringspan.sharded.operands import map_tensors, tensors_in
from ringspan.sharded.tensor import ShardedTensor, all_plain, wrap

# Of broadcastable indices of the sequence, the head, the query and the key, as a FlexAttention `mask_mod` is.
PairFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_ELEMENTWISE = set(
    """
    add sub mul neg where masked_fill logical_and logical_or logical_not eq ne __eq__ __ne__ to float bool
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __and__ __or__ __invert__ add_ __iadd__ masked_fill_
    """.split()  # noqa: SIM905
)


class PairTensor(ShardedTensor):
    """Sharded along the queries.

    With `has_gradient`, the function reads trainable tensors, which have been through `ShardGroup.use`. Autograd cannot
    see that, so such a tensor must not be passed to a checkpoint or a custom function: pass its `built()`.
    """

    function: PairFunction
    has_gradient: bool
    is_unchanged: bool  # by any edit in place, so that the function still gives its values
    _built: Tensor | None

    @classmethod
    def of(cls, function: PairFunction, form: Form, dtype: torch.dtype, has_gradient: bool = False) -> Self:
        pairs: Any = cls(torch.empty(0, dtype=dtype, device=form.spread.ring.device), form)
        pairs.function, pairs.has_gradient, pairs._built, pairs.is_unchanged = function, has_gradient, None, True
        return pairs

    def built(self, beside: Form | None = None) -> ShardedTensor:
        """An ordinary sharded tensor with these values. `beside` is the form of scores that it will be broadcast to."""
        if beside is not None:
            shape = tuple(beside.shape[a] if a in beside.token_axes else size for a, size in enumerate(self.shape))
            form = Form(shape, beside.token_axes, beside.spread)
            return PairTensor.of(_Reader(self), form, self.dtype, self.has_gradient).built()
        if self.has_gradient:  # a lookup would keep an index for each pair until the backward
            return wrap(checkpoint(self._build, use_reentrant=False, preserve_rng_state=False), self.form)
        return wrap(self._build(), self.form)

    def _build(self) -> Tensor:
        form, ones = self.form, [1] * len(self.form.feature_axes)
        indices = {
            axis: at.view(-1, *ones) for axis, at in zip(form.token_axes, form.coordinates(self.device), strict=True)
        }
        for place, axis in enumerate(form.feature_axes):
            indices[axis] = torch.arange(form.shape[axis], device=self.device).view(
                1, *ones[:place], -1, *ones[place + 1 :]
            )
        return self.function(*(indices[axis] for axis in range(4))).expand(form.spread.count, *form.feature_shape)

    @property
    def _part(self) -> Tensor:
        if self._built is None:
            self._built = self._build().detach()
        return self._built

    @_part.setter
    def _part(self, edited: Tensor) -> None:
        self._built, self.is_unchanged = edited, False

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in ABOUT_THE_TENSOR:
            return super().__torch_function__(function, types, args, kwargs)
        if args and isinstance(args[0], PairTensor) and _changes_nothing(name, args, kwargs):
            return args[0]
        if (result := cls._from_functions(name, function, args, kwargs)) is not None:
            return result
        if args and getattr(args[0], "has_gradient", False) and edits_in_place(name, kwargs):
            raise UnsupportedError("A position bias that is computed on demand cannot be edited in place.")
        args, kwargs = map_tensors(lambda x: x.built() if x.has_gradient else x, (args, kwargs), PairTensor)
        return ShardedTensor.__torch_function__(function, types, args, kwargs)

    @classmethod
    def _from_functions(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result, if no values need to be built for it."""
        if not all(x.is_unchanged for x in tensors_in(args, kwargs) if isinstance(x, PairTensor)):
            return None
        if function is F.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if name == "detach" and not args[0].has_gradient:
            return PairTensor.of(args[0].function, args[0].form, args[0].dtype)
        if name not in _ELEMENTWISE or "out" in kwargs:
            return None
        if scores := next((x.form for x in tensors_in(args, kwargs) if type(x) is ShardedTensor), None):
            return _on_scores(scores, function, args, kwargs, edits_in_place(name, kwargs))
        return None if edits_in_place(name, kwargs) else _compose(function, args, kwargs)


def _changes_nothing(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    x = args[0]
    if name != "__getitem__":
        return name == "contiguous" and not kwargs
    index = args[1] if isinstance(args[1], tuple) else (args[1],)  # as in `mask[:, :, :, :keys]`
    if index and index[0] is ...:
        index = (slice(None),) * (x.ndim - len(index) + 1) + index[1:]
    pairs = zip(index, x.shape, strict=False)
    return len(index) <= x.ndim and all(type(each) is slice and each.indices(n) == (0, n, 1) for each, n in pairs)


def _on_scores(scores: Form, function: Any, args: Any, kwargs: dict[str, Any], edits: bool) -> Tensor | None:
    """Each rank builds the values for its own scores, which may be sharded along the keys."""
    pairs = [x for x in tensors_in(args, kwargs) if isinstance(x, PairTensor)]
    fits = len(scores.shape) == 4 and all(torch.broadcast_shapes(x.shape, scores.shape) == scores.shape for x in pairs)
    if not fits or scores.spread.pieces > 1 or (edits and isinstance(args[0], PairTensor)):
        return None
    args, kwargs = map_tensors(lambda x: x.built(scores), (args, kwargs), PairTensor)
    return function(*args, **kwargs)


def _compose(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Its other operands must be small, plain and constant."""
    operands = tensors_in(args, kwargs)
    pairs = [x for x in operands if isinstance(x, PairTensor)]
    for x in (x for x in operands if not isinstance(x, PairTensor)):
        if type(x) is not Tensor or x.requires_grad or x.ndim > 4 or (x.ndim > 1 and 1 not in x.shape[-2:]):
            return None
    lead, shape = max(pairs, key=lambda x: x.form.tokens), torch.broadcast_shapes(*(x.shape for x in operands))
    if (shape[0], shape[2]) != (lead.shape[0], lead.shape[2]):
        return None
    # One number from each operand tells the result's dtype, and raises the plain call's errors.
    sample = function(*map_tensors(_one_number, args), **map_tensors(_one_number, kwargs))
    if sample.device != lead.device:
        return None
    if function is Tensor.to and sample.dtype == args[0].dtype and not kwargs.get("copy"):
        return args[0]
    readers = map_tensors(_Reader, (args, kwargs))

    def composed(*indices: Tensor) -> Tensor:
        values, options = map_tensors(lambda reader: reader(*indices), readers, _Reader)
        return function(*values, **options)

    form = Form(tuple(shape), lead.form.token_axes, lead.form.spread)
    return PairTensor.of(composed, form, sample.dtype, any(x.has_gradient for x in pairs))


def _one_number(x: Tensor) -> Tensor:
    return torch.zeros((1,) * x.ndim, dtype=x.dtype, device=x.device)


class _Reader:
    """An operand as a function of the indices of a result, along whose axes it may be broadcast."""

    def __init__(self, x: Tensor) -> None:
        self._sizes = (1,) * (4 - x.ndim) + x.shape
        self._values: Any = (
            x.function if isinstance(x, PairTensor) else x.reshape(self._sizes if x.ndim else ()).clone()
        )

    def __call__(self, *indices: Tensor) -> Tensor:
        places = [
            at.new_zeros([1] * at.ndim) if size == 1 else at for size, at in zip(self._sizes, indices, strict=True)
        ]
        if callable(self._values):
            return self._values(*places)
        return self._values[tuple(places)] if self._values.ndim else self._values


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    operands = query, key, value
    if not isinstance(attn_mask, PairTensor) or is_causal or any(x.ndim != 4 for x in operands):
        return None
    if not any(isinstance(x, ShardedTensor) for x in operands):
        mask = all_plain(attn_mask.built())
        return F.scaled_dot_product_attention(*operands, mask, dropout_p, scale=scale, enable_gqa=enable_gqa)
    scores = *query.shape[:3], key.shape[2]
    heads_fit = key.shape[:3] == value.shape[:3] and (enable_gqa or key.shape[1] == query.shape[1])
    if not heads_fit or len(key) != len(query) or torch.broadcast_shapes(attn_mask.shape, scores) != scores:
        return None
    read, scale = _Reader(attn_mask), query.shape[-1] ** -0.5 if scale is None else scale
    if not attn_mask.has_gradient and (by_key := _same_for_all_queries(read, scores, query.device)) is not None:
        return F.scaled_dot_product_attention(*operands, by_key, dropout_p, scale=scale, enable_gqa=enable_gqa)
    if attn_mask.dtype == torch.bool:
        return attention.attend(*operands, mask=read, scale=scale, dropout=dropout_p)
    return attention.attend(*operands, score_mod=lambda score, *at: score + read(*at), scale=scale, dropout=dropout_p)


def _same_for_all_queries(read: PairFunction, scores: tuple[int, ...], device: torch.device) -> Tensor | None:
    """[batch or 1, heads or 1, 1, keys] for a function that ignores the query, as a padding mask does."""
    sizes = *scores[:2], min(2, scores[2]), scores[3]
    values = read(*(indices_along(axis, sizes, device) for axis in range(4)))
    values = values[(None,) * (4 - values.ndim)]
    return values.expand(-1, -1, 1, scores[3]) if values.shape[2] == 1 else None

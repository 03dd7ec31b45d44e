"""How one sharded tensor's part is read from another's, and how an edit is written back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import Selection, to_device

ALL_TOKENS = slice(None)


class Selector(NamedTuple):
    """Three steps: pick the tokens, index their features, and arrange those."""

    arrange: Callable[[Tensor], Tensor]  # it must give a true view, unless the selector is read-only
    tokens: Selection = ALL_TOKENS
    features: tuple[Any, ...] = ()
    # Where each picked token has a place of its own along some feature axes: those axes of the part, and the places.
    paired: tuple[int, ...] = ()
    places: tuple[Tensor, ...] = ()
    is_read_only: bool = False

    def read(self, part: Tensor) -> Tensor:
        if self.tokens is not ALL_TOKENS or self.paired:
            index = self._index(part)
            part = part[index] if isinstance(index[0], slice) else _Pick.apply(self._paired_first(part), index)
        return self.arrange(part[:, *self.features] if self.features else part)

    def written(self, part: Tensor, values: Tensor) -> Tensor:
        """A copy of `part`, with `values` in the selected places."""
        if self.is_read_only:
            raise UnsupportedError(
                "Windows along the tokens of a sharded tensor cannot be edited in place. Call .clone() before the edit."
            )
        part, index = part.clone(memory_format=torch.contiguous_format), self._index(part)
        picked = self._paired_first(part)[index]
        selected = picked[:, *self.features]
        self.arrange(selected).copy_(values)
        # Indexing by tensors has made copies.
        if any(isinstance(each, Tensor) for each in self.features):
            picked[:, *self.features] = selected
        if isinstance(index[0], Tensor):
            self._paired_first(part)[index] = picked
        return part

    def added(self, part: Tensor, values: Tensor) -> Tensor:
        """A copy of `part`, with `values` added. A token may be picked many times, but no tensor may index features."""
        part, index = part.clone(memory_format=torch.contiguous_format), self._index(part)
        target = self._paired_first(part)
        terms = torch.zeros_like(target[index])
        self.arrange(terms[:, *self.features]).copy_(values)
        if isinstance(index[0], slice):
            target[index].add_(terms)
        else:
            target.index_put_(index, terms, accumulate=True)
        return part

    def _paired_first(self, part: Tensor) -> Tensor:
        return part.movedim(self.paired, tuple(range(1, 1 + len(self.paired))))

    def _index(self, part: Tensor) -> tuple[Any, ...]:
        if isinstance(self.tokens, slice) and not self.paired:
            return (self.tokens,)
        tokens = torch.arange(len(part), device="cpu")[self.tokens]
        return tuple(to_device(each, part.device) for each in (tokens, *self.places))


class _Pick(torch.autograd.Function):
    """Indexing that, like the view which it stands for, saves no tensor. So it takes any number of backwards."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, index: tuple[Tensor, ...]) -> Tensor:
        ctx.shape, ctx.index = part.shape, index
        return part[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        zeros = grad.new_zeros(ctx.shape)
        if len(ctx.index) == 1:
            return zeros.index_add_(0, ctx.index[0], grad), None
        return zeros.index_put_(ctx.index, grad, accumulate=True), None

"""Which axes of a sharded tensor are tokens, and what a rank's part of it looks like.

All other axes are *features*. A rank's part has its tokens along one axis in front, and then the features in order:

    whole shape            token axes    a rank's part
    [rows, length, V]      0, 1          [local tokens, V]
    [rows, V, length]      0, 2          [local tokens, V]
    [1, length, V]         1             [local tokens, 1, V]      an axis of size 1 always counts as a feature
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from ringspan.sharded.spread import Spread

FEW_NUMBERS = 16  # for each token: such a tensor is cheap to gather, and not worth a warning
_HOST = torch.device("cpu")


class Form:
    """An immutable shape with its sharding. Tokens are numbered along the rising `token_axes`, the last fastest."""

    def __init__(self, shape: tuple[int, ...], token_axes: tuple[int, ...], spread: Spread) -> None:
        self.shape, self.token_axes, self.spread = shape, token_axes, spread
        self.feature_axes, self.token_shape, self.feature_shape = _split(shape, token_axes)
        self.tokens, self.features = math.prod(self.token_shape), math.prod(self.feature_shape)

    @classmethod
    def of(cls, shape: Sequence[int], token_axes: Iterable[int], spread: Spread) -> Self:
        return cls(tuple(shape), tuple([axis for axis in token_axes if shape[axis] != 1]), spread)

    @property
    def numbers_per_token(self) -> int:
        return self.features * self.spread.pieces

    @property
    def is_cheap_to_gather(self) -> bool:
        return self.tokens <= self.spread.ring.rows or self.numbers_per_token <= FEW_NUMBERS

    def local_axis(self, axis: int) -> int:
        """Where a feature axis is in a rank's part."""
        return 1 + self.feature_axes.index(axis)

    def with_ndim(self, ndim: int) -> "Form":
        """With axes of size 1 in front, as broadcasting adds them."""
        if not (added := ndim - len(self.shape)):
            return self
        return Form((1,) * added + self.shape, tuple(axis + added for axis in self.token_axes), self.spread)

    def with_features(self, feature_shape: Sequence[int]) -> "Form":
        """The same tokens, with feature axes of other sizes."""
        if feature_shape == self.feature_shape:
            return self
        sizes = dict(zip(self.feature_axes, feature_shape, strict=True))
        return Form(tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape)), self.token_axes, self.spread)

    def without(self, feature_axes: Sequence[int]) -> "Form":
        kept = [axis for axis in range(len(self.shape)) if axis not in feature_axes]
        return Form(tuple(self.shape[axis] for axis in kept), tuple(map(kept.index, self.token_axes)), self.spread)

    def numbered(self) -> Tensor:
        """Each token's number, in the whole shape but with every feature axis of size 1."""
        shape = [size if axis in self.token_axes else 1 for axis, size in enumerate(self.shape)]
        return torch.arange(len(self.spread.owners), device="cpu").view(shape)

    def reduced(self, axes: Sequence[int]) -> tuple["Form", Tensor]:
        """With these axes of size 1, and for each token the number of the token that it is then part of."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        kept = tuple(slice(1) if axis in axes else slice(None) for axis in self.token_axes)
        owners = self.spread.owners.view(self.token_shape)[kept]  # that of each group's first token
        groups = torch.arange(owners.numel(), device="cpu").view(owners.shape).expand(self.token_shape).flatten()
        return Form.of(shape, self.token_axes, self.spread.with_owners(owners.flatten())), groups

    def coordinates(self, device: torch.device = _HOST) -> list[Tensor]:
        """For each token axis, [local tokens]: where along it this rank's tokens are."""
        return self.spread.coordinates(self.token_shape, device)

    def unfolded(self, by_token: Tensor) -> Tensor:
        """From [tokens, features...] to the whole shape."""
        in_front = by_token.view(self.token_shape + self.feature_shape)
        return in_front.movedim(tuple(range(len(self.token_axes))), self.token_axes)

    def cut(self, plain: Tensor) -> Tensor:
        """[local tokens, features...] of a plain tensor that broadcasts along the token axes."""
        if type(plain.grad_fn).__name__ == "ExpandBackward0":
            return self._cut_expanded(plain)
        plain, shape = self.spread.ring.use(plain), (1,) * (len(self.shape) - plain.ndim) + plain.shape
        feature_axes, sizes, features = _split(shape, self.token_axes)
        if math.prod(sizes) == 1:
            return plain.reshape(features).expand(self.spread.count, *features)
        plain = plain.view(shape).permute(self.token_axes + feature_axes)
        if self.spread.pieces > 1:
            return self.spread.keep_mine(plain.expand(*self.token_shape, *features).reshape(self.tokens, *features))
        places = zip(sizes, self.coordinates(plain.device), strict=True)
        return plain[tuple(0 if size == 1 else at for size, at in places)]

    def _cut_expanded(self, plain: Tensor) -> Tensor:
        """`cut` for an expanded tensor, such as a bias, whose gradient must not take the full shape's memory."""
        sizes = (1,) * (len(self.shape) - plain.ndim) + plain.shape
        return self.cut(_Unexpand.apply(plain)).expand(-1, *(sizes[axis] for axis in self.feature_axes))


@lru_cache(maxsize=4096)
def _split(shape: tuple[int, ...], token_axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The feature axes, the sizes of the token axes, and those of the feature axes."""
    feature_axes = tuple(axis for axis in range(len(shape)) if axis not in token_axes)
    return feature_axes, tuple(shape[axis] for axis in token_axes), tuple(shape[axis] for axis in feature_axes)


class _Unexpand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expanded: Tensor) -> Tensor:
        ctx.shape = expanded.shape
        return expanded[tuple(slice(None) if stride else slice(1) for stride in expanded.stride())].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Equal parts, which the backward of `expand` adds up again."""
        return (grad * (grad.numel() / max(1, ctx.shape.numel()))).expand(ctx.shape)

"""Which axes of a sharded tensor are tokens, and what a rank's part of it looks like.

All other axes are *features*. A rank's part has its tokens along one axis in front, and then the features in order:

    whole shape            token axes    a rank's part
    [rows, length, V]      0, 1          [local tokens, V]
    [rows, V, length]      0, 2          [local tokens, V]
    [1, length, V]         1             [local tokens, 1, V]      an axis of size 1 always counts as a feature
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ringspan.nn.sharded.spread import Spread
from ringspan.schedule.ranges import to_device


@dataclass(frozen=True, eq=False)
class Form:
    shape: tuple[int, ...]
    token_axes: tuple[int, ...]  # rising. Tokens are numbered along them, the last one fastest.
    spread: Spread

    @classmethod
    def of(cls, shape: Sequence[int], token_axes: Iterable[int], spread: Spread) -> Self:
        return cls(tuple(shape), tuple(axis for axis in token_axes if shape[axis] != 1), spread)

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.token_axes)

    @property
    def token_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.token_axes)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.feature_axes)

    @property
    def tokens(self) -> int:
        return math.prod(self.token_shape)

    @property
    def features(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def numbers_per_token(self) -> int:
        return self.features * self.spread.pieces

    def local_axis(self, axis: int) -> int:
        """Where a feature axis is in a rank's part."""
        return 1 + self.feature_axes.index(axis)

    def with_ndim(self, ndim: int) -> "Form":
        """With axes of size 1 in front, as broadcasting adds them."""
        added = ndim - len(self.shape)
        return Form((1,) * added + self.shape, tuple(axis + added for axis in self.token_axes), self.spread)

    def with_features(self, feature_shape: Sequence[int]) -> "Form":
        """The same tokens, with feature axes of other sizes."""
        sizes = dict(zip(self.feature_axes, feature_shape, strict=True))
        return Form(tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape)), self.token_axes, self.spread)

    def without(self, feature_axes: Sequence[int]) -> "Form":
        kept = [axis for axis in range(len(self.shape)) if axis not in feature_axes]
        return Form(tuple(self.shape[axis] for axis in kept), tuple(map(kept.index, self.token_axes)), self.spread)

    def numbered(self) -> Tensor:
        """Each token's number, in the whole shape but with every feature axis of size 1."""
        shape = [size if axis in self.token_axes else 1 for axis, size in enumerate(self.shape)]
        return torch.arange(len(self.spread.owners), device="cpu").view(shape)

    def coordinates(self) -> list[Tensor]:
        """For each token axis, [local tokens]: where along it this rank's tokens are."""
        sizes = self.token_shape
        return [self.spread.mine // max(1, math.prod(sizes[i + 1 :])) % max(1, size) for i, size in enumerate(sizes)]

    def unfolded(self, by_token: Tensor) -> Tensor:
        """From [tokens, features...] to the whole shape."""
        in_front = by_token.view(self.token_shape + self.feature_shape)
        return in_front.movedim(tuple(range(len(self.token_axes))), self.token_axes)

    def cut(self, plain: Tensor) -> Tensor:
        """[local tokens, features...] of a plain tensor that broadcasts along the token axes."""
        if type(plain.grad_fn).__name__ == "ExpandBackward0":
            return self._cut_expanded(plain)
        plain = self.spread.ring.use(plain)[(None,) * (len(self.shape) - plain.ndim)]
        plain = plain.movedim(self.token_axes, tuple(range(len(self.token_axes))))
        sizes, features = plain.shape[: len(self.token_axes)], plain.shape[len(self.token_axes) :]
        if all(size == 1 for size in sizes):
            return plain.reshape(1, *features).expand(self.spread.count, *features)
        if self.spread.pieces > 1:
            return self.spread.keep_mine(plain.expand(*self.token_shape, *features).reshape(self.tokens, *features))
        index = (
            0 if size == 1 else to_device(at, plain.device) for size, at in zip(sizes, self.coordinates(), strict=True)
        )
        return plain[tuple(index)]

    def _cut_expanded(self, plain: Tensor) -> Tensor:
        """Such as a bias that was expanded to the logits' shape. Its gradient must not take that shape's memory."""
        sizes = (1,) * (len(self.shape) - plain.ndim) + plain.shape
        return self.cut(_Unexpand.apply(plain)).expand(-1, *(sizes[axis] for axis in self.feature_axes))


class _Unexpand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expanded: Tensor) -> Tensor:
        ctx.shape = expanded.shape
        return expanded[tuple(slice(None) if stride else slice(1) for stride in expanded.stride())].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Equal parts, which the backward of `expand` adds up again."""
        return (grad * (grad.numel() / max(1, ctx.shape.numel()))).expand(ctx.shape)

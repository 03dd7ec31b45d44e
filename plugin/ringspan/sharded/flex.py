"""The rule for FlexAttention.

`flex_attention` checks its arguments, and then calls one higher-order operator inside `torch.compile`, which cannot
trace a sharded tensor. So no `__torch_function__` can catch the call. Instead, two names in its module are wrapped,
and both stay what they were for plain tensors:

    _validate_device      for sharded operands, turns the inner compile off until the operator is reached
    flex_attention_hop    for sharded operands, is `attend`
"""

from itertools import product
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as library

from ringspan.errors import UnsupportedError
from ringspan.schedule.traced import Mod
from ringspan.sharded.attention import attend
from ringspan.sharded.tensor import ShardedTensor

_RUNS_EAGERLY = "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
_plain_validation, _plain_operator = library._validate_device, library.flex_attention_hop
_settings: list[bool] = []  # the caller's own, while it is replaced


def _any_is_sharded(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return isinstance(query, ShardedTensor) or isinstance(key, ShardedTensor) or isinstance(value, ShardedTensor)


def _validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    if _any_is_sharded(query, key, value):
        _run_eagerly()
        return
    if not torch.compiler.is_compiling():
        _restore()  # if the last call failed before it came to the operator
    _plain_validation(query, key, value)


def _operator(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    if _any_is_sharded(query, key, value):
        return _on_the_ring(query, key, value, *others)
    return _plain_operator(query, key, value, *others)


vars(library).update(_validate_device=_validate_device, flex_attention_hop=_operator)


@torch.compiler.disable
def _run_eagerly() -> None:
    _restore()
    _settings.append(getattr(library, _RUNS_EAGERLY))
    setattr(library, _RUNS_EAGERLY, True)


def _restore() -> None:
    if _settings:
        setattr(library, _RUNS_EAGERLY, _settings.pop())


class _NotComputed:
    """The log-sum-exp or the greatest score. It can be scaled and cast: on a GPU, transformers does so and drops it."""

    def numel(self) -> int:
        return 1

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    __mul__ = to

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "flex_attention on sharded tensors does not return the log-sum-exp or the greatest scores."
        )

    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]
    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __truediv__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if not hasattr(Tensor, name) or name.startswith("__"):
            raise AttributeError(name)
        self._refuse()


@torch.compiler.disable
def _on_the_ring(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Mod | None, blocks: Any, scale: float, kernel_options: Any
) -> tuple[Tensor, _NotComputed, _NotComputed]:
    """`blocks` is `BlockMask.as_tuple()`: two lengths, the lists, two block sizes and the mask_mod."""
    _restore()
    lists = {
        f"{kind}{side}_{name}": blocks[2 + number]
        for number, (side, kind, name) in enumerate(product(("kv", "q"), ("", "full_"), ("num_blocks", "indices")))
    }
    mask = library.BlockMask(seq_lengths=blocks[:2], **lists, BLOCK_SIZE=blocks[-3:-1], mask_mod=blocks[-1])
    score_mod = None if score_mod is library._identity else score_mod
    out = attend(q, k, v, mask=mask, score_mod=score_mod, scale=scale, shares_gradients=True)
    return out, _NotComputed(), _NotComputed()

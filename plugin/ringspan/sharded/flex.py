"""The rule for FlexAttention.

`flex_attention` checks its arguments, and then calls one higher-order operator inside `torch.compile`, which cannot
trace a sharded tensor. So for sharded operands, and only for those, its check of the device also turns that off.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as library

from ringspan.errors import UnsupportedError
from ringspan.schedule.traced import Mod
from ringspan.sharded.attention import attend, attention_cache
from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.tensor import ShardedTensor

_RUNS_EAGERLY = "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
_validate_plain = library._validate_device
_settings: list[bool] = []  # the caller's own, while it is replaced


def _validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    if any(isinstance(x, ShardedTensor) for x in (query, key, value)):
        _run_eagerly()
        return
    if not torch.compiler.is_compiling():
        _restore()  # if the last call failed before it came to the rule
    _validate_plain(query, key, value)


@torch.compiler.disable
def _run_eagerly() -> None:
    _restore()
    _settings.append(getattr(library, _RUNS_EAGERLY))
    setattr(library, _RUNS_EAGERLY, True)


def _restore() -> None:
    if _settings:
        setattr(library, _RUNS_EAGERLY, _settings.pop())


library._validate_device = _validate_device


class _NotComputed:
    """The log-sum-exp or the greatest score. `flex_attention` asks for their size only if its caller wants them."""

    def numel(self) -> NoReturn:
        raise UnsupportedError(
            "flex_attention on sharded tensors does not return the log-sum-exp or the greatest scores. "
            "Call it without `return_aux` and `return_lse`."
        )


@rule_for("flex_attention")
def _flex_attention(
    function: Function, q: Tensor, k: Tensor, v: Tensor, score_mod: Mod, blocks: tuple[Any, ...], scale: float, *_: Any
) -> tuple[Tensor, _NotComputed, _NotComputed]:
    """`blocks` is `BlockMask.as_tuple()`."""
    _restore()
    mask = library.BlockMask(blocks[:2], *blocks[2:10], BLOCK_SIZE=blocks[-3:-1], mask_mod=blocks[-1])  # type: ignore[misc]
    out = attend(
        q,
        k,
        v,
        mask=mask,
        score_mod=None if score_mod is library._identity else score_mod,
        scale=scale,
        cache=attention_cache(q, k, v),
        shares_gradients=True,
    )
    return out, _NotComputed(), _NotComputed()

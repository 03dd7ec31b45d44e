"""The compiled function behind the `flex` kernel. Eager FlexAttention would build all the scores."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ringspan.schedule.traced import Mod

_MOST_VARIANTS = 256  # one for each mod, dtype and shape of the heads, with and without autograd


def _flex(q: Tensor, k: Tensor, v: Tensor, score_mod: Mod, blocks: BlockMask, scale: float) -> tuple[Tensor, Tensor]:
    found: Any = flex_attention(q, k, v, score_mod, blocks, scale, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return found[0], found[1].lse


_compiled = torch.compile(_flex, fullgraph=True)  # a shape becomes dynamic when it first changes


@torch.compiler.disable
def attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, for the arguments of `_flex`."""
    limit = torch.compiler.config.patch(recompile_limit=_MOST_VARIANTS)  # type: ignore[attr-defined]
    with limit, torch.compiler.set_stance("default"):  # under "force_eager", a bias would silently get no gradient
        return _compiled(*arguments)

"""Log-probabilities of targets, a tile of tokens at a time, so that no whole logits are ever built."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ringspan.tiling import in_tiles

IGNORED = -100


def tile_size(width: int) -> int:
    """Tokens whose fp32 logits are about as large as the head's 16-bit weight."""
    return max(512, width // 2)


def tiled_logprobs(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """[tokens] from hidden [tokens, width]; zero where the target is IGNORED. `head` maps hidden states to logits."""
    scored = targets != IGNORED
    scored[0] = True  # a rank with no target still owes the head a gradient
    rows = scored.nonzero()[:, 0]

    def score(states: Tensor, wanted: Tensor) -> Tensor:
        logits = head(states)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # frees the narrow ones
        return -cross_entropy(logits, wanted, reduction="none")

    logprobs = in_tiles(score, (hidden.index_select(0, rows), targets[rows]), tile_size(hidden.shape[-1]))
    return logprobs.new_zeros(len(targets)).index_put((rows,), logprobs)

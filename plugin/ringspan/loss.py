"""Log-probabilities of targets, a tile of tokens at a time, so that no whole logits are ever built."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

IGNORED = -100


def tiled_logprobs(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """[tokens] from hidden [tokens, width]; zero where the target is IGNORED.

    `head` maps hidden states to logits. It runs again in the backward, so whatever it does, and
    whatever is done to the result, is differentiated exactly.
    """

    def score(states: Tensor, wanted: Tensor) -> Tensor:
        logits = head(states)
        return -cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), wanted, reduction="none")

    scored = targets != IGNORED
    scored[0] = True  # a rank with no target still owes the head a gradient
    rows = scored.nonzero()[:, 0]
    tile = max(512, hidden.shape[-1] // 2)  # fp32 logits about as large as the head's 16-bit weight
    tiles = zip(hidden[rows].split(tile), targets[rows].split(tile), strict=True)
    logprobs = torch.cat([checkpoint(score, *pair, use_reentrant=False) for pair in tiles])
    return logprobs.new_zeros(len(targets)).index_put((rows,), logprobs)

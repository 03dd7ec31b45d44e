"""The loss and log-probabilities, a tile of tokens at a time, so that no whole logits are ever built.

Tokens without a target are skipped. Pass the targets on the host, which can then count them without a wait.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ringspan.nn.tiling import in_tiles, sum_in_tiles
from ringspan.schedule.ranges import to_device

IGNORED = -100

Head = Callable[[Tensor], Tensor]  # from hidden states [tokens, width] to logits


def tile_size(width: int) -> int:
    """Tokens whose fp32 logits are about as large as the head's 16-bit weight."""
    return max(512, width // 2)


def tiled_logprobs(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """[tokens]; zero where the target is IGNORED."""
    rows, ids = _scored(hidden.device, targets)
    losses = in_tiles(partial(_losses, head), (hidden.index_select(0, rows), ids), tile_size(hidden.shape[-1]))
    return losses.new_zeros(len(targets)).index_put((rows,), -losses)


def tiled_scores(head: Head, score: Callable[..., Tensor], hidden: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
    """[tokens, k] from `score(logits, targets, *more)` of each tile; zero where the target is IGNORED."""
    rows, ids = _scored(hidden.device, targets)
    inputs = hidden.index_select(0, rows), ids.clamp(min=0), *(x[rows] for x in more)
    scores = in_tiles(lambda tile, *rest: score(head(tile), *rest), inputs, tile_size(hidden.shape[-1]))
    return scores.new_zeros(len(targets), scores.shape[1]).index_put((rows,), scores * (ids != IGNORED)[:, None])


def tiled_loss(head: Head, hidden: Tensor, targets: Tensor, count: Tensor, repeats: Tensor | None = None) -> Tensor:
    """The cross-entropies' sum over `count`. With `repeats` [tokens], each is in that sum so many times.

    With `repeats` [tokens, losses] and `count` [losses], the result is that many losses.
    """
    repeats = torch.ones_like(targets) if repeats is None else repeats
    device = "cpu" if hidden.is_meta else hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    if dtype == torch.float16:  # its gradients would underflow before the loss scale is known
        return -_weighted_sum(tiled_logprobs(head, hidden, targets), to_device(repeats, hidden.device)) / count
    rows, *scored = _scored(hidden.device, targets, repeats)
    inputs = hidden.index_select(0, rows), *scored

    def share(hidden: Tensor, targets: Tensor, repeats: Tensor) -> Tensor:
        return _weighted_sum(_losses(head, hidden, targets), repeats) / count

    return sum_in_tiles(share, inputs, tile_size(hidden.shape[-1]))


def _weighted_sum(losses: Tensor, repeats: Tensor) -> Tensor:
    return (losses * repeats).sum() if repeats.ndim == 1 else (losses[:, None] * repeats).sum(0)


def _scored(device: torch.device, targets: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
    """The tokens that have a target, then their entries of `targets` and `more`, all on `device`."""
    scored = targets != IGNORED
    scored[0] = True  # a rank with no target still owes the head a gradient
    rows = scored.nonzero()[:, 0]
    table = to_device(torch.column_stack([rows, *(x[rows] for x in (targets, *more))]).T.contiguous(), device)
    rows, ids, rest = table[0], table[1], table[2:]
    return rows, ids, *(rest[0] if x.ndim == 1 else rest.T for x in more)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """[tokens]: each one's cross-entropy, in fp32 or wider."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # frees the narrow ones
    return cross_entropy(logits, targets, reduction="none")


def _losses(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    return token_losses(head(hidden), targets)

"""Finding out, by running its head on a few tokens, whether a model's loss can come from local tokens."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from ringspan.nn.loss import IGNORED
from ringspan.nn.override import swapped
from ringspan_patches.model.support.probe import without_trace

# stock: the logits reach the loss only through one of transformers' per-token cross-entropies.
# fused: the forward builds no logits, as Liger's, and its loss is a sum over tokens.
LossKind = Literal["stock", "fused", "other"]

_TOKENS = 5
_MANY = 1024  # as a count of targets, it magnifies any term that is not divided by that count


def loss_kind(model: Any, run_head: Callable[..., Any], width: int, device: torch.device) -> LossKind:
    hidden = torch.randn(1, _TOKENS, width, generator=torch.Generator().manual_seed(0), device="cpu")
    hidden = hidden.to(device, model.get_output_embeddings().weight.dtype)
    given = torch.arange(_TOKENS, device=device)[None]
    calls = []

    def loss_function(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
        calls.append((logits, labels))
        return hidden.new_zeros(())

    with without_trace():
        try:
            with swapped(model, "_loss_function", loss_function):
                outputs = run_head(hidden, labels=given)
        except (AttributeError, LookupError, TypeError):  # it needs more of its decoder than the last hidden states
            return "other"
        if not calls and getattr(outputs, "logits", None) is None and model.can_generate():
            return "fused" if _adds_up(run_head, hidden, given, outputs.loss) else "other"
    if model.loss_function not in (ForCausalLMLoss, ForMaskedLMLoss):
        return "other"
    if len(calls) != 1 or calls[0][0] is not outputs.logits or calls[0][1].shape != given.shape:
        return "other"
    return "stock" if hidden.is_meta or (calls[0][1].equal(given) and outputs.loss == 0) else "other"


def _adds_up(run_head: Callable[..., Any], hidden: Tensor, labels: Tensor, mean: Tensor) -> bool:
    """Whether single tokens, given `shift_labels` and `num_items_in_batch`, yield their shares of `mean`."""
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED)
    try:
        shares = [
            run_head(state, labels=target, shift_labels=target, num_items_in_batch=_MANY).loss
            for state, target in zip(hidden.split(1, dim=1), targets.split(1, dim=1), strict=True)
        ]
    except TypeError:  # it does not take those keywords
        return False
    total = torch.stack(shares).float().sum() * _MANY / (_TOKENS - 1)
    return bool(shares[-1] == 0 and (total - mean).abs() <= 0.02 * mean.abs())

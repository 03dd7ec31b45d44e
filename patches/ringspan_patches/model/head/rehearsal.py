"""Ruling the tiles out for a library's own forward whose loss is more than a sum over tokens.

Some compute their cross-entropy themselves, or add a z-loss that the config switches on. The head runs on a few
tokens to see. That can only take the tiles away: `shortcut.py` decides whether a call may have them.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from ringspan.nn.gathering import OneCall, without_hooks
from ringspan.nn.intercept import plain_method, swapped
from ringspan.nn.loss import IGNORED
from ringspan.nn.randomness import undoing_draws
from ringspan.nn.state import leaving_no_trace
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.registry import is_foreign_hook
from ringspan_patches.model.targets import shifted

_TOKENS = 5
_MANY = 1024  # as a count of targets, it magnifies any term that is not divided by that count


class Rehearsals:
    """The last result for each mode. It holds until a number or switch that the forward could read has changed."""

    def __init__(self) -> None:
        self._last: dict[tuple[bool, bool], tuple[object, bool]] = {}

    def rules_out(self, head: Head, fused: bool, device: torch.device) -> bool:
        path = head.ring.path
        holders = (*path[:-1], *(module.config for module in path))
        numbers = [
            (name, value)
            for holder in holders
            for name, value in vars(holder).items()
            if isinstance(value, int | float) and not name.startswith(("_", "ds_", "applied_pre_backward"))
        ]
        mode, state = (path[0].training, fused), (path[0].loss_function, numbers)
        if mode not in self._last or self._last[mode][0] != state:
            self._last[mode] = state, not _rehearse(head, fused, device)
        return self._last[mode][1]


def fused_keywords(model: Any) -> dict[str, Any]:
    """What makes Liger's forward take its fused loss in evaluation too."""
    return {"skip_logits": True} if "skip_logits" in inspect.signature(plain_method(model)).parameters else {}


def _rehearse(head: Head, fused: bool, device: torch.device) -> bool:
    model, generator = head.ring.model, torch.Generator().manual_seed(0)
    hidden = torch.randn(1, _TOKENS, head.ring.decoder.config.hidden_size, generator=generator, device="cpu").to(device)
    labels = torch.arange(_TOKENS, device=device)[None]
    all_modules: Any = SimpleNamespace(  # where torch keeps the hooks that run around every module
        _forward_pre_hooks=torch_module._global_forward_pre_hooks, _forward_hooks=torch_module._global_forward_hooks
    )
    unseen = without_hooks([*head.ring.path, *head.modules, all_modules], is_foreign_hook)
    with leaving_no_trace(head.modules), undoing_draws(device), unseen:
        call = OneCall(head.modules, hidden)
        try:
            hidden = hidden.to(model.get_output_embeddings().weight.dtype)
            return _fused_loss_adds_up(head, hidden, labels) if fused else _loss_is_stock(head, hidden, labels)
        except (AttributeError, LookupError, TypeError, ValueError):  # it needs more than the last hidden states
            return False
        finally:
            call.finish(hidden)


def _loss_is_stock(head: Head, hidden: Tensor, labels: Tensor) -> bool:
    """Whether the hidden states reach the outputs only as logits, and the loss only through the loss function."""
    model, calls = head.ring.model, []
    if model.loss_function not in (ForCausalLMLoss, ForMaskedLMLoss):
        return False

    def loss_function(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
        calls.append((logits, labels))
        return hidden.new_zeros(())

    with swapped(model, "_loss_function", loss_function):
        outputs = head(hidden, labels=labels)
    if len(calls) != 1 or sum(isinstance(x, Tensor) for x in tree_leaves(outputs)) != 2:
        return False
    logits, given = calls[0]
    if logits.shape != outputs.logits.shape or given.shape != labels.shape:
        return False
    # accelerate's mixed precision returns a wider copy of the logits.
    return hidden.is_meta or (
        outputs.logits.equal(logits.to(outputs.logits)) and given.equal(labels) and outputs.loss == 0
    )


def _fused_loss_adds_up(head: Head, hidden: Tensor, labels: Tensor) -> bool:
    """Whether single tokens, given `shift_labels` and `num_items_in_batch`, yield their shares of the mean."""
    fused = fused_keywords(head.ring.model)
    outputs = head(hidden, labels=labels, **fused)
    if outputs.logits is not None:
        return False
    shares = [
        head(state, labels=target, shift_labels=target, num_items_in_batch=_MANY, **fused).loss
        for state, target in zip(hidden.split(1, dim=1), shifted(labels, IGNORED).split(1, dim=1), strict=True)
    ]
    total = torch.stack(shares).float().sum() * _MANY / (_TOKENS - 1)
    return bool(shares[-1] == 0 and (total - outputs.loss).abs() <= 0.02 * outputs.loss.abs())

"""The attention and mask functions that ringspan registers with transformers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ringspan.attention.custom_op import attention_op, ticket_for
from ringspan.attention.ring import autocast_operands
from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring
from ringspan_patches.model import families
from ringspan_patches.model.masks import MaskFunction

NAME = "ringspan"

# Keywords that reach attention without changing it: the mask covers them, or they are meant for others.
_HARMLESS = {
    *("sliding_window", "position_ids", "deterministic", "use_cache", "return_dict"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep"),
    *("output_hidden_states", "output_router_logits", "token_type_ids", "mm_token_type_ids"),
}


class LayerNames(dict[nn.Module, str]):
    def __missing__(self, module: nn.Module) -> str:
        return type(module).__name__


class Pass(ABC):
    """One run of a decoder, which decides what attention means: the real ring, or a probe."""

    def __init__(self, names: dict[nn.Module, str], columns: Tensor) -> None:
        self.names, self.modules = names, list(names)
        self.columns = columns  # [local tokens], each one's place in its row

    @abstractmethod
    def attend(
        self,
        module: nn.Module,
        mask: MaskFunction,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        """q and the result are [1, local tokens, heads, dim]."""

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current_pass.set(self)
        try:
            yield
        finally:
            current_pass.reset(token)


current_pass: ContextVar[Pass | None] = ContextVar("ringspan_pass", default=None)


@dataclass(eq=False)
class RingMask:
    """What the layers get in place of a mask tensor.

    It carries the pass with it, because the mask is the one argument that every model hands down
    to attention, and that every kind of checkpointing keeps for the recompute.
    """

    function: MaskFunction
    padding: Tensor | None
    owner: Pass | None  # None while the mask is outside the decoder, as in vision-language models

    def __post_init__(self) -> None:
        self.plainly_causal = getattr(self.function, "__name__", "") == "causal_mask_function"
        self.ticket = ticket_for(partial(_attend_by_number, self.owner, self.function))

    def __getitem__(self, index: Any) -> "RingMask":
        """Gemma 4 slices the mask for the layers that share K/V, and in training keeps all of it."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError("A RingMask cannot be cut.")
        return self


@torch.compiler.disable
def make_mask(mask_function: MaskFunction, attention_mask: Tensor | None = None, **_: Any) -> RingMask:
    return RingMask(mask_function, attention_mask, current_pass.get())


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    run = attention_mask.owner if isinstance(attention_mask, RingMask) else None
    if run is None:
        running = current_pass.get()
        layer = running.names[module] if running else type(module).__name__
        raise UnsupportedError(
            f"{layer} builds its own attention mask, or gets none, so the ring cannot tell what it sees."
        )
    for name, given in others.items():
        if name not in _HARMLESS and given is not None and given is not False:
            raise UnsupportedError(
                f"{run.names[module]} passes the attention keyword {name!r}, which ringspan does not understand. "
                "If it comes from your batch, leave it out."
            )
    if not key.shape[2] == query.shape[2] == len(run.columns) or len(query) != 1:
        raise UnsupportedError(f"{run.names[module]} attends to other keys than the row's own tokens.")
    flagged_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not flagged_causal and attention_mask.plainly_causal:
        raise UnsupportedError(
            f"{run.names[module]} has a causal mask but is_causal=False. Set is_causal on the config, not on the layer."
        )
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    q = families.correct_queries(module, q, run.columns)
    # A compiled recompute would not repeat the dropout's draw, so that takes a graph break instead.
    if not torch.compiler.is_compiling() or dropout:
        return _attend_eagerly(attention_mask, module, q, k, v, scoring, s_aux), None
    operands = *autocast_operands(q, k, v), *([] if s_aux is None else [s_aux])
    settings = [float(scoring.scale), float(softcap or 0)]
    return attention_op(attention_mask.ticket, module.config.ringspan_layer, settings, *operands), None


@torch.compiler.disable
def _attend_eagerly(mask: Any, module: nn.Module, *arguments: Any) -> Tensor:
    return mask.owner.attend(module, mask.function, *arguments)


def _attend_by_number(run: Any, mask: MaskFunction, layer: int, settings: list[float], *operands: Tensor) -> Tensor:
    q, k, v, sinks, *_ = *operands, None
    return run.attend(run.modules[layer], mask, q, k, v, Scoring(settings[0], settings[1] or None), sinks)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)

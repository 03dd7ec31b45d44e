"""The attention and mask functions that ringspan registers with transformers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ringspan.attention.custom_op import attention_op
from ringspan.attention.operands import Operands
from ringspan.attention.ring import autocast_operands
from ringspan.attention.tickets import ticket_for
from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring
from ringspan.nn.intercept import swapped
from ringspan_patches.model.keywords import ROLES, Role, is_on
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.masks import BY_THE_LAYERS_FLAG, ImplicitMask, MaskFunction, readable_on_the_host

NAME = "ringspan"

# Besides a forward's own keywords, these reach attention without changing it. The mask has the window.
_HARMLESS = {"sliding_window", "deterministic", *(name for name, role in ROLES.items() if role is not Role.REFUSED)}
_HARMLESS -= {"cu_seq_lens_q", "cu_seq_lens_k"}  # the caller's never get here, so these would be a layer's own


class NeedsGeneralPath(UnsupportedError):
    """The decoder would be wrong on the bare shard. It is a refusal only where there is no general path."""


class RingConfig:
    """An attention layer's view of the model's config. It names the ring, and has no other value of its own.

    The config itself names the ring only during a forward, but checkpointing runs the layers again long after.
    """

    _attn_implementation = NAME
    plain: Any
    ringspan_layer: Tensor  # the layer's number, as a tensor, so that compiled layers can share one graph

    def __init__(self, plain: Any, number: int) -> None:
        vars(self).update(plain=plain, ringspan_layer=torch.tensor(number, device="cpu"))

    @staticmethod
    def give_to(layer: Any, modules: list[nn.Module]) -> None:
        if not isinstance(layer.config, RingConfig):
            layer.config = RingConfig(layer.config, modules.index(layer))

    def __getattr__(self, name: str) -> Any:
        if name == "plain" or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.plain, name, value)


@contextmanager
def naming_the_ring(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, transformers makes the ring's masks and calls its attention. Other models may share the config."""
    with ExitStack() as stack:
        for config in configs_of(modules):  # the public setter would also switch a vision encoder
            stack.enter_context(swapped(config, "_attn_implementation_internal", NAME))
        yield


def configs_of(modules: Iterable[nn.Module]) -> list[Any]:
    configs = (vars(module)["config"] for module in modules if "config" in vars(module))
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


class DeferredKeys(ABC):
    """What a layer passes to attention for both K and V, if they need not be built from what the ring can send."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """[rows, heads, tokens, dim]. Layers read the number of keys from it."""

    @abstractmethod
    def for_attention(self, heads: int, run: "DecoderRun") -> tuple[Tensor, Tensor, Tensor | None]:
        """The k, v and expansion of `Operands`, for `heads` query heads. The first two are laid out as `shape`."""


class DecoderRun(ABC):
    """One run of a decoder, which decides what attention means: a `Shard`, a `Trial` or a `DecodeStep`."""

    rows = 1  # that the layers see
    decodes = False  # the layers see the new token of each row, as in one process, and the keys come from a cache
    sends_latents = False
    hides_padding = False  # it has computed padding among its tokens
    summing_over_tp: Callable[[Tensor], Tensor] | None = None  # it returns its input, and sums the gradient

    def __init__(self, names: dict[nn.Module, str], columns: Tensor) -> None:
        self.names, self.modules = names, list(names)
        self.columns = columns  # [local tokens], each one's place in its row

    @abstractmethod
    def attend(self, module: Any, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        """The result is [1, local tokens, heads, dim], like q."""

    def take_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Before `attend`: those of a layer's further attention keywords that this run has no use for."""
        return keywords

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current_run.set(self)
        try:
            yield
        finally:
            current_run.reset(token)


class LayerRun(DecoderRun):
    """A run as one call of one layer sees it, where that layer's attention is more than q, k, v and a mask."""

    def __init__(self, run: DecoderRun) -> None:
        self.run, self.names, self.columns, self.rows = run, run.names, run.columns, run.rows
        self.sends_latents, self.summing_over_tp = run.sends_latents, run.summing_over_tp


current_run: ContextVar[DecoderRun | None] = ContextVar("ringspan_run", default=None)


@dataclass(eq=False)
class RingMask:
    """What the layers get in place of a mask tensor.

    It carries the run with it, because the mask is the one argument that every model hands down
    to attention, and that every kind of checkpointing keeps for the recompute.
    """

    function: MaskFunction
    padding: Tensor | None
    owner: DecoderRun | None  # None while the mask is outside the decoder, as in vision-language models

    def __post_init__(self) -> None:
        self.plainly_causal = getattr(self.function, "__name__", "") == "causal_mask_function"
        self.ticket = ticket_for(_CompiledAttention(self.owner, self.function))

    def __getitem__(self, index: Any) -> "RingMask":
        """Layers that share K/V slice the mask to their keys, and in training keep all of it."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError("A RingMask cannot be cut.")
        return self


def ring_masks(mask: Any) -> list[RingMask]:
    """The masks that a model around the decoder has already made from the whole batch."""
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    return masks if all(isinstance(made, RingMask) for made in masks) else []


@torch.compiler.disable
def make_mask(mask_function: MaskFunction, attention_mask: Tensor | None = None, **_: Any) -> RingMask:
    return RingMask(readable_on_the_host(mask_function), attention_mask, current_run.get())


def attend(
    module: Any,
    query: Tensor,
    key: Tensor | DeferredKeys,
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
        running = current_run.get()
        layer = running.names[module] if running else type(module).__name__
        raise NeedsGeneralPath(
            f"{layer} builds its own attention mask, or gets none, so the ring cannot tell what each token attends to."
        )
    for name, given in run.take_keywords(others).items():
        if name not in _HARMLESS and is_on(given):
            raise UnsupportedError(
                f"{run.names[module]} passes the attention keyword {name!r}, which ringspan does not understand. "
                "If it comes from your batch, leave it out."
            )
    if not (run.decodes or (key.shape[2] == query.shape[2] == len(run.columns) and len(query) == run.rows)):
        raise NeedsGeneralPath(f"{run.names[module]} attends to keys that are not the sequence's tokens.")
    flagged_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not flagged_causal and attention_mask.plainly_causal:
        raise NeedsGeneralPath(
            f"{run.names[module]} has a causal mask but is_causal=False. Set is_causal on the config, not on the layer."
        )
    if attention_mask.function is BY_THE_LAYERS_FLAG:
        attention_mask = RingMask(ImplicitMask(bool(flagged_causal)), None, run)
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    expansion = None
    if isinstance(key, DeferredKeys):
        key, value, expansion = key.for_attention(query.shape[1], run)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    q = q if run.decodes else kind_of(module).adjust_queries(module, q, run.columns)
    # A compiled recompute would not repeat the dropout's draw, so that takes a graph break instead.
    if not torch.compiler.is_compiling() or dropout or run.decodes or run.hides_padding:
        return _attend_eagerly(attention_mask, module, Operands(q, k, v, s_aux, expansion), scoring), None
    q, k, v = autocast_operands(q, k, v)
    operands = Operands(q, k, v, s_aux, expansion)
    return attention_op(attention_mask.ticket, module.config.ringspan_layer, scoring, operands), None


@torch.compiler.disable
def _attend_eagerly(mask: Any, module: nn.Module, *arguments: Any) -> Tensor:
    return mask.owner.attend(module, mask.function, *arguments)


@dataclass(frozen=True)
class _CompiledAttention:
    """What the operator of a compiled layer calls. Trials are never compiled, so the run is a shard."""

    shard: Any
    mask: MaskFunction

    def forward(self, layer: int, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.shard.attention.forward(self.shard.modules[layer], self.mask, *arguments)

    def backward(self, layer: int, *arguments: Any) -> Operands:
        return self.shard.attention.backward(self.shard.modules[layer], self.mask, *arguments)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)

"""Latent attention in transformers: keeping `expand_kv` from expanding, so that the ring can send the latent.

    layer's forward   ->   expand_kv   ->   attention function
                           returns a        expands it after all, or gives the ring the latent and
                           `Latent`         the matrix that the layer's expansion multiplies by

That matrix is the expansion's result on the identity. So the module is still called once, with its adapters, and with
whatever gathers or splits its weight, and autograd takes the matrix's gradient from there.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.attention.ring import autocast_operands
from ringspan.nn.intercept import plain_method
from ringspan.nn.randomness import has_dropout
from ringspan.nn.weights import local_part
from ringspan_patches.model.attention import DecoderRun, DeferredKeys
from ringspan_patches.model.provenance import TRANSFORMERS, written_by
from ringspan_patches.model.registry import hooked_module, is_stock

# Their forwards are linear in their input. LoRA's other variants, and layers that quantize their input, are not.
_LINEAR = "torch.nn.modules.linear", "peft.tuners.lora.layer", "peft.tuners.lora.dora"
_INERT = nn.ModuleDict, nn.ParameterDict, nn.Dropout


@dataclass(frozen=True, eq=False)
class Latent(DeferredKeys):
    """What a layer gets for both K and V. It only passes them on to attention."""

    layer: Any
    latent: Tensor  # [batch, 1, tokens, width]
    rotary_key: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.latent.shape

    def for_attention(self, heads: int, run: DecoderRun) -> tuple[Tensor, Tensor, Tensor | None]:
        """The latent, the rotary key and the matrix. Or else K and V."""
        latent, is_split = self.latent, heads != self.layer.num_heads
        if not run.sends_latents or (is_split and run.summing_over_tp is None):
            k, v = type(self.layer).expand_kv(self.layer, latent, self.rotary_key)
            return k, v, None
        if is_split and run.summing_over_tp:  # the expansion would have summed its input's gradient over the tp ranks
            latent = run.summing_over_tp(latent)
        # The empty sum ties the call into the graph as the plain one is. FSDP and ZeRO-3 then gather and reduce in
        # the same order as in a replica that expands.
        identity = torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device) + self.latent[..., :0].sum()
        matrix = self.layer.kv_b_proj(identity[None, None])[0, 0]
        return latent, self.rotary_key, autocast_operands(matrix)[0]


class Deferral:
    """A layer's `expand_kv`. It is an attribute and no interceptor, because `torch.compile` must see through it."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer

    def __call__(self, *args: Tensor) -> tuple[Any, Any]:
        # Otherwise the layer is running unsharded, or the user has wrapped this in code that needs K and V.
        if hasattr(self.layer.config, "ringspan_layer") and self.layer.expand_kv is self:
            latent = Latent(self.layer, *args)
            return latent, latent
        return type(self.layer).expand_kv(self.layer, *args)


def defer_expansion(layer: Any) -> None:
    """Only transformers' code is known to do nothing else with K and V. Other code stays where the registry sees it."""
    if is_stock(layer) and written_by(type(layer).expand_kv, TRANSFORMERS):
        vars(layer).setdefault("expand_kv", Deferral(layer))
    elif isinstance(layer.expand_kv, Deferral):
        del layer.expand_kv


def obstacle_to_the_matrix(layer: Any) -> str | None:
    """Why this call must not read the layer's expansion off the identity."""
    if not isinstance(layer.expand_kv, Deferral):
        return "its code is not transformers' own"
    modules = list(layer.kv_b_proj.modules())
    if any(map(has_dropout, modules)):
        return "its kv_b_proj has dropout. Set lora_dropout=0, or leave kv_b_proj out of the adapter's targets"
    if not all(map(_is_linear, modules)):
        return "its kv_b_proj is not known to be a product with one matrix"
    return "its kv_b_proj has a hook" if hooked_module(modules) else None


def _is_linear(module: nn.Module) -> bool:
    variants = {type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()}
    if getattr(module, "bias", None) is not None or variants - {"DoraLinearVariant"}:
        return False
    # A quantized weight of torchao's is a tensor subclass in a plain `nn.Linear`, and may round the input too.
    if any(type(local_part(weight)) is not Tensor for weight in module.parameters(recurse=False)):
        return False
    return type(module) in _INERT or written_by(plain_method(module), *_LINEAR)

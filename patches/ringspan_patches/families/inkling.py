"""Inkling and Inkling 2: a position bias, dynamic convolutions, and attention over a token's earlier layers.

In one process the bias is [heads, tokens, row]:

    bias[query, head, key] = features[query, head] . proj[:, distance]     within `rel_extent` keys, and else 0

The bias module's own code runs with the identity for `proj`, and so returns the features. They reach the kernel at the
end of each query, and the kernel works the bias out for one tile at a time.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ringspan.attention.operands import Operands
from ringspan.errors import UnsupportedError
from ringspan.kernels.base import PositionBias, Scoring
from ringspan.nn.intercept import Arguments, Method, intercept_once, swapped
from ringspan_patches.features.recurrent.layers import Recurrent
from ringspan_patches.features.recurrent.recurrences import STAND_INS, Kernel
from ringspan_patches.features.recurrent.scan import Scan
from ringspan_patches.model.attention import DecoderRun, LayerRun, RingConfig, RingMask, current_run
from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.layers import EVERYTHING, CustomAttention, Layer
from ringspan_patches.model.masks import MaskFunction
from ringspan_patches.model.registry import hooked_module, is_stock
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.stand_ins import modelling_files, stand_in

_DISTANCES = "get_relative_distance"  # Inkling 2 makes them once, for all layers
_layer_run: ContextVar["_Biasing | None"] = ContextVar("ringspan_biased_layer", default=None)


class _BiasedAttention(CustomAttention):
    def equip(self, module: Any) -> None:
        bias = _position_bias_of(module)
        intercept_once(module, _layer_forward)
        intercept_once(bias, _features)
        for file in modelling_files(bias):
            if _DISTANCES in file:
                stand_in(file, _DISTANCES, _no_distances)


def _position_bias_of(layer: nn.Module) -> Any:
    return next((child for child in layer.children() if "rel_extent" in vars(child) and hasattr(child, "proj")), None)


def _no_distances(plain: Callable[..., Any], inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> Any:
    return plain(inputs_embeds if current_run.get() is None else inputs_embeds[:, :0], *args, **kwargs)


@torch.compiler.disable
def _layer_forward(layer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    arguments = Arguments(layer, args, kwargs)
    mask = arguments.named.get("attention_mask")
    if not isinstance(mask, RingMask) or mask.owner is None:
        return forward(*args, **kwargs)
    token = _layer_run.set(run := _Biasing(mask.owner, layer))
    try:
        return arguments.call(forward, attention_mask=replace(mask, owner=run))
    finally:
        _layer_run.reset(token)


def _features(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """[rows, heads, tokens, features], in place of the bias."""
    if (run := _layer_run.get()) is None:
        return forward(*args, **kwargs)
    if not (is_stock(run.layer) and is_stock(module)) or hooked_module([module]) or "proj" not in module._parameters:
        raise UnsupportedError(
            f"The ring never builds the bias of {run.names[module]}, so no code of your own can read or change it. "
            "Remove that module's hook or adapter, and leave its forward and its layer's as they are."
        )
    arguments, proj = Arguments(module, args, kwargs), module.proj
    width, zeros = len(proj), torch.zeros_like(run.columns)
    distances = torch.arange(width, device=zeros.device)
    if "relative_distance" in arguments.named:
        each_distance_once = {"relative_distance": zeros[:, None] + distances}
    else:
        each_distance_once = {"query_positions": zeros, "key_positions": -distances}
    identity = torch.eye(width, dtype=proj.dtype, device=proj.device)
    with swapped(module, "proj", identity), swapped(module, "rel_extent", width):
        features = arguments.call(forward, **each_distance_once)
    run.bias = PositionBias.of(proj.detach().T, run.run.batch.slots if isinstance(run.run, Shard) else run.columns)
    return _WithTheTablesGradient.apply(features, proj, run.bias.gradient)


class _WithTheTablesGradient(torch.autograd.Function):
    """The features as they are. When their gradient comes out of the ring, that has summed the table's too."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, proj: Tensor, table_gradient: Tensor) -> Tensor:
        ctx.table_gradient, ctx.dtype = table_gradient, proj.dtype
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        proj_gradient = ctx.table_gradient[:-1].T.to(ctx.dtype, memory_format=torch.contiguous_format, copy=True)
        ctx.table_gradient.zero_()  # for a second backward through the same graph
        return grad, proj_gradient, None


class _Biasing(LayerRun):
    bias: PositionBias

    def __init__(self, run: DecoderRun, layer: Any) -> None:
        super().__init__(run)
        self.layer = layer

    def take_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        others = dict(keywords)
        self._features, self._sinks = others.pop("position_bias"), others.pop("sinks", None)  # one for each query
        return others

    def attend(self, module: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        zero, one = torch.arange(2, device=self.columns.device)
        if not isinstance(self.run, Shard) and mask(zero, zero, zero, one):  # a trial may wait for the device
            raise UnsupportedError(
                f"{self.names[module]} has a position bias, which the ring adds only to causal attention."
            )
        q = operands.q
        extras = [x.transpose(1, 2).to(q.dtype) for x in (self._features, self._sinks) if x is not None]
        bias = replace(self.bias, has_sinks=self._sinks is not None)
        operands = operands._replace(q=self._corrected(torch.cat([q, *extras], dim=3)))
        return self.run.attend(module, mask, operands, replace(scoring, bias=bias))

    def _corrected(self, q: Tensor) -> Tensor:
        """The first Inkling sharpens queries and biases by their index in the row, and has used that in the shard."""
        layer, config = self.layer, self.layer.config
        if not hasattr(layer, "rel_logits_proj") or layer.is_sliding or config.log_scaling_n_floor is None:
            return q
        indices = torch.stack([self.columns, torch.arange(len(self.columns), device=q.device)]).float()
        right, applied = 1 + config.log_scaling_alpha * ((indices + 1) / config.log_scaling_n_floor).clamp(min=1).log()
        return (q * (right / applied)[:, None, None]).to(q.dtype)


def _dynamic_convolution(
    kernel: Kernel, scan: Scan | None, x: Tensor, weight: Tensor, by_token: Tensor, **rest: Any
) -> Tensor:
    """x is [1, channels, local tokens], and the result its transpose. `by_token` is [1, local tokens, heads, width]."""
    if scan is None:
        return x.mT + 0 * by_token.sum((2, 3))[..., None]  # the probe's marks must come through both
    halos = scan.halos(by_token.shape[3] - 1)
    return halos.dropped_from(kernel(halos.added_to(x.mT).mT, weight, halos.spread(by_token), **rest))


class _DepthAttention(Layer):
    """It calls the attention interface for each token by itself, on that token's states from earlier layers."""

    def equip(self, module: Any) -> None:
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = _EagerConfig(module.config, 0)


class _EagerConfig(RingConfig):
    _attn_implementation = "eager"


register_family(
    Family(
        model_types=["inkling_mm_model", "inkling_text", "inkling2_text", "inkling2_loop_text"],
        layers={
            _position_bias_of: _BiasedAttention("adds a position bias to its scores"),
            ".*AttentionResidual": _DepthAttention(EVERYTHING),
            "Inkling.*DynamicShortConvolution": Recurrent(
                STAND_INS | {"dynamic_causal_conv1d_fn": _dynamic_convolution}, EVERYTHING
            ),
        },
    )
)
register_family(
    Family(model_types=["inkling2", "inkling2_loop"], tiny_config={"vision_config": {"text_hidden_size": 64}})
)

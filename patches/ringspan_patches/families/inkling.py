"""The position bias of the Inkling models, which in one process is [heads, tokens, row].

    bias[query, head, key] = features[query, head] . proj[:, distance]     within `rel_extent` keys, and else 0

The bias module's own code runs with the identity for `proj`, and so returns the features. They reach the kernel at the
end of each query, and the kernel works the bias out for one tile at a time.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.errors import UnsupportedError
from ringspan.kernels.base import PositionBias, Scoring
from ringspan.nn.intercept import Arguments, Method, intercept, plain_method, swapped
from ringspan_patches.model.attention import (
    CustomAttention,
    DecoderRun,
    LayerRun,
    RingMask,
    current_run,
    peculiarity_of,
)
from ringspan_patches.model.masks import MaskFunction
from ringspan_patches.model.provenance import TRANSFORMERS, hooked_module, written_by
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.stand_ins import modelling_files, stand_in

_DISTANCES = "get_relative_distance"  # Inkling 2 makes them once, for all layers
_layer_run: ContextVar["_Biasing | None"] = ContextVar("ringspan_biased_layer", default=None)


def intercept_position_biases(modules: Iterable[nn.Module]) -> None:
    for layer in modules:
        module = next((child for child in layer.children() if _is_a_position_bias(child)), None)
        if module is not None and not peculiarity_of(layer):
            intercept(layer, _BiasedLayer())
            intercept(module, _features)
            for file in modelling_files(module):
                if _DISTANCES in file:
                    stand_in(file, _DISTANCES, _no_distances)


def _is_a_position_bias(module: nn.Module) -> bool:
    return "rel_extent" in vars(module) and hasattr(module, "proj")


def _no_distances(plain: Callable[..., Any], inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> Any:
    return plain(inputs_embeds if current_run.get() is None else inputs_embeds[:, :0], *args, **kwargs)


class _BiasedLayer(CustomAttention):
    peculiarity = "adds a position bias to its scores"

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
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
    is_known = all(written_by(plain_method(each), TRANSFORMERS) for each in (run.layer, module))
    if not is_known or hooked_module([module]) or "proj" not in module._parameters:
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

    def attend(self, module: nn.Module, mask: MaskFunction, operands: list[Tensor], scoring: Scoring) -> Tensor:
        zero, one = torch.arange(2, device=self.columns.device)
        if not isinstance(self.run, Shard) and mask(zero, zero, zero, one):  # a trial may wait for the device
            raise UnsupportedError(
                f"{self.names[module]} has a position bias, which the ring adds only to causal attention."
            )
        q, *others = operands
        extras = [x.transpose(1, 2).to(q.dtype) for x in (self._features, self._sinks) if x is not None]
        bias = replace(self.bias, has_sinks=self._sinks is not None)
        return self.run.attend(
            module, mask, [self._corrected(torch.cat([q, *extras], dim=3)), *others], replace(scoring, bias=bias)
        )

    def _corrected(self, q: Tensor) -> Tensor:
        """The first Inkling sharpens queries and biases by their index in the row, and has used that in the shard."""
        layer, config = self.layer, self.layer.config
        if not hasattr(layer, "rel_logits_proj") or layer.is_sliding or config.log_scaling_n_floor is None:
            return q
        indices = torch.stack([self.columns, torch.arange(len(self.columns), device=q.device)]).float()
        right, applied = 1 + config.log_scaling_alpha * ((indices + 1) / config.log_scaling_n_floor).clamp(min=1).log()
        return (q * (right / applied)[:, None, None]).to(q.dtype)

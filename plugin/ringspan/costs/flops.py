"""How much arithmetic a model does. The meter and the planner both count here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.costs.config import active_experts, config_value, head_dims, layer_types

BACKWARD_COST = 2  # in forwards: a product has one gradient for each of its two operands
RESCORING_COST = 0.5  # in forwards: attention's backward computes the scores again, which is one product of two


def flops_per_pair(heads: int, key_dim: int, value_dim: int) -> int:
    """Count the FLOPs in one attention layer's forward for a query and a key that it attends to."""
    return 2 * heads * (key_dim + value_dim)


@dataclass(frozen=True)
class FlopModel:
    """The matrix products of one forward. A multiplication and its addition count as two FLOPs."""

    per_token: int  # in all the layers' weights and the head
    per_pair: int  # in one attention layer, for a query and a key that it sees
    frozen_per_token: int = 0  # the part of `per_token` whose weights get no gradient

    @classmethod
    def of(cls, model: Any, experts_per_token: int | None, heads: int, key_dim: int, value_dim: int) -> "FlopModel":
        """Count a model's FLOPs. Only shapes are read, so `model` may be on the meta device, or sharded."""
        products = _products(model, model.get_input_embeddings(), experts_per_token)
        return cls._summing(products, flops_per_pair(heads, key_dim, value_dim))

    @classmethod
    def of_text(cls, model: Any, decoder: Any) -> "FlopModel":
        """The decoder's weights and the head's, which every token passes. `per_pair` is left at 0."""
        # Another pipeline stage's head has a stand-in here, which may hold a tied weight.
        head = model.get_output_embeddings()
        has_head = head is not None and any(isinstance(module, nn.Linear) for module in head.modules())
        parts = nn.ModuleList([decoder, head] if has_head else [decoder])
        return cls._summing(_products(parts, decoder.get_input_embeddings(), active_experts(decoder.config)), 0)

    @classmethod
    def _summing(cls, products: Iterable[tuple[float, bool]], per_pair: int) -> "FlopModel":
        sizes = list(products)
        frozen = sum(size for size, is_trained in sizes if not is_trained)
        return cls(round(2 * sum(size for size, _ in sizes)), per_pair, round(2 * frozen))

    @property
    def per_trained_token(self) -> int:
        """FLOPs in the forward and backward. For a frozen weight, only the input's gradient is computed."""
        return (1 + BACKWARD_COST) * self.per_token - self.frozen_per_token


def _products(
    module: nn.Module, embeddings: nn.Module, visited: int | None, share: float = 1
) -> Iterator[tuple[float, bool]]:
    """For each weight: how many of its numbers a token is multiplied by, and whether it is trained."""
    if module is embeddings or isinstance(module, nn.Embedding):  # a look-up multiplies nothing
        return
    # These hold all experts' weights, or PEFT's adapters for them, in tensors of any shape.
    if type(module).__name__.endswith(("Experts", "ParamWrapper")) and (experts := getattr(module, "num_experts", 0)):
        share = min(1, (visited or experts) / experts)
    for weight in module.parameters(recurse=False):
        # ZeRO-3 and bitsandbytes keep the true shape beside the weight.
        shape = getattr(weight, "ds_shape", None) or (getattr(weight, "quant_state", None) or weight).shape
        if len(shape) == 2:
            yield share * prod(shape), weight.requires_grad
        elif len(shape) == 3:  # [experts, ...], or a convolution's [channels, ...]
            used = shape[0] if isinstance(module, nn.Conv1d) else visited or shape[0]
            yield used * prod(shape[1:]), weight.requires_grad
    for name, child in module.named_children():
        if name != "original_module":  # PEFT runs its copy of that
            yield from _products(child, embeddings, visited, share)


def flops_per_sequence(model: Any, decoder: Any) -> Callable[[Tensor], Tensor]:
    """A function from lengths to the FLOPs of each sequence, forward and backward."""
    config, per_token = decoder.config, FlopModel.of_text(model, decoder).per_trained_token
    heads = config_value(config, "num_attention_heads")
    per_pair = (1 + BACKWARD_COST) * flops_per_pair(heads, *head_dims(config)) if heads else 0
    window, chunk = config_value(config, "sliding_window"), config_value(config, "attention_chunk_size")
    layers = Counter(layer_types(config))

    def pairs(kind: str, lengths: Tensor) -> Tensor:
        if kind in ("linear_attention", "mamba", "conv", "mlp", "moe"):
            return torch.zeros_like(lengths)
        if kind == "chunked_attention" and chunk:
            return (lengths // chunk * chunk**2 + (lengths % chunk) ** 2) / 2
        seen = lengths.clamp(max=window) if kind == "sliding_attention" and window else lengths
        return seen * (lengths - seen / 2)

    return lambda lengths: per_token * lengths + per_pair * sum(n * pairs(kind, lengths) for kind, n in layers.items())


def flops_per_token(model: Any) -> Callable[[Tensor], float]:
    """Count a model's FLOPs from its config. `Progress` and `Meter` count it by themselves on a ring.

    Only what a token needs counts: the keys that it sees, the experts that it visits and the gradients of weights
    that are trained, without any recompute.

    Args:
        model: The full transformers model with its adapters, before `parallelize` or `pipeline` has sharded it.

    Returns:
        A function from a batch's position IDs, of any shape, to the mean FLOPs of one of its tokens,
        forward and backward. Pass its result to `Progress.step`.
    """
    config = model.config.get_text_config()
    per_pair = flops_per_pair(config_value(config, "num_attention_heads"), *head_dims(config))
    per_token = FlopModel.of_text(model, model.get_decoder()).per_trained_token
    window, chunk = config_value(config, "sliding_window"), config_value(config, "attention_chunk_size")
    selected, layers = config_value(config, "index_topk"), Counter(layer_types(config))

    def keys_seen(kind: str, positions: Tensor) -> Tensor:
        if kind == "chunked_attention" and chunk:
            return positions % chunk + 1
        if kind == "linear_attention" or not kind.endswith("attention"):
            return torch.zeros_like(positions)
        most = window if kind == "sliding_attention" else selected
        return (positions + 1).clamp(max=most) if most else positions + 1

    def count(positions: Tensor) -> float:
        pairs = sum(number * keys_seen(kind, positions.float()).mean().item() for kind, number in layers.items())
        return per_token + (1 + BACKWARD_COST) * per_pair * pairs

    return count

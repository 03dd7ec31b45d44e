"""Reading the planner's `Shape` from a transformers config."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.costs.config import active_experts, config_value, expert_count, head_dims, layer_types
from ringspan.costs.flops import FlopModel
from ringspan.costs.hardware import GPUS_PER_MACHINE
from ringspan.errors import UnsupportedError
from ringspan.planner.recurrences import read_recurrence
from ringspan.planner.shape import Experts, Limits, Mlp, Shape, Weights
from ringspan_patches.features.latent.route import latent_shape
from ringspan_patches.model.embeddings import check_positions
from ringspan_patches.model.family import is_decoder, refuse_unsupported
from ringspan_patches.model.locate import path_to_decoder
from ringspan_patches.parallel.experts.stacks import Stack, find_stacks
from ringspan_patches.parallel.pipeline.stage import StageLayers
from ringspan_patches.parallel.tensor_parallel import read_plan
from ringspan_patches.verify.models import auto_class

_INDEXED = ("indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention")
_QUERY_PROJECTIONS = ("q_proj", "q_b_proj", "qkv_proj", "query_key_value")
# The tensors that an MLP without a gate holds, by its activation. One that takes several steps keeps their results.
_PLAIN_MLP_TENSORS = {"gelu": 3, "gelu_pytorch_tanh": 3, "relu": 3, "silu": 3, "gelu_new": 7}
# PEFT's "all-linear" adapts experts that were once linear layers, and gives two fused ones twice the rank.
_EXPERT_RANKS = {"gate_up_proj": 2, "down_proj": 1}


def read_shape(config: Any, longest_document: int = 1) -> Shape:
    """Read a model's shape. It is built on the meta device, so nothing is downloaded or allocated."""
    refuse_unsupported(config)
    if not is_decoder(config) or not (is_causal_lm(config) or type(config) in auto_class(config)._model_mapping):
        raise UnsupportedError(
            f"{config.model_type} trains on the ring, but the planner can count only language models that are one "
            "stack of layers, so try a cp size on a few steps instead."
        )
    with torch.device("meta"):
        auto = AutoModelForCausalLM if is_causal_lm(config) else auto_class(config)
        model = auto.from_config(config, trust_remote_code=False)
    decoder = path_to_decoder(model)[-1]  # a vision encoder has weights to store, but the row does not pass through it
    _check_learned_positions(decoder, longest_document)
    text, layers = decoder.config.get_text_config(), _layers(decoder)
    if not layers or not (heads := config_value(text, "num_attention_heads")) or not (masks := _masks(text)):
        raise ValueError(f"{config.model_type} has no attention layers that the planner could count.")
    width, layer = text.hidden_size, max(layers, key=_count)
    head_dim, value_dim = head_dims(text)
    norms = [module for module in layer.children() if type(module).__name__.endswith("Norm")]
    named = [(name.rpartition(".")[2], module) for name, module in decoder.named_modules()]

    splits = _Splits(model, decoder, heads)
    experts = _experts(text, splits.stacks, layers)
    recurrence, caveats = read_recurrence(layers)
    kinds = set(layer_types(text))
    is_indexed = not kinds.isdisjoint(_INDEXED)
    if is_indexed:
        caveats.append("Layers with an indexer are counted as full attention, so both time and memory are rough.")
    if not recurrence and "linear_attention" in kinds:
        caveats.append("Layers with linear attention are counted as full attention, so their memory is rough.")
    if experts and not splits.stacks:
        caveats.append("These experts are not stacked as most models' are, so their memory is a rough estimate.")
    mlp_width = _mlp_width(text, named) if not experts or experts.layers < len(layers) else 0
    inside = {weight for each in _layers(model) for weight in each.parameters()}
    flops = FlopModel.of(decoder, experts and experts.per_token, heads, head_dim, value_dim)
    return Shape(
        all_layers=splits.weights(inside),
        largest_layer=splits.weights(layer.parameters()),
        outer=splits.weights(set(model.parameters()) - inside)._replace(adapted=0, linear=0),
        layers=text.num_hidden_layers,
        vocabulary=text.vocab_size,
        width=width,
        mlp_width=mlp_width,
        mlp=_mlp(text, layers, mlp_width),
        heads=heads,
        kv_heads=_kv_heads(text) or heads,
        head_dim=head_dim,
        value_dim=value_dim,
        norms=max(2, len(norms)),
        head_norms=any(name == "q_norm" for name, _ in named),
        wide_norms=any(_saved_fp32_copies(norm, width) > 1 for norm in norms),
        fused_norms=bool(norms) and all(type(norm) in (nn.LayerNorm, nn.RMSNorm) for norm in norms),
        gated_attention=any(name == "q_proj" and _outputs(each) == 2 * heads * head_dim for name, each in named),
        masks=masks,
        positions=config_value(text, "max_position_embeddings"),
        flops=replace(flops, per_token=flops.per_token + 2 * text.vocab_size * width),  # with the head
        caveats=caveats,
        latent=next((latent_shape(each) for each in model.modules() if hasattr(each, "expand_kv")), None),
        experts=experts,
        recurrence=recurrence,
        limits=splits.limits(len(layers), head_parallel=not is_indexed),  # last, because it cuts the model up
    )


def is_causal_lm(config: Any) -> bool:
    """Whether `AutoModelForCausalLM` builds it. It builds only some of the vision-language models."""
    return type(config) in AutoModelForCausalLM._model_mapping


def _check_learned_positions(decoder: nn.Module, tokens: int) -> None:
    try:
        check_positions({module: name for name, module in decoder.named_modules()}, torch.tensor(tokens - 1))
    except ValueError as error:
        raise UnsupportedError(f"{error} For sequences of several documents, give --docs.") from None


class _Splits:
    """What ringspan's own tp, pp and expert parallelism would do with this model, or refuse."""

    def __init__(self, model: Any, decoder: nn.Module, heads: int) -> None:
        self._model = model
        sizes = [size for size in range(2, GPUS_PER_MACHINE + 1) if not heads % size]
        plans = {size: _unless_refused(read_plan, model, size) for size in sizes}
        self._tp_sizes = [size for size, plan in plans.items() if plan and _shares_out_heads(plan, decoder)]
        plan: dict[nn.Module, str] = next(filter(None, plans.values()), {})
        self._by_tp = {x for module, style in plan.items() if "wise" in style for x in module.parameters()}
        self.stacks: list[Stack] = _unless_refused(find_stacks, decoder, 1) or []
        self._by_experts = {weight for stack in self.stacks for weight in stack.experts.parameters()}
        self._expert_ranks = {
            weight: _EXPERT_RANKS.get(name)
            for stack in self.stacks
            if not stack.goes_by_place and not getattr(stack.experts, "is_transposed", False)
            for name, weight in stack.experts.named_parameters()
        }
        self._linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}

    def weights(self, parameters: Iterable[nn.Parameter]) -> Weights:
        counts: Counter[str] = Counter()
        for weight in parameters:
            kind = "experts" if weight in self._by_experts else "split" if weight in self._by_tp else "whole"
            counts[kind] += weight.numel()
            counts["adapted"] += sum(weight.shape) * (weight in self._linear)
            counts["linear"] += weight.numel() * (weight in self._linear and kind != "experts")
            if ranks := self._expert_ranks.get(weight):
                counts["adapted_experts"] += ranks * len(weight) * sum(weight.shape[1:])
        return Weights(**counts)

    def limits(self, layers: int, head_parallel: bool) -> Limits:
        experts = self.stacks[0].count if self.stacks else 1
        by_experts = tuple(size for size in range(1, experts + 1) if not experts % size)
        stage = _unless_refused(StageLayers, self._model, 0, 2, torch.bfloat16)
        return Limits((1, *self._tp_sizes), by_experts, layers if stage else 1, head_parallel)


def _shares_out_heads(plan: dict[nn.Module, str], decoder: nn.Module) -> bool:
    """Whether a tp plan splits attention by heads, as the estimates assume. Some all-gather the queries."""
    styles = {plan.get(module) for name, module in decoder.named_modules() if name.endswith(_QUERY_PROJECTIONS)}
    return "colwise" in styles


def _unless_refused(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (UnsupportedError, ValueError):
        return None


def _experts(config: Any, stacks: list[Stack], layers: list[Any]) -> Experts | None:
    if not (per_token := active_experts(config)):
        return None
    if not stacks:
        width = config_value(config, "moe_intermediate_size", "intermediate_size")
        return Experts(len(layers), per_token, width, 0, kept=4) if width and expert_count(config) else None
    stack, hidden = stacks[0], config.hidden_size
    width = _count(stack.experts) // (3 * stack.count * hidden)
    shared = sum(_count(each) for name, each in stack.block.named_children() if name.startswith("shared"))
    clamps = hasattr(stack.experts, "limit")  # a clamped activation takes several steps, and saves each result
    idle = (stack.count - per_token) * stack.goes_by_place
    return Experts(len(stacks), per_token, width, shared // (3 * hidden), 8 if clamps else 4, idle)


@torch.enable_grad()
def _saved_fp32_copies(norm: nn.Module, width: int) -> int:
    """Count the fp32 tensors of its input's size that a norm in bf16 saves for the backward, on the meta device."""
    weights = {name: weight.bfloat16() for name, weight in norm.named_parameters()}
    width = next((weight.shape[-1] for weight in weights.values() if weight.ndim), width)
    x = torch.empty(1, 2, width, dtype=torch.bfloat16, device="meta", requires_grad=True)
    saved: list[torch.Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        torch.func.functional_call(norm, weights, x)
    return len({each for each in saved if each.dtype == torch.float32 and each.numel() == x.numel()})


def _kv_heads(config: Any) -> int | None:
    """Return the K/V heads that attention gets. `new_decoder_architecture` repeats K and V for each query head."""
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    return config_value(config, "num_key_value_heads")


def _mlp_width(config: Any, named: list[tuple[str, nn.Module]]) -> int:
    """Return the MLP's width, from the layers if possible: some models derive it from the config's value."""
    built = [_outputs(module) for name, module in named if name in ("up_proj", "w3")]
    return (
        max(built, default=0)
        or config_value(config, "intermediate_size", "ffn_dim", "n_inner")
        or 4 * config.hidden_size
    )


def _mlp(config: Any, layers: list[nn.Module], inner: int) -> Mlp:
    """Tell a plain MLP, with one matrix up and one down, from a gated one, with a second or a doubled one up."""
    shapes = (Counter(tuple(weight.shape) for weight in layer.parameters()) for layer in layers)
    if not any(each[inner, config.hidden_size] == each[config.hidden_size, inner] == 1 for each in shapes):
        return Mlp()
    activation = config_value(config, "hidden_act", "activation_function", "activation")
    return Mlp(matrices=2, tensors=_PLAIN_MLP_TENSORS.get(activation, 5))


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _outputs(module: nn.Module) -> int:
    return getattr(module, "out_features", 0)


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _masks(config: Any) -> dict[tuple[str, int], int]:
    window, chunk = config_value(config, "sliding_window"), config_value(config, "attention_chunk_size")
    kinds = dict.fromkeys(("full_attention", "attention", "hybrid", *_INDEXED), ("full", 0))
    kinds |= dict.fromkeys(("sliding_attention", "hybrid_sliding"), ("sliding", window or 0))
    kinds["chunked_attention"] = ("chunked", chunk or 0)
    return Counter(kinds[kind] for kind in layer_types(config) if kind in kinds)

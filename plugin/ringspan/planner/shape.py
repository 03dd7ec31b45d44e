"""The few numbers of a model that decide its memory and work."""

from dataclasses import dataclass
from typing import NamedTuple

from ringspan.costs.flops import FlopModel
from ringspan.costs.latent import LatentLayer


class Weights(NamedTuple):
    """Counts of parameters, by what can split them."""

    split: int = 0  # by tp
    experts: int = 0  # by expert_parallel
    whole: int = 0  # by neither
    adapted: int = 0  # LoRA's for each unit of its rank, on all linear layers. They are not part of the others.
    adapted_experts: int = 0  # the same on the experts
    linear: int = 0  # those of `split` and `whole` that are in linear layers, which QLoRA stores in 4 bits

    def on_a_rank(self, tp: int = 1, expert_parallel: int = 1) -> float:
        """Count the parameters on one rank after FSDP's all-gather."""
        return self.split / tp + self.experts / expert_parallel + self.whole


class Mlp(NamedTuple):
    """An MLP's tensor counts. A gated one holds both projections, the activation, the product and two gradients."""

    matrices: int = 3
    tensors: int = 6  # of its inner width, at the fullest moment of its backward


class Experts(NamedTuple):
    """The routed experts of one layer."""

    layers: int  # that have them
    per_token: int
    width: int  # of one expert's MLP
    shared_width: int  # of the MLP that all tokens visit besides
    kept: int  # tensors of `width` that an expert's activation keeps for the backward
    idle: int = 0  # experts that a token did not choose, but that a dense dispatch runs on zeros, and never in tiles

    def run_per_token(self, expert_parallel: int) -> int:
        return self.per_token + self.idle * (expert_parallel == 1)


class RecurrentLayer(NamedTuple):
    """A layer that mixes tokens without attention, in bytes for each token, with transformers' own torch kernels."""

    kept: int  # for the backward
    relayed: int = 0  # more, on a ring
    in_backward: int = 0  # more, while it is differentiated
    beside_attention: bool = False  # in one layer
    is_alone: bool = False  # in a layer that has no MLP


class Limits(NamedTuple):
    """The tp, pp, expert and head parallelism that ringspan supports for this model."""

    tp: tuple[int, ...] = (1,)
    expert_parallel: tuple[int, ...] = (1,)
    stages: int = 1  # the most
    head_parallel: bool = True


@dataclass(frozen=True)
class Shape:
    all_layers: Weights
    largest_layer: Weights
    outer: Weights  # outside the layers
    layers: int
    vocabulary: int
    width: int
    mlp_width: int  # 0 if all layers have experts
    mlp: Mlp
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    norms: int  # in a layer, on the hidden states
    head_norms: bool  # on queries and keys
    wide_norms: bool  # they scale in fp32, and so keep a second copy in it
    fused_norms: bool  # they are torch's own, and keep nothing but their input
    gated_attention: bool  # its output is multiplied by a gate, which comes with the queries
    masks: dict[tuple[str, int], int]  # attention layers by ("full", 0), ("sliding", window) or ("chunked", size)
    positions: int | None  # the most that the config allows
    flops: FlopModel
    limits: Limits
    caveats: list[str]  # for the reader of a report
    latent: LatentLayer | None = None
    experts: Experts | None = None
    recurrence: RecurrentLayer | None = None

    @property
    def parameters(self) -> int:
        return int(self.all_layers.on_a_rank() + self.outer.on_a_rank())

    @property
    def attention_layers(self) -> int:
        return sum(self.masks.values())

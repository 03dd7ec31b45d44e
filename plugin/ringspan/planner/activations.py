"""The most that one layer holds on a rank while it is recomputed and differentiated, its input included.

A layer is a *mixer*, which is attention or a recurrence, and then an MLP or experts. The backward meets them in
reverse, so the second runs beside all that the first has kept:

    bytes      ___ MLP ___
             /             \\    ___ mixer ___
    ________/  mixer keeps   \\_/               \\____      time
"""

from math import floor, log2
from typing import NamedTuple

from ringspan.attention.ring import MOST_KEPT_QUERIES
from ringspan.kernels.base import MOST_VALUES
from ringspan.planner.job import BF16, FP32, Job, Setup
from ringspan.planner.shape import Experts, RecurrentLayer


class MixerMemory(NamedTuple):
    kept: float  # for the backward
    most: float  # while it is differentiated, with those


class Layer:
    """One layer's activation memory. Sizes are bytes in bf16, for this rank's tokens and heads."""

    def __init__(self, job: Job, setup: Setup, tokens: int, sends_latent: bool) -> None:
        self.shape, self.setup, self.options, self.tokens = job.shape, setup, setup.options, tokens
        self.trains_weights, self.sends_latent = not job.training.lora, sends_latent
        shape, options = job.shape, setup.options
        self.hidden = self._size(shape.width)
        self.q, self.out = (self._size(shape.heads * dim / setup.tp) for dim in (shape.head_dim, shape.value_dim))
        self.kv = self._size(shape.kv_heads * (shape.head_dim + shape.value_dim) / setup.tp)
        self.passes = passes_over_heads(job, setup)
        # A norm keeps its input. Outside tiles and torch's own kernels, that is a copy in fp32, with the result.
        self.norm_copies = not (options.tile_tokens or shape.fused_norms)
        self.norm = 2 + (2 if shape.wide_norms else self.trains_weights) if self.norm_copies else 1
        self.tile_share = min(1, (options.tile_tokens or tokens) / tokens)
        parks = options.offload and self.passes > 1 and self.q > MOST_KEPT_QUERIES
        self.parked = (self.q + self.out + self.kv) * parks  # on the host, while the MLP is differentiated

    def most(self) -> float:
        mixers, recurrence = self._mixers(), self.shape.recurrence
        # The layer's input and its output's gradient, and the first norm with its output.
        first = (3 + self.norm * self.norm_copies) * self.hidden
        later_norms = ((self.shape.norms - 1) * self.norm + 1) * self.hidden
        in_norm = 8 * self.hidden * self.norm_copies
        in_mlp = max(self._mlp(self.shape.mlp_width), self._experts(self.shape.experts), in_norm)
        if recurrence and recurrence.is_alone:
            return first + max(in_mlp, *(max(mixer.most, mixer.kept + in_norm) for mixer in mixers))
        return first + max(max(mixer.most, mixer.kept + later_norms + in_mlp) for mixer in mixers)

    def kept(self) -> float:
        """What the largest layer saves for the backward if it is neither checkpointed nor tiled."""
        shape = self.shape
        in_mlp = (shape.mlp.tensors - 2) * self._size(shape.mlp_width / self.setup.tp)  # but for two gradients
        if experts := shape.experts:
            each = 2 * shape.width + experts.kept * experts.width  # an expert's copy of the token, and its result
            routed = experts.run_per_token(self.options.expert_parallel) * each
            in_mlp = max(in_mlp, self._size(routed + 4 * experts.shared_width + shape.width))
        return shape.norms * (self.norm + 1) * self.hidden + max(mixer.kept for mixer in self._mixers()) + in_mlp

    def _mixers(self) -> list[MixerMemory]:
        attention = self._latent_attention() if self.sends_latent else self._attention()
        if not (recurrence := self.shape.recurrence):
            return [attention]
        recurrent = self._recurrence(recurrence)
        if recurrence.beside_attention:
            return [MixerMemory(attention.kept + recurrent.kept, attention.kept + recurrent.most)]
        return [attention, recurrent]

    def _size(self, width: float) -> float:
        return BF16 * self.tokens * width

    def _attention(self) -> MixerMemory:
        q, kv, out, passes, ring = self.q, self.kv, self.out, self.passes, self.setup.ring
        kept = self.norm * (q + kv / 2) * self.shape.head_norms + q + kv + out + 3 * out * self.shape.gated_attention
        in_rope = kept + 2 * q
        kept += out * (self.options.head_parallel > 1) - self.parked  # the output by heads, and by tokens
        # Ranks that outnumber the K/V heads each get a copy of one.
        kv *= max(1, self.options.head_parallel * self.setup.tp / self.shape.kv_heads)
        # The kernel's results and workspace. A ring adds sums of dQ, dK and dV in fp32, and its pool of buffers.
        per_query_head = 2 * q * (self.shape.kv_heads < self.shape.heads)
        working = per_query_head + (3 * q + kv if ring == 1 else 4 * q + (6 if ring == 2 else 8) * kv)
        in_attention = kept + out + (working + self.parked + (q + kv) * (passes - 1)) / passes
        return MixerMemory(kept + out * (passes > 1), max(in_rope, in_attention))

    def _latent_attention(self) -> MixerMemory:
        """Estimate latent attention's memory. K and V exist only inside it, for one block at a time."""
        q, out, passes = self.q, self.out, self.passes
        assert self.shape.latent
        latents = 4 * self._size(3 * self.shape.latent.latent_dim)  # the queries' is about twice the keys'
        kept = latents + q + out * (1 + (passes > 1) + (self.options.head_parallel > 1)) - self.parked
        in_projections = kept + self.parked + 2 * (q + self.hidden)  # dQ, and its copy for the projection
        expanded, sums = q + 2 * out, 4 * q + 2 * out
        # A call has operands that are padded to one width, results and workspace. On a ring, it has half a block's.
        call_share = min(1 if self.setup.ring == 1 else 0.5, self._most_in_a_call())
        working = expanded + 8 * q * call_share + (0 if call_share == 1 else sums)
        in_attention = kept + out + (working + self.parked + q * (passes - 1)) / passes
        return MixerMemory(kept, max(in_projections, in_attention))

    def _most_in_a_call(self) -> float:
        """The share of its queries that the executor gives a kernel at once."""
        queries = self.tokens * self.options.head_parallel
        values_per_query = self.q / BF16 / self.passes / queries
        return 2 ** floor(log2(MOST_VALUES / values_per_query)) / queries

    def _recurrence(self, recurrence: RecurrentLayer) -> MixerMemory:
        kept = self.tokens * (recurrence.kept + recurrence.relayed * (self.setup.cp > 1))
        return MixerMemory(kept, kept + self.tokens * recurrence.in_backward)

    def _mlp(self, width: int) -> float:
        split = width / self.setup.tp
        matrices, tensors = self.shape.mlp
        return tensors * self._size(split) * self.tile_share + self._around_tiles(matrices * self.shape.width * split)

    def _experts(self, experts: Experts | None) -> float:
        """Estimate the experts' memory. Each of a token's experts gets a copy of it, and returns one."""
        if experts is None:
            return 0
        size = self.options.expert_parallel
        per_token = experts.run_per_token(size)
        tile_share = self.tile_share if per_token == experts.per_token else 1
        inner, copies = (self._size(per_token * width) for width in (experts.width, self.shape.width))
        in_activation = copies + (experts.kept + 2) * inner
        in_sum = (3 if experts.idle else 4) * copies + experts.kept * inner
        # Tokens travel to each rank that has one of their experts. Routing is taken to be even.
        sent = 2 * self.hidden * min(per_token, size) * (size > 1)
        shared = 4 * self._size(experts.shared_width) * (not self.options.tile_tokens)
        weights = self.shape.largest_layer.experts / size
        one_tiles_gradient = BF16 * weights * (tile_share < 1 and self.trains_weights)
        # PEFT adds its adapters to a copy of the experts, and makes that copy's gradient one matrix at a time.
        adapted = 4 / 3 * BF16 * weights * bool(self.shape.largest_layer.adapted_experts and not self.trains_weights)
        working = (max(in_activation, in_sum) + sent) * tile_share + shared + adapted
        return max(working + self._around_tiles(weights) + one_tiles_gradient, self._mlp(experts.shared_width))

    def _around_tiles(self, weights: float) -> float:
        """The weights' gradients, which tiles sum in fp32, and the result that tiles fill."""
        gradients = weights * (FP32 if self.tile_share < 1 else BF16) * self.trains_weights
        return gradients + self.hidden * bool(self.options.tile_tokens)


def passes_over_heads(job: Job, setup: Setup) -> int:
    kv_heads = max(1, job.shape.kv_heads // (setup.tp * setup.options.head_parallel))
    return -(-kv_heads // (setup.options.tile_kv_heads or kv_heads))

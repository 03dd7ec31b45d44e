"""The seconds of a training step on the busiest rank, by what they are spent on.

The ring's transfers hide behind attention, and those of the weights behind all arithmetic that leaves the link free.
Everything else is counted in full.
"""

from dataclasses import dataclass

from ringspan.costs.flops import BACKWARD_COST, RESCORING_COST
from ringspan.planner import weights
from ringspan.planner.activations import passes_over_heads
from ringspan.planner.job import BF16, Job, Setup
from ringspan.planner.memory import checkpoint_bytes
from ringspan.planner.work import Work, kv_bytes, load_of, sends_latent

_BYTE = 200  # FLOPs that take as long as moving one byte through a GPU's memory
_LAUNCH = 20e-6  # seconds that a kernel call or a message costs, however small
_CPU_ADAM = 5e8  # parameters that one rank's share of the host updates in a second


@dataclass(frozen=True)
class Timing:
    kinds: dict[str, float]  # seconds
    tokens_per_second: float  # to three digits: a finer difference must not decide between setups
    mfu: float

    @property
    def seconds(self) -> float:
        return sum(self.kinds.values())


def estimate_time(job: Job, setup: Setup, work: Work, length: int, packed: bool = False) -> Timing:
    """Estimate a step's time. `work` is that of a ring of `setup.ring`. `packed` may mean another kernel."""
    row, hardware, microbatches = _Row(job, setup, work, length, packed), job.hardware, setup.microbatches
    in_weights, in_attention, on_the_ring = row.in_weights(), row.in_attention(), row.on_the_ring()
    sent, rate = weights.traffic(job, setup), hardware.collective_bytes_per_second(setup.shards, stride=setup.tp)
    sharding = sent.per_microbatch / rate
    hidden_behind = in_weights + max(0.0, in_attention - on_the_ring)
    first_and_last = sharding / job.shape.layers  # no layer runs beside the first gather and the last reduction
    per_row = {
        "weights' arithmetic": in_weights,
        "attention": in_attention,
        "waiting for the ring": max(0.0, on_the_ring - in_attention),
        "waiting for weights and gradients": max(first_and_last, sharding - hidden_behind),
        "head parallelism": row.trading_heads(),
        "tensor parallelism": row.summing_over_tp(),
        "expert parallelism": row.visiting_experts(),
        "offload": row.offloading(),
    }
    kinds = {kind: microbatches * seconds for kind, seconds in per_row.items()}
    kinds["waiting for other stages"] = (setup.pp - 1) * sum(per_row.values())
    kinds["waiting for weights and gradients"] += sent.per_step / rate
    if job.training.zero_offload:
        updated = weights.of_a_stage(job, setup).trained / setup.shards
        kinds["offload"] += sent.host / hardware.host_bytes_per_second + updated / _CPU_ADAM

    seconds = sum(kinds.values())
    peak = seconds * setup.gpus * hardware.gpu.tflops * 1e12
    return Timing(kinds, float(f"{setup.rows * length / seconds:.3g}"), setup.rows * row.needed_flops() / peak)


class _Row:
    """The seconds that one micro-batch takes on one stage, forward and backward."""

    def __init__(self, job: Job, setup: Setup, work: Work, length: int, packed: bool) -> None:
        self.job, self.shape, self.hardware = job, job.shape, job.hardware
        self.setup, self.options, self.work, self.length, self.packed = setup, setup.options, work, length, packed
        self.tokens, self.load = length / setup.cp, load_of(work, job.shape, setup, length)
        self.latent = sends_latent(job, setup, self.load)
        self.layers = weights.layers_per_stage(job, setup)
        self.attention_layers = job.shape.attention_layers * self.layers / job.shape.layers
        self.backward = 1 if job.training.lora else BACKWARD_COST  # a frozen weight gets no gradient
        # A router's loss over several micro-batches needs the experts counted first.
        counting = bool(job.training.pipeline and job.shape.experts and setup.microbatches > 1)
        self.forwards = 2 + counting  # checkpointing runs one more
        self.ring_forwards = self.forwards - self.options.keep_attention

    def needed_flops(self) -> float:
        """The FLOPs that MFU counts: those of all ranks, without any recompute."""
        pairs = sum(self.work.pairs) / len(self.work.pairs) * self.setup.ring
        flops = self.shape.flops
        return (1 + self.backward) * flops.per_token * self.length + (1 + BACKWARD_COST) * flops.per_pair * pairs

    def in_weights(self) -> float:
        shape, tp, stage_share = self.shape, self.setup.tp, self.layers / self.shape.layers
        head = 2 * shape.vocabulary * shape.width
        in_layers = shape.flops.per_token - head - 2 * shape.all_layers.split * (1 - 1 / tp)
        flops = (1 + self.backward) * head / tp
        if experts := shape.experts:
            idle = experts.run_per_token(self.options.expert_parallel) - experts.per_token
            one_expert = 2 * 3 * shape.width * experts.width * experts.layers
            in_layers += one_expert * idle
            if self.job.training.lora and shape.all_layers.adapted_experts:  # PEFT needs their weights' gradients
                flops += one_expert * experts.per_token * stage_share
        flops += (self.forwards + self.backward) * in_layers * stage_share
        # Norms and residuals are not split, so with tp each rank repeats them: some 300 bytes for each feature.
        flops += _BYTE * 300 * shape.width * self.layers * (1 - 1 / tp)
        return self.tokens * flops / self.hardware.flops_per_second + self._in_tiles()

    def _in_tiles(self) -> float:
        """Time the overhead of tiles: each adds its weights' gradients to a sum in fp32, and launches kernels."""
        if not self.options.tile_tokens:
            return 0
        tiles = -(-self.tokens // self.options.tile_tokens)
        trained = weights.count(self.shape.largest_layer, self.job, self.setup, gathered=True).trained
        summing = _BYTE * 10 * trained * (tiles - 1) / self.hardware.flops_per_second
        return self.layers * (summing + 10 * _LAUNCH * tiles)

    def in_attention(self) -> float:
        shape, setup, load = self.shape, self.setup, self.load
        flops = (self.ring_forwards + BACKWARD_COST + RESCORING_COST) * load.pairs * shape.flops.per_pair
        if self.latent and shape.latent:
            flops += shape.latent.expansion_flops(load, self.ring_forwards)
        # For each block that arrives, its share of the output and of dQ is merged: about ten passes over q.
        blocks = min(setup.ring - 1, load.fetched * self.options.head_parallel * setup.ring / self.length)
        flops += _BYTE * 10 * BF16 * self.tokens * shape.heads * shape.head_dim * blocks
        calls = (self.ring_forwards + 1) * setup.ring * passes_over_heads(self.job, setup)
        rate = self.hardware.attention_flops_per_second(self.packed)
        return self.attention_layers * (flops / setup.tp / rate + _LAUNCH * calls)

    def on_the_ring(self) -> float:
        tokens = (self.ring_forwards + 1) * max(self.work.fetched) + max(self.work.returned)
        received = tokens * kv_bytes(self.shape, self.setup, self.latent) / self.options.head_parallel
        return (
            received * self.layers / self.shape.layers / self.hardware.bytes_per_second(self.setup.cp * self.setup.tp)
        )

    def trading_heads(self) -> float:
        """Time the Ulysses all-to-alls of q, k, v and the output, in each forward and in the backward."""
        shape, size = self.shape, self.options.head_parallel
        token = BF16 * shape.heads * (shape.head_dim + shape.value_dim) / self.setup.tp
        token += kv_bytes(shape, self.setup, self.latent)
        # Each is also copied into the order in which it leaves, and out of that in which it arrives.
        seconds_per_byte = (1 - 1 / size) / self.hardware.bytes_per_second(size * self.setup.tp)
        seconds_per_byte += 4 * _BYTE / self.hardware.flops_per_second * (size > 1)
        return (self.forwards + 1) * self.attention_layers * self.tokens * token * seconds_per_byte

    def summing_over_tp(self) -> float:
        """Two all-reduces of the hidden states in a layer's forward, and two in its backward. Logits are gathered."""
        tp = self.setup.tp
        numbers = (self.forwards + 1) * 2 * 2 * self.layers * self.shape.width + self.shape.vocabulary
        return BF16 * self.tokens * numbers * (1 - 1 / tp) / self.hardware.collective_bytes_per_second(tp)

    def visiting_experts(self) -> float:
        """Time the experts' all-to-alls. A token goes once to each other rank with one of its experts, and back."""
        experts, size = self.shape.experts, self.options.expert_parallel
        if experts is None or size == 1:
            return 0
        ranks = (size - 1) * (1 - (1 - 1 / size) ** experts.per_token)
        trips = 2 * (self.forwards + 1) * experts.layers * self.layers / self.shape.layers
        rate = self.hardware.bytes_per_second(size * self.setup.tp)
        return trips * (ranks * BF16 * self.tokens * self.shape.width / rate + 10 * _LAUNCH)

    def offloading(self) -> float:
        copied = 2 * self.layers * checkpoint_bytes(self.job, self.setup, self.tokens) * self.options.offload
        return copied / self.hardware.host_bytes_per_second

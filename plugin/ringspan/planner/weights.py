"""The bytes of weights, gradients and optimizer state: those that a rank stores, gathers and sends."""

from typing import NamedTuple

from ringspan.planner.job import BF16, FP32, OPTIMIZERS, Job, Setup
from ringspan.planner.shape import Weights

LIVE_UNDER_ZERO_3 = 10**9  # DeepSpeed's default for the parameters that it keeps gathered
_BUCKET_UNDER_ZERO_0 = 5 * 10**8  # gradients in one all-reduce, which no config changes
_NF4, _NF4_SCALE = 0.5, FP32 / 64  # bytes for each weight. 64 share a scale, and the scales are never sharded.


class Counts(NamedTuple):
    """Parameters on one rank, before FSDP or ZeRO shards them."""

    frozen: float
    trained: float
    quantized: float = 0  # of the frozen ones

    @property
    def total(self) -> float:
        return self.frozen + self.trained

    @property
    def gathered_bytes(self) -> float:
        return BF16 * (self.total - self.quantized) + _NF4 * self.quantized


class Stored(NamedTuple):
    """Bytes that stay from step to step."""

    weights: float
    optimizer_state: float
    gradients: float  # those of an earlier micro-batch
    on_the_host: float = 0


def count(weights: Weights, job: Job, setup: Setup, gathered: bool = False) -> Counts:
    """Count a rank's frozen and trained parameters. `gathered` leaves out the experts of other ranks."""
    expert_parallel = setup.options.expert_parallel if gathered else 1
    held = weights.on_a_rank(setup.tp, expert_parallel)
    adapters = job.training.lora * (weights.adapted + weights.adapted_experts / expert_parallel)
    quantized = weights.linear * (job.training.dtype == "nf4")
    return Counts(held, adapters, quantized) if job.training.lora else Counts(0, held)


def of_a_stage(job: Job, setup: Setup, gathered: bool = False) -> Counts:
    """Count the parameters of the fullest pipeline stage, with the embeddings or the head and any spare layer."""
    shape = job.shape
    layers, outer = (count(weights, job, setup, gathered) for weights in (shape.all_layers, outer_weights(job, setup)))
    share = layers_per_stage(job, setup) / shape.layers
    return Counts(*(share * inside + outside for inside, outside in zip(layers, outer, strict=True)))


def outer_weights(job: Job, setup: Setup) -> Weights:
    return job.shape.outer if setup.pp == 1 else Weights(whole=job.shape.vocabulary * job.shape.width)


def layers_per_stage(job: Job, setup: Setup) -> int:
    return -(-job.shape.layers // setup.pp)


def stored(job: Job, setup: Setup) -> Stored:
    counts = of_a_stage(job, setup)
    state = _under_fsdp(counts, job, setup) if job.training.zero is None else _under_zero(counts, job, setup)
    return state._replace(weights=state.weights + _NF4_SCALE * counts.quantized)


def _under_fsdp(counts: Counts, job: Job, setup: Setup) -> Stored:
    training = job.training
    frozen_size = FP32 if training.dtype == "fp32" else BF16
    size = FP32 if training.lora else frozen_size
    states, more_bytes = OPTIMIZERS[training.optimizer]
    frozen, trained, quantized = (each / setup.shards for each in counts)
    weights = frozen_size * (frozen - quantized) + _NF4 * quantized + size * trained
    return Stored(weights, (states * size + more_bytes) * trained, size * trained)


def _under_zero(counts: Counts, job: Job, setup: Setup) -> Stored:
    """Weights and gradients are in bf16, and the optimizer has a copy in fp32. Each stage shards one more of them."""
    stage, offload = job.training.zero or 0, job.training.zero_offload
    states, more_bytes = OPTIMIZERS[job.training.optimizer]
    of_optimizer, of_gradients, of_weights = (setup.shards if stage >= least else 1 for least in (1, 2, 3))
    weights, gradients = counts.gathered_bytes / of_weights, BF16 * counts.trained / of_gradients
    optimizer = (FP32 * (1 + states) + more_bytes) * counts.trained / of_optimizer
    if offload is None:
        return Stored(weights, optimizer, gradients)
    on_the_host = optimizer + FP32 * counts.trained / of_optimizer  # with the gradients
    gradients = gradients if stage == 1 else 0
    return (
        Stored(0, 0, gradients, on_the_host + weights)
        if offload == "all"
        else Stored(weights, 0, gradients, on_the_host)
    )


class Buffers(NamedTuple):
    """The bytes of gathered weights and unreduced gradients, at the fullest moments of a step."""

    in_the_head: float
    in_the_top_layer: float
    in_a_lower_layer: float  # while the one above is reduced
    at_the_end: float


def buffers(job: Job, setup: Setup) -> Buffers:
    shape, stage = job.shape, job.training.zero
    layer, outer = (count(each, job, setup, gathered=True) for each in (shape.largest_layer, outer_weights(job, setup)))
    head_gradient = 0 if job.training.lora else BF16 * min(outer.trained, shape.vocabulary * shape.width)
    dequantized = BF16 * shape.width * max(shape.width, shape.mlp_width) * bool(layer.quantized)  # a matrix at a time
    if stage is not None:
        live = (BF16 * min(LIVE_UNDER_ZERO_3, shape.parameters) + layer.gathered_bytes) * (stage == 3) + dequantized
        step = (
            0 if job.training.zero_offload else FP32 * of_a_stage(job, setup).trained / (setup.shards if stage else 1)
        )
        in_layer = live + head_gradient + BF16 * layer.trained
        return Buffers(live + head_gradient, in_layer, in_layer, step)  # the optimizer takes gradients in fp32
    if setup.pp > 1:  # torch's schedule keeps a stage gathered, and reduces its gradients only after the last backward
        whole = of_a_stage(job, setup, gathered=True)
        return Buffers(*[BF16 * whole.total + FP32 * whole.trained] * 4)
    # A layer's weights, the next one's on their way, and the head's gradient, which waits for the embedding's.
    in_layer = outer.gathered_bytes + 2 * layer.gathered_bytes + head_gradient + dequantized
    return Buffers(
        outer.gathered_bytes + layer.gathered_bytes,
        in_layer,
        in_layer + FP32 * layer.trained,
        (BF16 + FP32) * outer.trained,
    )


def bucket_size(job: Job) -> int:
    """The numbers in one of ZeRO's buckets, as the planner's configs set it. DeepSpeed's default is 5 x 10^8."""
    return job.shape.width**2


def bucket_bytes(job: Job, setup: Setup) -> float:
    """ZeRO fills one bucket of gradients while it reduces another. Stage 3 has a third, for prefetched weights."""
    if (stage := job.training.zero) is None:
        return 0
    if stage == 0:
        return BF16 * min(_BUCKET_UNDER_ZERO_0, of_a_stage(job, setup).trained)
    return BF16 * bucket_size(job) * (3 if stage == 3 else 2)


class WeightTraffic(NamedTuple):
    """The bytes that a rank receives from the others that share its weights, or copies to and from the host."""

    per_microbatch: float
    per_step: float
    host: float = 0  # in a step


def traffic(job: Job, setup: Setup) -> WeightTraffic:
    training, others = job.training, 1 - 1 / setup.shards
    counts = of_a_stage(job, setup, gathered=True)
    gather, trained = counts.gathered_bytes * others, counts.trained * others
    if training.zero is None:
        if setup.pp > 1:
            return WeightTraffic(0, gather + FP32 * trained)
        return WeightTraffic(2 * gather + FP32 * trained, 0)  # the backward gathers again
    each = BF16 * trained  # a reduce-scatter of the gradients, or a gather of the new weights
    by_stage = {0: (0.0, 2 * each), 1: (0.0, 2 * each), 2: (each, each), 3: (2 * gather + each, 0.0)}
    host = 0.0
    if training.zero_offload:  # gradients leave in fp32 after each micro-batch, and new weights come back
        host = (FP32 * setup.microbatches + BF16) * counts.trained / setup.shards
    if training.zero_offload == "all":
        host += 2 * setup.microbatches * counts.gathered_bytes / setup.shards
    return WeightTraffic(*by_stage[training.zero], host)

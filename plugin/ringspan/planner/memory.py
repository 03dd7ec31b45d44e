"""One rank's peak memory in a step.

The terms list the tensors that are alive at the step's fullest moments. The tests hold their sum to a
trace of the real code.
"""

from dataclasses import dataclass

from ringspan.comm.host_memory import MOST_PREFETCHED, SLAB
from ringspan.kernels.base import round_up
from ringspan.nn.loss import tile_size
from ringspan.planner import weights
from ringspan.planner.activations import Layer
from ringspan.planner.job import BF16, FP32, Job, Setup
from ringspan.planner.work import load_of_one_document, sends_latent

# Estimates of what NCCL takes outside torch's allocator: for each group, and for each peer that gets messages.
_NCCL_GROUP, _NCCL_PEER = 384 * 2**20, 32 * 2**20


@dataclass(frozen=True)
class Memory:
    kinds: dict[str, int]  # bytes of tensors on the device, at the fullest moment
    nccl: int
    host: int

    @property
    def total(self) -> int:
        """The bytes that torch allocates."""
        return sum(self.kinds.values())


def estimate_memory(job: Job, setup: Setup, length: int) -> Memory:
    shape, options, tokens = job.shape, setup.options, -(-length // setup.cp)
    layer = Layer(job, setup, tokens, sends_latent(job, setup, load_of_one_document(setup, length)))
    stored, buffers = weights.stored(job, setup), weights.buffers(job, setup)

    checkpoint = checkpoint_bytes(job, setup, tokens)
    # The first of pp stages has begun pp micro-batches before the first one's backward reaches it.
    checkpoints = weights.layers_per_stage(job, setup) * setup.pp
    last_norm = layer.hidden * (5 if layer.norm_copies else 1)
    offloaded = round_up(int(checkpoint * checkpoints + max(last_norm, layer.parked)), SLAB) * options.offload
    waiting = 0 if options.offload else checkpoint
    prefetched = checkpoint * (options.offload and checkpoint <= MOST_PREFETCHED)
    in_layer = prefetched + layer.most()

    moments = [  # each has buffers, a number of checkpoints, and activations
        (buffers.in_the_head, checkpoints, head_bytes(job, setup, layer)),
        (buffers.in_the_top_layer, checkpoints - 1, in_layer),
        (buffers.in_a_lower_layer, max(0, checkpoints - 2), in_layer),
        (buffers.at_the_end, 0, 0),
    ]
    gathered, count, activations = max(moments, key=lambda moment: moment[0] + moment[1] * waiting + moment[2])
    token_ids_and_rope = 40 * length + 2 * BF16 * tokens * shape.head_dim
    kinds = {
        "weights": stored.weights,
        "optimizer state": stored.optimizer_state,
        "gradients": stored.gradients,
        "gathered weights and their gradients": gathered,
        "checkpoints": count * waiting,
        "activations and workspace": activations + token_ids_and_rope,
    }
    if job.training.zero is not None:
        kinds["ZeRO's buckets"] = weights.bucket_bytes(job, setup)
    return Memory({kind: int(size) for kind, size in kinds.items()}, _nccl(setup), offloaded + int(stored.on_the_host))


def checkpoint_bytes(job: Job, setup: Setup, tokens: float) -> float:
    """A mean layer's input, and what attention keeps: its output and log-sum-exp."""
    shape = job.shape
    kept = shape.heads / setup.tp * (BF16 * shape.value_dim + FP32) * shape.attention_layers / shape.layers
    return tokens * (BF16 * shape.width + kept * setup.options.keep_attention)


def head_bytes(job: Job, setup: Setup, layer: Layer) -> float:
    """The final norm, and the loss in tiles."""
    shape, options, trains = job.shape, setup.options, not job.training.lora
    tile, head = min(layer.tokens, tile_size(shape.width)), shape.vocabulary * shape.width / setup.tp
    logits = max(3 * FP32 * tile * shape.vocabulary, BF16 * (head * trains + tile * shape.vocabulary))
    sum_over_tiles = FP32 * head * (trains and layer.tokens > tile)
    final_norm = 0 if options.offload else layer.norm
    return (final_norm + 2) * layer.hidden + logits + sum_over_tiles


def _nccl(setup: Setup) -> int:
    head_parallel, expert_parallel = setup.options.head_parallel, setup.options.expert_parallel
    sizes = setup.gpus, setup.shards, setup.dp, setup.cp, setup.tp, setup.pp, expert_parallel
    peers = (setup.ring - 1) + (head_parallel - 1) + (expert_parallel - 1) + min(2, setup.pp - 1)
    return _NCCL_GROUP * sum(size > 1 for size in sizes) + _NCCL_PEER * peers

"""One rank's peak memory in a step with FSDP2, fp32 weights, AdamW, bf16 compute and gradient checkpointing.

The terms list the tensors that are alive at the step's fullest moments. The tests hold their sum to a
trace of the real code.
"""

from dataclasses import dataclass

from ringspan.attention.ring import MOST_KEPT_QUERIES
from ringspan.comm.host_memory import MOST_PREFETCHED, SLAB
from ringspan.kernels.base import round_up
from ringspan.nn.loss import tile_size
from ringspan.options import Options
from ringspan.planner.shape import Shape

_BF16, _FP32 = 2, 4


@dataclass(frozen=True)
class Memory:
    kinds: dict[str, int]  # bytes on the device, at the fullest moment
    host: int

    @property
    def total(self) -> int:
        return sum(self.kinds.values())


def estimate_memory(shape: Shape, length: int, gpus: int, cp: int, options: Options) -> Memory:
    tokens = -(-length // cp)
    hidden, shard = _BF16 * tokens * shape.width, _FP32 * shape.parameters // gpus
    outer, layer, head = shape.outer_parameters, shape.layer_parameters, shape.vocabulary * shape.width

    passes = -(-shape.kv_heads // options.tile_kv_heads) if options.tile_kv_heads else 1
    kept = tokens * shape.heads * (_BF16 * shape.value_dim + _FP32)
    checkpoint = hidden + kept * options.keep_attention
    last_norm = hidden if options.tile_tokens else 5 * hidden
    q, kv = _queries_and_keys(shape, tokens)
    parked = (2 * q + kv) * (options.offload and passes > 1 and q > MOST_KEPT_QUERIES)  # by one layer's recompute
    host = round_up(checkpoint * shape.layers + max(last_norm, parked), SLAB) if options.offload else 0
    waiting = 0 if options.offload else checkpoint
    prefetched = checkpoint * (options.offload and checkpoint <= MOST_PREFETCHED)

    def moment(buffers: int, checkpoints: int, activations: float) -> Memory:
        kinds = {
            "weights": shard,
            "optimizer state": 2 * shard,
            "gradients": shard,  # those of an earlier micro-batch
            "gathered weights and their gradients": buffers,
            "checkpoints": checkpoints * waiting,
            "activations and workspace": int(activations) + 40 * length + 2 * _BF16 * tokens * shape.head_dim,
        }
        return Memory(kinds, host)

    tile = min(tokens, tile_size(shape.width))
    logits = max(3 * _FP32 * tile * shape.vocabulary, _BF16 * (head + tile * shape.vocabulary))
    head_sum = _FP32 * head * (tokens > tile)
    final_norm = 0 if options.offload else hidden if options.tile_tokens else 3 * hidden
    # A layer's weights, the next one's on their way, and the head's gradient, which waits for the embedding's.
    in_layer = _BF16 * (outer + head + 2 * layer)
    working = prefetched + _layer_backward(shape, tokens, cp, options, passes, parked)
    moments = [
        moment(_BF16 * (outer + layer) + head_sum, shape.layers, final_norm + 2 * hidden + logits),  # the head
        moment(in_layer, shape.layers - 1, working),  # the top layer
        moment(in_layer + _FP32 * layer, max(0, shape.layers - 2), working),  # the next, while that one is reduced
        moment((_BF16 + _FP32) * outer, 0, 0),  # reducing the embeddings
    ]
    return max(moments, key=lambda memory: memory.total)


def _queries_and_keys(shape: Shape, tokens: int) -> tuple[int, int]:
    """The bytes of a shard's q, and of its k and v together."""
    return (
        _BF16 * tokens * shape.heads * shape.head_dim,
        _BF16 * tokens * shape.kv_heads * (shape.head_dim + shape.value_dim),
    )


def _layer_backward(shape: Shape, tokens: int, cp: int, options: Options, passes: int, parked: int) -> float:
    """The most that one layer holds while it is recomputed and differentiated, its input included."""
    hidden, mlp = _BF16 * tokens * shape.width, _BF16 * tokens * shape.mlp_width
    q, kv = _queries_and_keys(shape, tokens)
    # For the backward a norm keeps its input. Outside tiles that is an fp32 copy, and it keeps its result too.
    norm = 1 if options.tile_tokens else 3
    head_norms = norm * (q + kv / 2) * shape.head_norms
    # The layer's input and its output's gradient; the first norm's output; q, k, v and attention's output.
    attention = 3 * hidden + (0 if options.tile_tokens else norm * hidden) + head_norms + 2 * q + kv
    in_rope = attention + 2 * q
    attention -= parked

    # The kernel's results and workspace. A ring adds fp32 sums of dQ, dK and dV, and its pool of buffers.
    per_query_head = 2 * q * (shape.kv_heads < shape.heads)
    ring = per_query_head + (3 * q + kv if cp == 1 else 4 * q + (6 if cp == 2 else 8) * kv)
    in_attention = attention + q + (ring + parked + (q + kv) * (passes - 1)) / passes

    share = min(1, (options.tile_tokens or tokens) / tokens)
    weight_sums = 3 * shape.width * shape.mlp_width * (_FP32 if share < 1 else _BF16)
    before_mlp = attention + q * (passes > 1) + ((shape.norms - 1) * norm + 1) * hidden
    in_mlp = before_mlp + 6 * mlp * share + weight_sums + hidden * bool(options.tile_tokens)
    in_norm = 0 if options.tile_tokens else before_mlp + 8 * hidden
    return max(in_rope, in_attention, in_mlp, in_norm)

"""FlexAttention, compiled: the fused GPU kernel for irregular tiles, score_mods and dropout.

One call takes all the tiles in a block of keys, as a `BlockMask` over the rectangle around them:

    . . # # . . . .      #  a tile, which gives each of its queries one interval of keys
    . . # # . . . .
    . . . . . . . .      blocks that no tile touches are skipped
    . . . . # # # #

FlexAttention has no public backward that takes the output and log-sum-exp over all keys. So the backward here repeats
the call under autograd, and passes it the gradients that merging gives its own output and log-sum-exp.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from ringspan.kernels.base import HALF_PRECISION, Call, Kernel, Mods, Scoring, lowest_score, no_keys_lse
from ringspan.schedule.ranges import Ranges, to_device
from ringspan.schedule.tiles import Tiles
from ringspan.schedule.traced import Mod, TracedMod

_BLOCK = 128
_LOW_BITS = 2**32 - 1


@dataclass(frozen=True, eq=False)
class FlexCall(Call):
    blocks: BlockMask
    start: Tensor  # [queries]: each sees the keys from `start` up to `stop`, which may be none
    stop: Tensor


class FlexKernel(Kernel[FlexCall]):
    name = "flex"
    generations = range(8, 100)
    reads_mods = True
    distribution = "triton"
    installed = find_spec("triton") is not None

    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        dims_fit = all(16 <= x.shape[-1] <= 256 for x in (q, v))
        return self.installed and q.device.type != "meta" and q.dtype in (torch.float32, *HALF_PRECISION) and dims_fit

    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterator[FlexCall]:
        table = tiles.table
        first_query, first_key = int(table[:, 0].min()), int(table[:, 2].min())
        queries, keys = tiles.query_stop - first_query, tiles.key_stop - first_key
        query = Ranges(table[:, 0], table[:, 1] - table[:, 0]).expanded()
        _, _, k_start, k_stop, low, high = table.repeat_interleave(table[:, 1] - table[:, 0], dim=0).T
        edges = table.new_zeros(2, queries)
        edges[:, query - first_query] = torch.stack([k_start.maximum(query + low), k_stop.minimum(query + high + 1)])
        edges[:, query - first_query] -= first_key
        start, stop = to_device(edges.int(), device)
        blocks = _block_mask(edges[0], edges[1], keys, device)
        yield FlexCall(slice(first_query, tiles.query_stop), slice(first_key, tiles.key_stop), blocks, start, stop)

    def forward(self, call: FlexCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        score = scoring.mods.score.with_tensors(Tensor.detach) if scoring.mods and scoring.mods.score else None
        return _attend(call, q.detach(), k.detach(), v.detach(), scoring, score)

    def backward(
        self, call: FlexCall, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        mods = scoring.mods or Mods(None, None, (0, 0))
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        with torch.enable_grad():
            own_out, own_lse = _attend(call, q, k, v, scoring, score := mods.differentiable())
        share = (own_lse - lse).exp()  # of the softmax over all keys
        dout = (grad * share[..., None]).to(own_out.dtype)
        dlse = (dout.to(lse.dtype) * own_out).sum(-1) - share * (grad.to(lse.dtype) * out).sum(-1)
        dq, dk, dv = mods.backpropagate(score, [own_out, own_lse], [dout, dlse], [q, k, v])
        return dq, dk, dv


def _block_mask(start: Tensor, stop: Tensor, keys: int, device: torch.device) -> BlockMask:
    """Every block that an interval touches. None is listed as full, because the mods may hide any pair."""
    (query,) = (start < stop).nonzero().T
    changes = start.new_zeros(-(-len(start) // _BLOCK), -(-keys // _BLOCK) + 1)
    changes.index_put_((query // _BLOCK, start[query] // _BLOCK), start.new_ones(()), accumulate=True)
    changes.index_put_((query // _BLOCK, -(-stop[query] // _BLOCK)), -start.new_ones(()), accumulate=True)
    touched = to_device((changes.cumsum(1)[:, :-1] > 0).int(), device)[None, None]
    counts, indices = touched.sum(3).int(), touched.argsort(dim=3, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=_BLOCK, seq_lengths=(len(start), keys))


def _attend(
    call: FlexCall, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, score: TracedMod | None
) -> tuple[Tensor, Tensor]:
    pair_of = _pair_reader(scoring.mods)
    score_mod, mask = _score_mod(scoring, score, pair_of), scoring.mods.mask if scoring.mods else None
    start, stop = _padded(call.start), _padded(call.stop)

    def shown(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        in_a_tile = (j >= start[i]) & (j < stop[i])
        return in_a_tile if mask is None else in_a_tile & mask(*pair_of(h, i, j))

    def run(mask_mod: Mod) -> tuple[Tensor, Tensor]:
        blocks = copy.copy(call.blocks)
        blocks.mask_mod = mask_mod
        compiled = import_module("ringspan.kernels.flex_compiled")  # importing the compiler takes seconds
        out, lse = compiled.attend(*(x.transpose(1, 2) for x in (q, k, v)), score_mod, blocks, scoring.scale)
        return out.transpose(1, 2), lse.transpose(1, 2).clamp(min=no_keys_lse(lse.dtype))

    out, lse = run(shown)
    if not scoring.dropout:
        return out, lse
    # Dropped pairs count in the softmax's sum, and only there. So a second call gets the values of the others.
    seed, least = (start.new_full((), x, dtype=torch.int64) for x in (scoring.seed % 2**32, scoring.dropout * 2**32))
    kept, kept_lse = run(lambda b, h, i, j: shown(b, h, i, j) & (random_bits(seed, b, h, i, j) >= least))
    return kept * ((kept_lse - lse).exp() / ((1 - scoring.dropout) or 1))[..., None], lse


def _pair_reader(mods: Mods | None) -> Callable[..., tuple[Tensor, ...]]:
    """From a head, a query and a key of the call to the arguments of the caller's mods."""
    if mods is None:
        return lambda *indices: ()
    sequences, heads, queries, keys = (_padded(x.flatten()) for x in mods.indices())
    return lambda h, i, j: (sequences[i], heads[h], queries[i], keys[j])


def _score_mod(scoring: Scoring, score: TracedMod | None, pair_of: Callable[..., tuple[Tensor, ...]]) -> Mod:
    softcap, shifts = scoring.softcap, scoring.mods.shifts if scoring.mods else None
    shifts = None if shifts is None else _padded(shifts.T)

    def score_mod(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        x = softcap * torch.tanh(x / softcap) if softcap else x
        if score is not None:
            x = score(x, *pair_of(h, i, j)).to(x.dtype)
            lowest = lowest_score(x.dtype)
            x = torch.where((x < lowest) & (x > -torch.inf), x - x.detach() + lowest, x)
        return x if shifts is None else x - shifts[h, i]

    return score_mod


def _padded(x: Tensor) -> Tensor:
    """To whole blocks along the last axis, because a kernel may call the mods beyond the last token."""
    return pad(x, (0, -x.shape[-1] % _BLOCK))


def random_bits(seed: Tensor, *indices: Tensor) -> Tensor:
    """32 bits for each pair, by a hash, so that the backward draws what the forward did."""
    bits = seed
    for index in indices:
        bits = bits ^ index.long()
        for _ in range(2):
            bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_BITS
    return bits ^ (bits >> 16)

"""What the islands of one forward share. Sharded tensors carry it with them, also into a checkpoint's recompute."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ringspan.attention.operands import Operands
from ringspan.comm.collectives import entering_the_shard, leaving_the_shard
from ringspan.kernels.base import Scoring
from ringspan.nn.randomness import own_random_stream
from ringspan.sharded import Form, ShardedTensor, ShardGroup, Spread, part_of_any, wrap
from ringspan_patches.model.general.masks import ShardedMask
from ringspan_patches.model.masks import ImplicitMask
from ringspan_patches.model.shard import Shard


@dataclass(eq=False)
class GeneralRun:
    """It refers to no sharded tensor, or only the cycle collector could free the shard."""

    shard: Shard  # it holds every slot of the batch, the padding too
    undeclared: set[nn.Module]
    hooked: set[nn.Module]  # on any rank that must make the same calls as this one
    on_any_rank: Callable[[bool], bool]
    # Decided at a module's first call, so that its recompute goes the same way, whatever hook has been removed since.
    may_be_islands: dict[nn.Module, bool] = field(default_factory=dict)
    parts_of_plain_tensors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def spread(self) -> Spread:
        shard = self.shard
        return Spread(ShardGroup(shard.transport, shard.device, shard.batch.rows, few=0, run=self), shard.owners)

    def sharded(self, whole: Tensor) -> ShardedTensor:
        """From [rows, length, ...], plain or sharded."""
        form = Form.of(whole.shape, (0, 1), self.spread())
        return wrap(part_of_any(whole, form), form)

    def bare(self, whole: Tensor) -> Tensor:
        """From [rows, length, ...] to [1, local tokens, ...], with zeros for the shard's spare token."""
        if whole.shape[:2] != (shape := self.shard.batch.real.shape):
            raise ValueError(f"The decoder returns {list(whole.shape)} for tokens and labels that are {list(shape)}.")
        form = Form.of(whole.shape, (0, 1), self.spread())
        part = part_of_any(whole, form).reshape(form.spread.count, *whole.shape[2:])
        return at_least_one_token(entering_the_shard(part, self.shard.transport))[None]

    def holds_the_batch(self, form: Form) -> bool:
        """Whether its tokens are the batch's, all of them and in order, as attention needs them."""
        batch, owners = self.shard.batch, form.spread.owners
        shape = tuple(size for size in (batch.rows, batch.length) if size != 1)
        return form.token_shape == shape and (owners is self.shard.owners or owners.equal(self.shard.owners))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scoring: Scoring) -> Any:
        """`scaled_dot_product_attention` on the ring, or None if these are not the batch's tokens under such a mask."""
        shard, batch = self.shard, self.shard.batch
        if any(x.ndim != 4 or (len(x), x.shape[2]) != (batch.rows, batch.length) for x in (q, k, v)):
            return None
        if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1] or q.shape[1] % shard.options.head_parallel:
            return None
        if mask is None:
            function: Any = ImplicitMask(is_causal)
        elif isinstance(mask, ShardedMask) and mask.is_unchanged and mask.shard is shard and not is_causal:
            function = mask.function
        else:
            return None
        operands = Operands(q, k, v).map_tokens(lambda x: self.bare(x.transpose(1, 2)))
        with own_random_stream(shard.transport.rank, shard.device):
            out = shard.attend(None, function, operands, scoring)[0, : shard.count]
        form = Form.of((batch.rows, batch.length, *out.shape[1:]), (0, 1), self.spread())
        return wrap(leaving_the_shard(out, shard.transport), form).transpose(1, 2)


def at_least_one_token(part: Tensor) -> Tensor:
    """A kernel cannot launch on no tokens, and weights need a gradient on every rank."""
    return part if len(part) else torch.cat([part, part.new_zeros(1, *part.shape[1:])])

"""One rank's part of one batch."""

from collections.abc import Callable, Container, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.attention.operands import Operands
from ringspan.attention.padding import hiding_padding
from ringspan.attention.ring import RingAttention
from ringspan.comm.collectives import HeadExchange, entering_the_shard, leaving_the_shard, unshard, with_whole_gradient
from ringspan.comm.host_memory import Offloader
from ringspan.comm.transport import Transport
from ringspan.kernels.base import Scoring
from ringspan.options import Options
from ringspan.schedule.layout import Layout, runs_of
from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import Ranges, to_device
from ringspan.sharded import Form, ShardedTensor, ShardGroup, Spread, part_of_any, wrap
from ringspan_patches.model.attention import DecoderRun
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.masks import ImplicitMask, MaskFunction, read_mask
from ringspan_patches.model.shard_attention import ShardAttention
from ringspan_patches.model.survey import Survey

Made = TypeVar("Made")


class Shard(DecoderRun):
    """The model sees this rank's tokens, from all rows, as a single row: [1, local tokens, ...].

    whole    a b c d e f g h      take     ->   rank 0   a b g h i l
             i j k l . . . .      restore  <-   rank 1   c d e f j k

    With `spare`, and on a rank with no token, that row ends in a copy of the token with the batch's
    highest position. It takes no part in attention and has no effect on the result.
    """

    shares_tokens = False  # one local token may stand for several of the batch's

    def __init__(
        self,
        batch: Batch,
        transport: Transport,
        options: Options,
        device: torch.device,
        survey: Survey,
        spare: bool,
        offloader: Offloader | None,
    ) -> None:
        self.batch, self.transport, self.device = batch, transport, device
        self.hides_padding = batch.is_key is not None
        self._spreads: dict[int, Spread] = {}
        self._made: dict[Hashable, Any] = {}
        self.layout = self._make_layout(sub_rings=options.route != "neighbour")
        self.slots = self.slots_of(runs_of(self.layout, transport.rank)).expanded()
        self.count = len(self.slots)
        if spare or not self.count:
            self.slots = torch.cat([self.slots, batch.positions.argmax()[None] % (batch.rows * batch.length)])
        self._taken = to_device(self.slots, device)
        super().__init__(survey.names, self._taken % batch.length)
        self.configure(options, offloader, survey.checkpoints)

    def configure(
        self,
        options: Options,
        offloader: Offloader | None,
        checkpoints: bool,
        recomputed: Container[nn.Module] | None = None,
    ) -> None:
        """Set how attention trades time for memory, before any layer runs. See `ShardAttention` for the last two."""
        self.options, self.offloader = options, offloader
        # The plans must not refer to the shard, or only the cycle collector could free both.
        layout, read, names = self.layout, self._mask_reader(), self.names
        transport, device = self.transport, self.device

        def plan(layer: nn.Module, mask: MaskFunction) -> RingAttention:
            return RingAttention(layout, read(mask, names[layer]), transport, options, device, offloader)

        has_spare = len(self.slots) > self.count
        self.attention = ShardAttention(plan, has_spare, options.keep_attention, checkpoints, offloader, recomputed)

    def _make_layout(self, sub_rings: bool) -> Layout:
        return Layout.zigzag(self.batch.doc_lengths, self.transport.size, sub_rings=sub_rings)

    def slots_of(self, tokens: Ranges) -> Ranges:
        """From tokens as the layout numbers them."""
        return self.batch.stretches.picked(tokens)

    @property
    def sources(self) -> Ranges:
        """Which of the layout's tokens stands for each real token of the batch."""
        return Ranges(self.layout.starts, self.layout.sizes)

    def _mask_reader(self) -> Callable[[MaskFunction, str], Mask]:
        """From a layer's mask function and name to the mask over the layout's tokens."""
        batch = self.batch
        return lambda function, layer: read_mask(function, batch, layer)

    def take(self, whole: Tensor) -> Tensor:
        """[rows, length, ...] to [1, local tokens, ...], on the model's device."""
        slots = self._taken if whole.device == self.device else self.slots
        return to_device(whole.flatten(0, 1)[slots][None], self.device)

    @property
    def positions(self) -> Tensor:
        """[1, local tokens], or [axes, 1, local tokens] beside images."""
        local = self.batch.positions[..., self.slots // self.batch.length, self.slots % self.batch.length]
        return to_device(local[..., None, :], self.device)

    def with_own_tokens(self, local: Tensor) -> tuple["Shard", Tensor]:
        """The shard and its hidden states for the caller's own batch. They differ only where ranks pool theirs."""
        return self, local

    def with_whole_gradient(self, whole: Tensor) -> Tensor:
        """For a caller's own input, whose gradient neither DDP nor FSDP will average over the ring."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        return with_whole_gradient(whole.flatten(0, 1), self.places, self.transport).view(whole.shape)

    def restore(self, local: Tensor) -> Tensor:
        """[1, local tokens, ...] to [rows, length, ...] on every rank, with zeros at padding."""
        shape = self.batch.rows, self.batch.length
        whole = unshard(local[0, : self.count], self.places, shape[0] * shape[1], self.transport)
        return whole.unflatten(0, shape)

    def as_whole(self, local: Tensor, few: int) -> ShardedTensor:
        """Like `restore`, but nothing is sent. A result is gathered once it has `few` numbers for each token."""
        form, part = self._form(local.shape[2:], few), leaving_the_shard(self.for_each_slot(local[0]), self.transport)
        if self.batch.padded:
            part = part.new_zeros(form.spread.count, *part.shape[1:]).index_copy(0, self._real_among(form), part)
        return wrap(part, form)

    def take_sharded(self, whole: ShardedTensor) -> Tensor:
        """`take`, for hidden states that go through the decoder again. A spare token gets zeros."""
        form = self._form(whole.shape[2:], few=0)
        part = part_of_any(whole, form).reshape(form.spread.count, *whole.shape[2:])
        part = entering_the_shard(part[self._real_among(form)], self.transport)
        return torch.cat([part, part.new_zeros(len(self.slots) - self.count, *part.shape[1:])])[None]

    def _form(self, features: Sequence[int], few: int) -> Form:
        if few not in self._spreads:
            self._spreads[few] = Spread(ShardGroup(self.transport, self.device, self.batch.rows, few), self.owners)
        return Form.of((self.batch.rows, self.batch.length, *features), (0, 1), self._spreads[few])

    def _real_among(self, form: Form) -> Tensor:
        """Where this rank's tokens are in its part, which holds some of the padding too."""
        return to_device(torch.searchsorted(form.spread.mine, self.served_slots), self.device)

    @property
    def served_slots(self) -> Tensor:
        """Those whose results this rank computes."""
        return self.slots[: self.count]

    def for_each_slot(self, local: Tensor) -> Tensor:
        """[local tokens, ...] to [served slots, ...]."""
        return local[: self.count]

    @cached_property
    def token_owners(self) -> Tensor:
        """[real slots]: the rank that serves each."""
        return self.layout.owners.repeat_interleave(self.layout.sizes)

    @cached_property
    def owners(self) -> Tensor:
        """[slots]: the rank that holds each. The padding is dealt out evenly."""
        owners = self.token_owners
        if not self.batch.padded:
            return owners
        real = self.batch.real.flatten()
        padding = len(real) - len(owners)
        of_padding = torch.arange(padding, device="cpu") * self.transport.size // padding
        return owners.new_empty(len(real)).masked_scatter_(real, owners).masked_scatter_(~real, of_padding)

    def gather(self, local: Tensor) -> Tensor:
        """Like `restore`, for a layer from whose result each rank goes on with its own tokens only."""
        tokens = self.head_exchange.gather(local[:, : self.count])[0]
        whole = tokens.new_zeros(self.batch.rows * self.batch.length, *tokens.shape[1:])
        return whole.index_copy(0, self._real_slots, tokens).unflatten(0, self.batch.real.shape)

    @cached_property
    def real(self) -> Tensor:
        return to_device(self.batch.real.contiguous(), self.device)

    @cached_property
    def _real_slots(self) -> Tensor:
        return self.batch.stretches.expanded(self.device)

    @cached_property
    def places(self) -> tuple[Tensor, ...]:
        """The slots of each rank's tokens, on the device."""
        return self.slots_by_rank.expanded(self.device).split(self.layout.counts)

    @cached_property
    def slots_by_rank(self) -> Ranges:
        """Those of the first rank's tokens, then those of the second's, and so on."""
        by_rank = self.layout.owners.argsort(stable=True)
        return self.slots_of(Ranges(self.layout.starts[by_rank], self.layout.sizes[by_rank]))

    @cached_property
    def head_exchange(self) -> HeadExchange:
        return self._make_head_exchange()

    def _make_head_exchange(self) -> HeadExchange:
        runs = [runs_of(self.layout, rank) for rank in range(self.transport.size)]
        return HeadExchange.among(self.transport, runs, self.device)

    def attend(self, module: Any, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        """Without a `module`, nothing is kept for a recompute."""
        attention = partial(self.attention, module, mask, scoring=scoring, may_keep=module is not None)
        if self.batch.is_key is None or isinstance(mask, ImplicitMask):
            return attention(operands)
        return hiding_padding(attention, operands, scoring, *self.once(_padding_among_local_tokens, mask))

    def once(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        """`make(shard, *arguments)`, kept for all layers and their recomputes. It must not refer to the shard."""
        if (make, arguments) not in self._made:
            self._made[make, arguments] = make(self, *arguments)
        return self._made[make, arguments]

    def finish(self) -> None:
        """The forward is over."""
        self.attention.finish()
        if self.offloader:
            self.offloader.finish()


def _padding_among_local_tokens(shard: Shard, mask: MaskFunction) -> Tensor:
    """[2, 1, local tokens, 1, 1]: whether each is padding, and whether all keys that it would see are."""
    assert shard.batch.is_key is not None
    is_key = shard.batch.is_key.flatten()
    keys_before = pad(is_key.cumsum(0), (1, 0))
    start, stop = read_mask(mask, shard.batch, "A layer").at(shard.slots)
    flags = torch.stack([~is_key[shard.slots], keys_before[stop] == keys_before[start]])
    return to_device(flags[:, None, :, None, None], shard.device)

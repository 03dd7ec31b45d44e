"""One rank's part of a batch whose rows share prefixes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.comm.collectives import HeadExchange, unshard
from ringspan.errors import UnsupportedError
from ringspan.schedule.forest import Forest
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import Ranges, to_device
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.masks import MaskFunction, read_mask
from ringspan_patches.model.shard import Shard


class ForestShard(Shard):
    """The layers see each distinct token once. It is taken from one of its slots, and its results go to all of them.

    whole    P Q a b      take     ->   rank 0   P b d
             P Q c d      restore  <-   rank 1   Q a c

    The way back is an index with repeats, so its backward sums the rows' gradients.
    """

    shares_tokens = True

    def __init__(self, forest: Forest, on_noise: Callable[[], None], *arguments: Any) -> None:
        """`on_noise` is called if the layers draw random numbers, which should differ between the sequences."""
        self.forest, self._on_noise = forest, on_noise
        super().__init__(*arguments)

    @contextmanager
    def running(self) -> Iterator[None]:
        before = torch.get_rng_state()
        with super().running():
            yield
        if not torch.get_rng_state().equal(before):
            self._on_noise()

    def restore(self, local: Tensor) -> Tensor:
        return self.restore_served(self.for_each_slot(local[0]))

    def restore_served(self, by_slot: Tensor) -> Tensor:
        """[served slots, ...] to [rows, length, ...] on every rank."""
        whole = unshard(by_slot, self._served_by_each_rank, self.batch.rows * self.batch.length, self.transport)
        return whole.unflatten(0, self.batch.real.shape)

    @cached_property
    def served(self) -> tuple[Tensor, Tensor]:
        """The slots that this rank's tokens stand for, rising, and the local token of each."""
        mine = self.token_owners == self.transport.rank
        return self.batch.slots[mine], torch.searchsorted(self.layout.indices(self.transport.rank), self._sources[mine])

    def _make_head_exchange(self) -> HeadExchange:
        """A kernel that trades tokens for heads gets the rows with all their tokens, so its state need not fork."""
        distinct = super()._make_head_exchange()
        order = distinct.order[self.forest.sources.expanded(self.device)]
        return replace(distinct, order=order, inverse=self.forest.originals.expanded(self.device)[distinct.inverse])

    def _make_layout(self, sub_rings: bool) -> Layout:
        return self.forest.layout(self.transport.size, sub_rings)

    def slots_of(self, tokens: Ranges) -> Ranges:
        return super().slots_of(self.forest.originals.picked(tokens))

    @property
    def sources(self) -> Ranges:
        return self.forest.sources

    def _mask_reader(self) -> Callable[[MaskFunction, str], Mask]:
        return partial(_forest_mask, self.forest, self.batch)

    @property
    def served_slots(self) -> Tensor:
        return self.served[0]

    def for_each_slot(self, local: Tensor) -> Tensor:
        return local[to_device(self.served[1], local.device)]

    @cached_property
    def token_owners(self) -> Tensor:
        return self.layout.owners.repeat_interleave(self.layout.sizes)[self._sources]

    @cached_property
    def _served_by_each_rank(self) -> tuple[Tensor, ...]:
        by_rank = self.batch.slots[self.token_owners.argsort(stable=True)]
        return to_device(by_rank, self.device).split(self.token_owners.bincount(minlength=self.layout.cp).tolist())

    @cached_property
    def _sources(self) -> Tensor:
        return self.forest.sources.expanded()


def _forest_mask(forest: Forest, batch: Batch, function: MaskFunction, layer: str) -> Mask:
    original = read_mask(function, batch, layer)
    if not forest.is_alike_under(original):  # the model has made another mask than it did for the probe
        raise UnsupportedError(
            f"{layer} has a mask under which a shared prefix differs between sequences. "
            f"Set {remedies.option('share_prefixes', False)}."
        )
    return forest.mask(original)

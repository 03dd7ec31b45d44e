"""The pooled batch: all ranks' computed tokens as one packed sequence, in the order of the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.host_link import gather_on_host, gather_ragged_on_host
from ringspan.comm.transport import Transport
from ringspan.schedule.mask import Mask
from ringspan.schedule.ranges import Ranges
from ringspan_patches.features.dynamic.offers import Offer
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.masks import MaskFunction, read_mask


@dataclass(frozen=True)
class Members:
    """The ranks of a pool, with what each has brought to this step."""

    transport: Transport
    device: torch.device
    offers: Sequence[Offer]
    own: Batch

    @property
    def edges(self) -> list[int]:
        """Where each rank's tokens begin in the pooled batch, and where the last one's end."""
        return [0, *accumulate(offer.tokens for offer in self.offers)]

    def computed(self, x: Tensor) -> Tensor:
        """From [rows, length, ...] of this rank's batch to [its computed tokens, ...]."""
        return x.flatten(0, 1)[self.own.stretches.on(x.device)]

    def gather(
        self, *per_token: Tensor, more: Sequence[int] = (), counts: Sequence[int] = ()
    ) -> tuple[list[Tensor], Any]:
        """All-gather integers on the host, from [rows, length, ...] to [1, pooled tokens, ...], in one message.

        Also each rank's `more`, of which the ranks have `counts` numbers.
        """
        mine = [self.computed(x.cpu()) for x in per_token]
        widths, counts = [x.shape[1:].numel() for x in mine], counts or [0] * len(self.offers)
        message = torch.cat([*(x.flatten().long() for x in mine), torch.tensor(more, dtype=torch.long, device="cpu")])
        sizes = [[*(offer.tokens * width for width in widths), n] for offer, n in zip(self.offers, counts, strict=True)]
        messages = gather_ragged_on_host(message, list(map(sum, sizes)), self.transport, self.device)
        *columns, others = zip(*map(Tensor.split, messages, sizes), strict=True)
        pooled = [
            torch.cat(parts).to(x.dtype).view(1, -1, *x.shape[1:]) for parts, x in zip(columns, mine, strict=True)
        ]
        return pooled, [each.tolist() for each in others]


@dataclass(frozen=True, eq=False, kw_only=True)
class PooledBatch(Batch):
    members: Members
    _masks: dict[MaskFunction, Mask] = field(default_factory=dict)

    def mask(self, function: MaskFunction, layer: str) -> Mask:
        """Each rank reads the mask of its own batch, whose images or padding the others do not know."""
        if function not in self._masks:
            members, own = self.members, read_mask(function, self.members.own, layer)
            table = torch.stack([own.queries, own.start, own.stop], 1).flatten() + members.edges[members.transport.rank]
            sizes = gather_on_host(torch.tensor(len(table), device="cpu"), members.transport, members.device).tolist()
            tables = gather_ragged_on_host(table, sizes, members.transport, members.device)
            self._masks[function] = Mask(*torch.cat(tables).view(-1, 3).T.contiguous())
        return self._masks[function]


def pool_batches(members: Members, integers: dict[str, Tensor]) -> tuple[PooledBatch, dict[str, Tensor]]:
    """The pooled batch, and the pooled values of these per-token inputs."""
    own, offers = members.own, members.offers
    axes, computes_padding = max(offer.position_axes for offer in offers), any(x.computes_padding for x in offers)
    positions = own.positions.expand(axes, -1, -1).movedim(0, 2) if axes else own.positions
    is_key = [own.real if own.is_key is None else own.is_key] * computes_padding
    counts = [offer.documents + offer.spans for offer in offers]
    columns, lengths = members.gather(
        positions, *is_key, *integers.values(), more=own.doc_lengths + own.spans, counts=counts
    )

    positions, total = columns.pop(0), members.edges[-1]
    documents = [n for each, offer in zip(lengths, offers, strict=True) for n in each[: offer.documents]]
    batch = PooledBatch(
        rows=1,
        length=total,
        stretches=Ranges(*torch.tensor([[0], [total]], device="cpu")),
        doc_lengths=documents,
        positions=positions.movedim(2, 0) if axes else positions,
        packed=True,
        real=torch.ones((), dtype=torch.bool, device="cpu").expand(1, total),
        spans=[n for each, offer in zip(lengths, offers, strict=True) for n in each[offer.documents :]],
        is_key=columns.pop(0) if computes_padding else None,
        members=members,
    )
    return batch, dict(zip(integers, columns, strict=True))

"""The public layout: the schedule's own, with `balanced` and the one method that talks to other ranks."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ringspan.comm.collectives import unshard
from ringspan.comm.transport import Transport, as_transport
from ringspan.schedule import balance, layout
from ringspan.schedule.any_mask import AnyMask, MaskArgument, documents
from ringspan.schedule.blocks import Sizes


class Layout(layout.Layout):
    """Which tokens of a sequence each rank of a ring holds. Make one with `zigzag`, `contiguous` or `balanced`.

    A sequence may be packed with several documents. It is cut into runs of
    consecutive tokens, and a rank holds its runs in the sequence's order:

        layout = Layout.zigzag([8], cp=2)
        layout.indices(0)  # tensor([0, 1, 6, 7])
        layout.indices(1)  # tensor([2, 3, 4, 5])

    Attributes:
        doc_lengths: The tokens in each document.
        cp: The number of ranks.
        sizes: [runs], the tokens in each run.
        owners: [runs], the rank that holds each run.
    """

    @classmethod
    def balanced(
        cls,
        doc_lengths: Sequence[int],
        cp: int,
        mask: MaskArgument,
        *,
        causal: bool = False,
        window: int | None = None,
        batch: int = 1,
        heads: int = 1,
    ) -> Self:
        """Give the ranks equal tokens, and equal work under a mask, with as few runs as that takes.

        Args:
            doc_lengths: The tokens in each document of the sequence, in order: [S] for one document.
            cp: The number of ranks in the ring.
            mask: As for `ring_attention`: a `mask_mod`, a `BlockMask`, or a boolean or additive tensor.
            causal: As for `ring_attention`.
            window: As for `ring_attention`.
            batch: The batch size, for a `mask_mod` that reads `b`.
            heads: The number of query heads, for a `mask_mod` that reads `h`.

        Returns:
            The layout, which is the same on every rank that passes the same arguments.

        Raises:
            ValueError: For the same arguments as `zigzag`, or the mask does not fit the sequence.
        """
        docs = cls.contiguous(doc_lengths, cp).doc_lengths
        own_batch, own_heads, *_ = (1, 1, 1, 1, *getattr(mask, "shape", ()))[-4:]
        sizes = Sizes(max(batch, own_batch), max(heads, own_heads), sum(docs), sum(docs))
        built = AnyMask.read(mask, sizes, documents(docs, causal, window), torch.device("cpu")).build()
        found = balance.balanced(docs, cp, built)
        return cls(docs, cp, found.sizes, found.owners)

    def unshard(self, local: Tensor, group: ProcessGroup | Transport | None, dim: int) -> Tensor:
        """Gather the full sequence from the ranks' shards. Every rank of the ring must call it.

        Every rank must also go on to compute the same loss from the result. The backward multiplies by
        cp, so that weight gradients, once DDP, FSDP or ZeRO have averaged them, are those of one process.

        Args:
            local: This rank's tokens, in the order of `indices(rank)`.
            group: The ring's process group, or None for the default group.
            dim: The axis of the tokens.

        Returns:
            The same tensor on every rank, in which axis `dim` has all tokens in order.

        Raises:
            ValueError: `group` is not a process group that this rank is in.
            RingError: Another rank did not answer.
        """
        places = [layout.runs_of(self, rank).expanded(local.device) for rank in range(self.cp)]
        whole = unshard(local.movedim(dim, 0), places, sum(self.doc_lengths), as_transport(group))
        return whole.movedim(0, dim)

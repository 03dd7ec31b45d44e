"""The public layout: the schedule's own, with the one method that talks to other ranks."""

from torch import Tensor
from torch.distributed import ProcessGroup

from ringspan.comm.collectives import unshard
from ringspan.comm.transport import Transport, as_transport
from ringspan.schedule import layout


class Layout(layout.Layout):
    """Which tokens of a sequence each rank of a ring holds. Make one with `Layout.zigzag` or `Layout.contiguous`.

    A row is one sequence, which may be packed with several documents. It is cut into runs of
    consecutive tokens, and a rank holds its runs in the row's order:

        layout = Layout.zigzag([8], cp=2)
        layout.indices(0)  # tensor([0, 1, 6, 7])
        layout.indices(1)  # tensor([2, 3, 4, 5])

    Attributes:
        doc_lengths: The tokens in each document.
        cp: The number of ranks.
        sizes: [runs], the tokens in each run.
        owners: [runs], the rank that holds each run.
    """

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

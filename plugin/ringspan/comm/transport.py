"""Moving tensors between the ranks of a ring."""

import atexit
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache

import torch.distributed as dist
from torch import Tensor

from ringspan.comm import stalls
from ringspan.comm.timeouts import explaining_silence, limit_of

Messages = Sequence[tuple[int, Tensor]]  # each with its peer
Wait = Callable[[], None]


class Transport(ABC):
    """All ranks post their batches in the same order, and messages between two ranks match in order."""

    rank: int
    names: Sequence[int]  # each rank's number in the whole job

    @property
    def size(self) -> int:
        return len(self.names)

    def exchange(self, sends: Messages, receives: Messages) -> Wait:
        """Post one batch. Call the result once, and leave the buffers alone until then."""
        to_myself, from_myself = ([data for peer, data in side if peer == self.rank] for side in (sends, receives))
        for data, buffer in zip(to_myself, from_myself, strict=True):  # process groups refuse such a message
            buffer.copy_(data)
        return self._post(
            [(peer, data.contiguous()) for peer, data in sends if peer != self.rank and data.numel()],
            [(peer, data) for peer, data in receives if peer != self.rank and data.numel()],
        )

    def all_gather(self, tensor: Tensor, moment: str = "to start a step") -> Tensor:
        """[ranks, ...] from tensors of one shape. `moment` is for the error if a rank does not answer."""
        everyone = tensor.new_empty(self.size, *tensor.shape)
        wait = self.exchange([(peer, tensor) for peer in range(self.size)], list(enumerate(everyone)))
        wait()
        return everyone

    def all_reduce(self, share: Tensor) -> Tensor:
        """All-reduce: the sum over the ranks, which is the same on all. It may write over `share`."""
        return self.all_gather(share, "to sum a result").sum(0, dtype=share.dtype)

    @abstractmethod
    def _post(self, sends: Messages, receives: Messages) -> Wait:
        """Start the messages. None of them is empty, or to or from this rank."""

    def __deepcopy__(self, _copied: object) -> "Transport":
        return self  # a copy of a model runs on the same ring


class GroupTransport(Transport):
    """A torch process group, used by NCCL's rules: no tags, one batch per round, exact sizes.

    NCCL also needs every rank in a group's first operation. That is the `all_gather` in which
    the ranks compare their inputs.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.names = dist.get_process_group_ranks(group)
        _pause_at_exit()

    def all_gather(self, tensor: Tensor, moment: str = "to start a step") -> Tensor:
        """All-gather as one collective, because NCCL allocates buffers for each peer that ever gets a message."""
        everyone = tensor.new_empty(self.size, *tensor.shape)
        stalls.count_collective(self.group)
        with self.naming_silent_peers(range(self.size), moment):
            dist.all_gather(list(everyone), tensor.contiguous(), self.group)
        return everyone

    def all_reduce(self, share: Tensor) -> Tensor:
        stalls.count_collective(self.group)
        with self.naming_silent_peers(range(self.size), "to sum a result"):
            dist.all_reduce(total := share.contiguous(), dist.ReduceOp.SUM, self.group)
        return total

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        batch = [
            dist.P2POp(op, data, self.names[peer], self.group)
            for op, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, data in messages
        ]
        peers = {peer for peer, _ in (*sends, *receives)}
        stalls.count_messages(batch)
        with self.naming_silent_peers(peers, "in the middle of the ring", waits=False):
            works = dist.batch_isend_irecv(batch) if batch else []

        # gloo's messages ignore a timeout set after the group was made. NCCL's obey it, and would block the host.
        on_gloo = bool(batch) and batch[0].tensor.is_cpu
        timeout = limit_of(self.group)
        wait_arguments = [timeout] if timeout and on_gloo else []

        def wait() -> None:
            with self.naming_silent_peers(peers, "in the middle of the ring"):
                while works:
                    works.pop(0).wait(*wait_arguments)
            batch.clear()  # it kept the buffers alive

        return wait

    def naming_silent_peers(
        self, peers: Iterable[int], moment: str, waits: bool = True
    ) -> AbstractContextManager[None]:
        others = ", ".join(str(self.names[peer]) for peer in sorted(peers) if peer != self.rank)
        return explaining_silence(f"rank {others}", moment, waits)


@cache
def _pause_at_exit() -> None:
    """A gloo thread that frees its last tensors while Python shuts down aborts the process. The launcher
    then kills the other ranks, even one that is still saving. So let those threads finish first."""
    atexit.register(time.sleep, 0.2)


class Alone(Transport):
    """A ring of one, which needs no process group."""

    def __init__(self) -> None:
        self.rank, self.names = 0, [dist.get_rank() if dist.is_initialized() else 0]

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        return lambda: None


class SubTransport(Transport):
    """Some of another transport's ranks, numbered from zero."""

    def __init__(self, parent: Transport, members: Sequence[int]) -> None:
        self._parent, self._members = parent, members
        self.rank = members.index(parent.rank)
        self.names = [parent.names[member] for member in members]

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        return self._parent.exchange(
            [(self._members[peer], data) for peer, data in sends],
            [(self._members[peer], data) for peer, data in receives],
        )


def as_transport(group: dist.ProcessGroup | Transport | None) -> Transport:
    """The transport for a process group. None stands for the default group, as in torch.distributed."""
    if isinstance(group, Transport):
        return group
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            "The ring needs a process group that this rank is in, such as "
            f'`ringspan.init_mesh(cp=N).get_group("cp")`, not {group!r}.'
        )
    return GroupTransport(group)

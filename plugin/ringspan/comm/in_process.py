"""A whole ring in one process, a thread for each rank: for property tests and one-GPU measurements."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor

from ringspan.comm.transport import Messages, Transport, Wait
from ringspan.errors import RingError

Result = TypeVar("Result")
_Mailboxes = dict[tuple[int, int], SimpleQueue[Tensor | None]]  # None: the sender has stopped


class _ThreadTransport(Transport):
    def __init__(self, rank: int, size: int, mailboxes: _Mailboxes) -> None:
        self.rank, self.names, self._mailboxes = rank, range(size), mailboxes
        self._posted: list[tuple[int, Tensor]] = []
        self._filled = 0

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        for peer, data in sends.items():
            self._mailboxes[self.rank, peer].put(data.detach().clone())
        self._posted += receives.items()
        needed = self._filled + len(self._posted)

        def wait() -> None:
            while self._filled < needed:  # buffers fill in the order of posting, not of waiting
                peer, buffer = self._posted.pop(0)
                data = self._mailboxes[peer, self.rank].get(timeout=600)
                if data is None or (data.shape, data.dtype) != (buffer.shape, buffer.dtype):
                    raise RingError(f"Rank {peer} did not send what rank {self.rank} expected.")
                buffer.copy_(data)
                self._filled += 1

        return wait


def play_ring(size: int, play: Callable[[Transport], Result]) -> list[Result]:
    """Run `play` once for each rank, and return the results in rank order."""
    mailboxes: _Mailboxes = {(a, b): SimpleQueue() for a, b in product(range(size), repeat=2)}
    errors: list[BaseException] = []

    def run(rank: int) -> Result:
        try:
            # On a GPU, all ranks' backward passes would otherwise queue for one autograd thread.
            with torch.autograd.set_multithreading_enabled(False):
                return play(_ThreadTransport(rank, size, mailboxes))
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            for peer in range(size):
                mailboxes[rank, peer].put(None)

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, rank) for rank in range(size)]
    if errors:
        raise errors[0]  # the cause; the other ranks only noticed it
    return [future.result() for future in futures]

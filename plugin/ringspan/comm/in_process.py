"""A whole ring in one process, a thread for each rank: for `verify`, property tests and one-GPU measurements.

The ranks take turns: one runs until it must wait for a message. So whatever they share, such as a list that a
user's hook fills, never changes under a rank between two of its waits. Each also has a random state of its own.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from queue import SimpleQueue
from threading import Lock
from typing import TypeVar

import torch
from torch import Tensor

from ringspan.comm.transport import Messages, Transport, Wait
from ringspan.errors import RingError

Result = TypeVar("Result")
_Mailboxes = dict[tuple[int, int], SimpleQueue[Tensor | None]]  # by sender and receiver; None: the sender has stopped


class _ThreadTransport(Transport):
    def __init__(self, rank: int, size: int, mailboxes: _Mailboxes, turn: Lock) -> None:
        self.rank, self.names, self._mailboxes, self._turn = rank, range(size), mailboxes, turn
        self._posted: list[tuple[int, Tensor]] = []
        self._filled = 0

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        for peer, data in sends:
            self._mailboxes[self.rank, peer].put(data.detach().clone())
        self._posted += receives
        needed = self._filled + len(self._posted)

        def wait() -> None:
            while self._filled < needed:  # buffers fill in the order of posting, not of waiting
                peer, buffer = self._posted.pop(0)
                data = self._receive(peer)
                if data is None or (data.shape, data.dtype) != (buffer.shape, buffer.dtype):
                    raise RingError(f"Rank {peer} did not send what rank {self.rank} expected.")
                buffer.copy_(data)
                self._filled += 1

        return wait

    def _receive(self, peer: int) -> Tensor | None:
        mailbox = self._mailboxes[peer, self.rank]
        if not mailbox.empty():
            return mailbox.get()
        with self._others_turn():
            return mailbox.get(timeout=600)

    @contextmanager
    def _others_turn(self) -> Iterator[None]:
        random_state = torch.get_rng_state()
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
            torch.set_rng_state(random_state)


def play_ring(size: int, play: Callable[[Transport], Result]) -> list[Result]:
    """Run `play` once for each rank, and return the results in rank order."""
    mailboxes: _Mailboxes = {(a, b): SimpleQueue() for a, b in product(range(size), repeat=2)}
    turn, random_state = Lock(), torch.get_rng_state()
    errors: list[BaseException] = []

    def run(rank: int) -> Result:
        try:
            # On a GPU, all ranks' backward passes would otherwise queue for one autograd thread.
            with turn, torch.autograd.set_multithreading_enabled(False):
                torch.set_rng_state(random_state)
                return play(_ThreadTransport(rank, size, mailboxes, turn))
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

"""Finding out whether all ranks have come to a point that a user's code may reach on some of them only.

The others may by now be waiting in any collective, where they would never hear a message. So the ranks count
themselves in the job's store, and a rank that gives up has started nothing.
"""

import time

import torch
import torch.distributed as dist

from ringspan.comm.transport import GroupTransport, Transport

_ARRIVALS = "ringspan_roll_call"  # it only grows, by the group's size with each roll call that succeeds
_PROMPT = 1.0  # seconds


def all_have_come(transport: Transport, device: torch.device, patience: float) -> bool:
    """Whether all ranks arrive within `patience` seconds after the device has done its queued work."""
    if transport.size == 1 or not isinstance(transport, GroupTransport):  # threads notice each other's next exchange
        return True
    store: dist.Store = transport.group.get_group_store()
    complete = -(-store.add(_ARRIVALS, 1) // transport.size) * transport.size

    def completes_within(seconds: float) -> bool:
        start = time.monotonic()
        while store.add(_ARRIVALS, 0) < complete:
            if (waited := time.monotonic() - start) > seconds:
                return False
            time.sleep(min(waited / 4, 0.1))
        return True

    if completes_within(_PROMPT):
        return True
    if device.type == "cuda":  # another rank's host may be waiting for the forward, to log its loss
        torch.cuda.current_stream(device).synchronize()
    if completes_within(patience):
        return True
    if came_at_the_last_moment := store.add(_ARRIVALS, -1) + 1 >= complete:
        store.add(_ARRIVALS, 1)
    return came_at_the_last_moment

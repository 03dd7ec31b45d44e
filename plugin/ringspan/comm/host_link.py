"""Exchanging a few numbers from host to host, such as whether all ranks were given the same batch.

Over NCCL they would travel through the GPUs, and each host would wait for its own. So the ranks of an NCCL group also
connect over gloo. That can fail between machines, and then the numbers do go by way of the GPUs.
"""

import warnings
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ringspan.comm import nccl, stalls, timeouts
from ringspan.comm.timeline import waiting
from ringspan.comm.transport import GroupTransport, Transport
from ringspan.errors import PerformanceWarning
from ringspan.schedule.ranges import to_device

_TIME_TO_CONNECT = timedelta(seconds=20)
_links: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # by NCCL group; None if gloo failed


def gather_on_host(mine: Tensor, transport: Transport, device: torch.device, moment: str = "to start a step") -> Tensor:
    """[ranks, ...] on the host. `device` is the one on which the transport's other messages travel."""
    if not (isinstance(transport, GroupTransport) and device.type == "cuda"):
        return transport.all_gather(mine, moment)
    if transport.group not in _links:
        _links[transport.group] = _connect(transport, device, moment)
    if (link := _links[transport.group]) is None:
        return _by_way_of(device, mine, transport, moment)
    everyone, options = mine.new_empty(transport.size, *mine.shape), dist.distributed_c10d.AllgatherOptions()
    options.timeout = timeouts.limit_of(transport.group) or timedelta(seconds=timeouts.PATIENCE)
    stalls.count_collective(transport.group)
    with transport.naming_silent_peers(range(transport.size), moment):
        link.allgather([list(everyone)], [mine.contiguous()], options).wait()
    return everyone


def gather_ragged_on_host(mine: Tensor, sizes: list[int], transport: Transport, device: torch.device) -> list[Tensor]:
    """Every rank's vector, of these sizes, on the host. `gather_on_host` must have run on this transport before."""
    everyone = mine.new_empty(sum(sizes))
    if not (isinstance(transport, GroupTransport) and device.type == "cuda"):
        transport.exchange([(peer, mine) for peer in range(transport.size)], list(enumerate(everyone.split(sizes))))()
    elif (link := _links[transport.group]) is None:
        padded = gather_on_host(pad(mine, (0, max(sizes) - len(mine))), transport, device)
        return [each[:size] for each, size in zip(padded, sizes, strict=True)]
    else:
        options = dist.distributed_c10d.AllToAllOptions()
        options.timeout = timeouts.limit_of(transport.group) or timedelta(seconds=timeouts.PATIENCE)
        stalls.count_collective(transport.group)
        with transport.naming_silent_peers(range(transport.size), "to pool a step"):
            link.alltoall_base(everyone, mine.repeat(len(sizes)), sizes, [len(mine)] * len(sizes), options).wait()
    return list(everyone.split(sizes))


def any_rank(flags: Sequence[bool], transport: Transport, device: torch.device) -> list[bool]:
    """Whether each of the flags is set on any rank."""
    if not flags or transport.size == 1 or device.type == "meta":
        return list(flags)
    mine = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    return gather_on_host(mine, transport, device).bool().any(0).tolist()


def _connect(transport: GroupTransport, device: torch.device, moment: str) -> Any:
    def on_all_ranks(holds: bool) -> bool:
        return bool(_by_way_of(device, torch.tensor(int(holds), device="cpu"), transport, moment).all())

    on_all_ranks(True)  # all have arrived, so a short timeout will do. NCCL needs them all in its first call, too.
    nccl.give_gloo_nccls_interface(dist.get_world_size())
    link: Any = None
    cause = "Another rank's log has the cause."
    try:
        store = dist.PrefixStore("ringspan_host_link", transport.group.get_group_store())
        link = dist.ProcessGroupGloo(store, transport.rank, transport.size, _TIME_TO_CONNECT)
        link.barrier().wait()  # gloo may put off connecting until its first use
    except RuntimeError as error:
        link, cause = None, f"gloo says: {error}"
    if on_all_ranks(link is not None):
        return link
    warnings.warn(
        "The ranks cannot reach each other over gloo, so each step waits for the GPU a few more times. Set "
        f"GLOO_SOCKET_IFNAME to the network interface between the machines. {cause}",
        PerformanceWarning,
        stacklevel=1,
    )
    return None


def _by_way_of(device: torch.device, mine: Tensor, transport: Transport, moment: str) -> Tensor:
    """A stream of its own lets these few numbers pass the work that is queued on the GPU."""
    # The wait is timed on the stream that computes, so only as far as it leaves that one idle.
    with waiting(moment), torch.cuda.stream(_express_stream(device)):
        return transport.all_gather(to_device(mine, device), moment).cpu()


@cache
def _express_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)

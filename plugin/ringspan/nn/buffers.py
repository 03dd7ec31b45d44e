"""Giving all ranks of a ring the first one's buffers, which an unseeded script has drawn anew on each."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ringspan.comm.agreement import outline, require_agreement
from ringspan.comm.host_link import gather_on_host
from ringspan.comm.transport import Transport
from ringspan.schedule.traced import digest


@torch.no_grad()
def equalize_buffers(modules: Iterable[nn.Module], ring: Transport, device: torch.device, attributes: bool) -> None:
    """With `attributes`, also the tensors that a module holds without having registered them. Only odd ones travel."""
    tables = (table for module in modules for table in (module._buffers, vars(module) if attributes else {}))
    held = [x for table in tables for x in table.values() if type(x) is Tensor and not (x.is_meta or x.is_sparse)]
    if ring.size == 1 or device.type == "meta":
        return
    remedy = "Build the model in the same way on every rank."
    require_agreement({"the shapes of the model's buffers": list(map(outline, held))}, ring, device, remedy)
    if not held:
        return
    digests = gather_on_host(torch.tensor([int(digest("", x)[:15], 16) for x in held], device="cpu"), ring, device)
    for x, differs in zip(held, (digests != digests[0]).any(0).tolist(), strict=True):
        if differs:
            x.copy_(ring.all_gather(x.to(device), "to share the buffers")[0])

"""Splitting the experts' weights over the mesh's axis "expert", and sharding each part with FSDP.

expert_parallel = 2      rank       0    1    2    3
4 experts, dp x cp = 4   experts   0 1  2 3  0 1  2 3      ranks 0 and 1 trade tokens, as do 2 and 3
                         stores     0    2    1    3       ranks 0 and 2 gather weights, as do 1 and 3
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import intercept
from ringspan.nn.weights import holders
from ringspan_patches.features.tiles import leave_whole
from ringspan_patches.model.call import Call
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.parallel.experts.forward import ExpertsForward
from ringspan_patches.parallel.experts.stacks import Stack


def spread_experts(ring: ModelOnRing, stacks: Sequence[Stack], mesh: DeviceMesh, **fsdp_settings: Any) -> None:
    """Call it before the layers are sharded. `mesh` is from `expert_mesh`."""
    transport = GroupTransport(mesh.get_group("expert"))
    fsdp_mesh = mesh[("replicate", "shard") if mesh["replicate"].size() > 1 else "shard"]
    placement = partial(_even_shards, transport.size, mesh["shard"].size())
    for stack in stacks:
        _split(stack, mesh["expert"])
        fully_shard(stack.experts, mesh=fsdp_mesh, shard_placement_fn=placement, **fsdp_settings)
        leave_whole(stack.outer)  # the ranks must agree on the tiles, so `ExpertsForward` cuts them
        intercept(stack.outer, ExpertsForward(stack, transport, ring.options.tile_tokens))
    ring.add(_StillInPlace(stacks))


def _split(stack: Stack, mesh: DeviceMesh) -> None:
    for weight, places in holders(stack.experts).items():
        if stack.is_stacked(weight):
            part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        else:  # it is sent, because unseeded ranks have each drawn their own
            part = distribute_tensor(weight.detach(), mesh, [Replicate()])
        split = nn.Parameter(part, weight.requires_grad)
        for module, name in places:
            setattr(module, name, split)


def _even_shards(parts: int, shards: int, weight: Tensor) -> Shard:
    """FSDP cuts the first axis, which would leave most ranks idle where they outnumber the experts."""
    sizes = len(weight) // parts, *weight.shape[1:]
    return Shard(next((axis for axis, size in enumerate(sizes) if size % shards == 0), 0))


class _StillInPlace(Feature):
    def __init__(self, stacks: Sequence[Stack]) -> None:
        self.stacks = stacks

    def begin(self, call: Call) -> None:
        for stack in self.stacks:
            if stack.outer not in call.survey.names:
                raise UnsupportedError(
                    f"{stack.name} was replaced after expert_parallel had split it. Replace modules first."
                )
            stack.check_code()

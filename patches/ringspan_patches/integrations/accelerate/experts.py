"""The option `expert_parallel` under accelerate's FSDP2. The experts are sharded first, on a mesh of their own."""

from typing import Any

from torch import nn

from ringspan.comm.mesh import expert_mesh
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function
from ringspan_patches.integrations.ring import Ring


def shard_experts_first(plain: Function, accelerator: Any, model: nn.Module) -> nn.Module:
    """Shard the experts at accelerate's first `fully_shard`, after it has cast the weights or moved them to meta."""
    if (ring := current_ring()) is None or ring.options.expert_parallel == 1:
        return plain(accelerator, model)
    from torch.distributed import fsdp

    with swapped(fsdp, "fully_shard", _ExpertsFirst(ring, model, fsdp.fully_shard)):
        return plain(accelerator, model)


class _ExpertsFirst:
    """Stands in for `fully_shard`."""

    def __init__(self, ring: Ring, model: nn.Module, fully_shard: Function) -> None:
        self.ring, self.model, self.fully_shard = ring, model, fully_shard
        self._in_stacks: set[nn.Module] | None = None

    def __call__(self, module: Any, **settings: Any) -> Any:
        if self._in_stacks is None:
            self._in_stacks = self._spread(settings)
        if isinstance(module, nn.Module) and module in self._in_stacks:  # the wrap policy may name the experts
            return module
        return self.fully_shard(module, **settings)

    def _spread(self, settings: dict[str, Any]) -> set[nn.Module]:
        from ringspan_patches.model.on_ring import ring_of
        from ringspan_patches.parallel.experts.spreading import spread_experts
        from ringspan_patches.parallel.experts.stacks import find_stacks, refuse_dense

        ring, size = self.ring, self.ring.options.expert_parallel
        found = {each: find_stacks(each.decoder, size) for each in filter(None, map(ring_of, self.model.modules()))}
        modules = {module for stacks in found.values() for stack in stacks for module in stack.outer.modules()}
        if any(weight in (settings.get("ignored_params") or ()) for each in modules for weight in each.parameters()):
            raise UnsupportedError("expert_parallel shards the experts. Take them out of FSDP's ignored_modules.")
        if ring.expert_mesh is None:  # a later model, such as a teacher, may be dense
            if not modules:
                raise refuse_dense(self.model)
            replicas, shards = (1, *settings["mesh"].shape)[-2:]
            ring.expert_mesh = expert_mesh(settings["mesh"].device_type, (1, replicas, shards, ring.tp), size)
        policies = {name: settings[name] for name in ("mp_policy", "offload_policy")}
        # A number would be a count of the layers' ranks, of which the experts have fewer.
        reshards = settings.get("reshard_after_forward") is not False
        for model, stacks in found.items():
            spread_experts(model, stacks, ring.expert_mesh, reshard_after_forward=reshards, **policies)
        return modules

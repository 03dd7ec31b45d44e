"""The strategy's methods under Fabric."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ringspan.nn.weights import whole_tensor
from ringspan_patches.integrations.lightning import weights
from ringspan_patches.integrations.lightning.processes import RingAsOneProcess
from ringspan_patches.model.registry import declare


class FabricMethods(RingAsOneProcess):
    def __init__(self) -> None:
        super().__init__()
        if self.data_parallel == "fsdp":
            self._backward_sync_control = _AlwaysSync()

    def _set_world_ranks(self) -> None:
        with self.counting_ranks():  # for `rank_zero_only`
            super()._set_world_ranks()

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().all_reduce(tensor, self._across_rings(group), reduce_op)

    def process_dataloader(self, dataloader: Any) -> Any:
        dataloader = super().process_dataloader(dataloader)
        if self._ranks_per_process > 1:
            dataloader = copy.copy(dataloader)  # one rank may still read the original alone
            kind: type = type(dataloader)
            dataloader.__class__, dataloader._ringspan_strategy = _sharing_batches(kind), self
        return dataloader

    def setup_module(self, module: nn.Module) -> nn.Module:
        # Fabric puts this hook on each output. It ignores the gradient, so the logits need not be computed for it.
        declare(import_module(f"{self._package}.wrappers")._backward_hook)
        is_new = weights.attach(module, self._ring_or_pool, self._settings)
        self._first_ranks(None)  # the random state, for a loop that makes its batches without a loader
        if self.data_parallel == "fsdp":
            if is_new and next(module.parameters(), None) is not None:
                weights.shard(module, self.root_device, self.world_size)
            return module
        weights.watch(ddp := super().setup_module(module))
        return ddp

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if self.data_parallel == "fsdp":
            weights.give_shards_to(optimizer)
        return optimizer

    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        return whole_tensor(super().clip_gradients_norm(*args, **kwargs))

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        if self.data_parallel == "fsdp":
            return weights.full_state_dict(module)
        return super().get_module_state_dict(module)

    def _convert_stateful_objects_in_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return weights.gather(super()._convert_stateful_objects_in_state(*args, **kwargs))


class _AlwaysSync:
    """To skip a reduction, FSDP2 would keep every gradient unsharded. The sum is the same without that."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()


@cache
def _sharing_batches(kind: Any) -> type:
    def batches(loader: Any) -> Iterator[Any]:
        own = kind.__iter__(loader)
        while (batch := loader._ringspan_strategy._first_ranks(next(own, StopIteration))) is not StopIteration:
            yield batch

    return type(kind.__name__, (kind,), {"__iter__": batches})

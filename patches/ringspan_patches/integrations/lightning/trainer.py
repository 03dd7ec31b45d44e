"""The strategy's methods under Lightning's Trainer."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ringspan.comm.failures import gather_objects
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan_patches.integrations.lightning import weights
from ringspan_patches.integrations.lightning.processes import RingAsOneProcess

if TYPE_CHECKING:
    from ringspan.nn.ddp import Replication

_AVERAGE_WEIGHTS = {"StochasticWeightAveraging", "WeightAveraging"}  # Lightning's callbacks that copy the module


class TrainerMethods(RingAsOneProcess):
    _replication: "Replication | None" = None

    def set_world_ranks(self) -> None:
        with self.counting_ranks():  # for `rank_zero_only`
            super().set_world_ranks()

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().reduce(tensor, self._across_rings(group), reduce_op)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return super().batch_to_device(self._first_ranks(batch), *args, **kwargs)

    def setup(self, trainer: Any) -> None:
        # FSDP2's gathered weights and the ring's plans outlive an evaluation, and may be used in a later backward.
        for loop in trainer.validate_loop, trainer.test_loop, trainer.predict_loop:
            loop.inference_mode = False
        self._refuse_callbacks(trainer)
        module = self.lightning_module
        if self._layer_sync and self.data_parallel == "fsdp":
            raise UnsupportedError('sync_batchnorm=True needs data_parallel="ddp".')
        is_new = weights.attach(module, self._ring_or_pool, self._settings)
        if self.data_parallel == "ddp":
            super().setup(trainer)
            return
        self.accelerator.setup(trainer)
        if is_new:
            self.precision_plugin.convert_module(module)
            weights.shard(module, self.root_device, self.world_size)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                weights.give_shards_to(optimizer)
        self.setup_precision_plugin()

    def _refuse_callbacks(self, trainer: Any) -> None:
        for callback in trainer.callbacks if self.data_parallel == "fsdp" else ():
            if any(kind.__name__ in _AVERAGE_WEIGHTS for kind in type(callback).__mro__):
                raise UnsupportedError(
                    f'{type(callback).__name__} copies the module, which FSDP2 does not allow. Use data_parallel="ddp".'
                )

    def _setup_model(self, model: nn.Module) -> nn.Module:
        ddp = super()._setup_model(model)
        self._replication = weights.watch(ddp)
        # A manual backward runs inside DDP's forward, where DDP does not expect it. `Replication` averages it.
        return ddp if model.automatic_optimization else model

    def _register_ddp_hooks(self) -> None:
        """There are none, and Lightning's method insists on a DDP wrapper."""

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._replication and not self.lightning_module.automatic_optimization:
            self._replication.watch(closure_loss)

    def on_predict_start(self) -> None:
        """Lightning repeats no samples in a prediction, so some processes may get a batch more."""
        batches = self.lightning_module.trainer.num_predict_batches
        if self.data_parallel == "fsdp" and any(each != batches for each in gather_objects(batches)):
            raise UnsupportedError(
                "The processes have different numbers of batches to predict, but FSDP2 needs all of them in each "
                f'forward. Use data_parallel="ddp", or a number of samples that {self.world_size} divides.'
            )

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return weights.full_state_dict(self.lightning_module)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return weights.gather(super().optimizer_state(optimizer))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(weights.gather(checkpoint), *args, **kwargs)  # a hook may have added shards

    def teardown(self) -> None:
        """Shards stay on their device, where FSDP2 needs them for any later forward."""
        module = self.lightning_module
        is_sharded = module is not None and self.data_parallel == "fsdp"
        with swapped(module, "cpu", lambda: module) if is_sharded else nullcontext():
            super().teardown()
